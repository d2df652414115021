"""The figures that say how far one model's answers are from another's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    """A figure that does not apply to the task is None. docs/comparing.md says what each one means.

    The figures are over `count` tokens, texts, pairs or inputs, and `inputs` says in words what those were.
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
        """The one figure to put a limit on. It is 0 for the same answers."""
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
