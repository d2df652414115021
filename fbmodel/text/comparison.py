"""The figures that say how far one model's answers are from another's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    """How far two models' answers are apart. A figure that does not apply to the task is None.

    - `kl` is the mean KL divergence of the other's next token from the reference's, in nats.
    - `perplexity` is a pair: the reference's and the other's.
    - `top1` is the share of cases in which both choose the same token, label, tag, answer or best document.
    - `cosine` and `least_cosine` are the mean and the least cosine between their vectors.
    - `order` is the share of the pairs of documents that two rankers put in the same order.
    - `gap` is the largest difference in a probability, a score or an output.
    - `count` is the number of tokens, texts, pairs or inputs, and `inputs` says in words what they were.
    """

    count: int
    inputs: str
    kl: float | None = None
    top1: float | None = None
    perplexity: tuple[float, float] | None = None
    cosine: float | None = None
    least_cosine: float | None = None
    order: float | None = None
    gap: float | None = None

    @property
    def distance(self) -> float:
        """The one figure to put a limit on: `kl`, or else `gap`, or else 1 minus `least_cosine`."""
        if self.kl is not None:
            return self.kl
        if self.gap is not None:
            return self.gap
        return 1 - (self.least_cosine or 0)

    def rows(self) -> list[tuple[str, str]]:
        """The name and the value of each figure, as text."""
        chosen = "likeliest token" if self.kl is not None else "label" if self.order is None else "best match"
        forms = (
            ("KL divergence", self.kl, "{:.3g}"),
            (f"same {chosen}", self.top1, "{:.1%}"),
            ("perplexity", self.perplexity, "{0[0]:.5g} -> {0[1]:.5g}"),
            ("mean cosine", self.cosine, "{:.6f}"),
            ("least cosine", self.least_cosine, "{:.6f}"),
            ("same order", self.order, "{:.1%}"),
            ("largest difference", self.gap, "{:.3g}"),
        )
        return [(name, form.format(value)) for name, value, form in forms if value is not None]

    def __str__(self) -> str:
        return f"{', '.join(map(' '.join, self.rows()))}, on {self.inputs}"
