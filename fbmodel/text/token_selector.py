"""From the logits of one generation to its next token."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.text.beams import normalized
from fbmodel.text.logits_processor import LogitsProcessor
from fbmodel.text.sampling import Sampler, largest

if TYPE_CHECKING:
    from fbmodel.text.guided_decoding import Guide


class Logprobs(NamedTuple):
    """Logarithms of the model's own probabilities: of the `chosen` token, and of the `likeliest` by id."""

    chosen: float
    likeliest: dict[int, float]


class TokenSelector(NamedTuple):
    """The decoder begins with `start` tokens. With `top_logprobs`, each choice comes with its logprobs."""

    start: int
    processor: LogitsProcessor
    sampler: Sampler
    guide: "Guide | None" = None
    top_logprobs: int | None = None

    def adjust(self, logits: NDArray[np.float32], row: list[int]) -> None:
        """`row` has all the tokens that the decoder has seen."""
        try:
            self.processor.apply(logits, row, len(row) - self.start)
        except IndexError as error:
            raise ValidationError(f"a setting names a token that the model lacks: {error}") from None

    def choose(self, logits: NDArray[np.float32], row: list[int]) -> tuple[int, Logprobs | None]:
        own = None if self.top_logprobs is None else normalized(logits.copy())
        self.adjust(logits, row)
        if self.guide:
            self.guide.restrict(logits)
        token = self.sampler.choose(logits)
        while self.guide and not self.guide.advance(token):
            logits[token] = -np.inf
            token = self.sampler.choose(logits)
        if own is None:
            return token, None
        likeliest = largest(own, self.top_logprobs).tolist() if self.top_logprobs else []
        return token, Logprobs(float(own[token]), {other: float(own[other]) for other in likeliest})
