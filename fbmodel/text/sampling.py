"""Choose the next token."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ExecutionError, ValidationError

# Nearly always the top-p tokens are among this many, which spares sorting a whole vocabulary.
_LIKELY_ENOUGH = 512


class Leanings(NamedTuple):
    """Added to the logits: `bias` by token, less a penalty for a token made so far, and for each time."""

    bias: Mapping[int, float]
    presence_penalty: float
    frequency_penalty: float


class Sampler:
    """For one sequence."""

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        leanings: Leanings | None = None,
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {temperature}")
        if top_k is not None and (top_k < 0 or top_k != int(top_k)):
            raise ValueError(f"top_k must be a whole number, with 0 for all tokens, not {top_k}")
        if top_p is not None and not 0 <= top_p <= 1:
            raise ValueError(f"top_p must be from 0 to 1, not {top_p}")
        self._temperature, self._top_k = temperature, int(top_k or 0)
        self._top_p = 1 if top_p is None else top_p
        self._random = np.random.default_rng(seed) if temperature else None
        self._leanings, self._counts = leanings, Counter[int]()

    def choose(self, logits: NDArray[Any]) -> int:
        if self._leanings is None:
            return self._drawn(logits)
        bias, presence, frequency = self._leanings
        if not 0 <= min(bias, default=0) <= max(bias, default=0) < len(logits):
            raise ValidationError(f"a biased token must be from 0 to {len(logits) - 1:,}")
        logits[list(bias)] += list(bias.values())
        logits[list(self._counts)] -= [presence + frequency * count for count in self._counts.values()]
        self._counts[token := self._drawn(logits)] += 1
        return token

    def _drawn(self, logits: NDArray[Any]) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise ExecutionError("the model gave no finite score for the next token")
        if self._random is None:
            return best
        tokens = _largest(logits, self._top_k) if self._top_k else np.arange(len(logits))
        with np.errstate(over="ignore"):
            chances = np.exp((logits[tokens] - logits[best]).astype(np.float64) / self._temperature)
        chances /= chances.sum()
        if self._top_p < 1:
            order = _largest(chances, _LIKELY_ENOUGH)
            order = order if chances[order].sum() >= self._top_p else _largest(chances, len(chances))
            order = order[: np.searchsorted(chances[order].cumsum(), self._top_p) + 1]
            tokens, chances = tokens[order], chances[order] / chances[order].sum()
        return int(self._random.choice(tokens, p=chances))


def _largest(values: NDArray[Any], count: int) -> NDArray[np.intp]:
    """Their positions, the largest first."""
    positions = np.argpartition(-values, count)[:count] if count < len(values) else np.arange(len(values))
    return positions[np.argsort(-values[positions], kind="stable")]


class Rules(NamedTuple):
    """What a checkpoint's generation settings say of which tokens may come, under transformers' names."""

    eos_token_id: Sequence[int] = ()
    repetition_penalty: float = 1
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    forced_bos_token_id: int | None = None
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[list[int]] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Rules":
        rules = cls(**{key: settings[key] for key in cls._fields if key in settings})
        return rules._replace(eos_token_id=np.atleast_1d(rules.eos_token_id).astype(int).tolist())

    def apply(self, logits: NDArray[Any], tokens: list[int], made: int) -> None:
        """`tokens` are all that the decoder has seen, of which it `made` the last."""
        if self.repetition_penalty != 1:
            seen = logits[tokens]
            logits[tokens] = np.where(
                seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty
            )
        banned = [*self.suppress_tokens, *(() if made else self.begin_suppress_tokens)]
        if len(tokens) < self.min_length or made < self.min_new_tokens:
            banned += self.eos_token_id
        for *start, last in self.bad_words_ids:
            if (tokens[-len(start) :] == start) if start else last not in self.eos_token_id:
                banned.append(last)
        if 0 < (size := self.no_repeat_ngram_size) <= len(tokens):
            runs = np.lib.stride_tricks.sliding_window_view(tokens, size)
            banned += runs[(runs[:, :-1] == runs[-1, 1:]).all(axis=1), -1].tolist()
        logits[[token for token in banned if token < len(logits)]] = -np.inf
        if len(tokens) == 1 and self.forced_bos_token_id is not None:
            logits[:] = np.where(np.arange(len(logits)) == self.forced_bos_token_id, 0, -np.inf)
