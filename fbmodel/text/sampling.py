"""Choose the next token."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ExecutionError
from fbmodel.text.generation_settings import filled

# Nearly always the top-p tokens are among this many, which spares sorting a whole vocabulary.
_LIKELY_ENOUGH = 512
# transformers takes the entropy for `top_h` from so many tokens.
_TOP_H_TOKENS = 100

Chances = NDArray[np.float64]
Places = NDArray[np.intp]


class Sampler(NamedTuple):
    """With transformers' names and defaults. Without `random` it takes the likeliest token."""

    random: "np.random.Generator | None" = None
    temperature: float = 1
    top_h: float = 0
    top_k: int = 50
    top_p: float = 1
    min_p: float = 0
    typical_p: float = 1
    epsilon_cutoff: float = 0
    eta_cutoff: float = 0

    @classmethod
    def of(cls, settings: Mapping[str, Any], seed: int | None) -> "Sampler":
        if not settings.get("do_sample") or settings.get("temperature") == 0:
            return cls()
        return filled(cls, {**settings, "random": np.random.default_rng(seed)})

    def choose(self, logits: NDArray[Any]) -> int:
        if not math.isfinite(logits[best := int(logits.argmax())]):
            raise no_finite_score()
        if self.random is None:
            return best
        tokens = self.allowed(logits)
        return int(self.random.choice(tokens, p=self._chances(logits[tokens])))

    def allowed(self, logits: NDArray[Any], least: int = 1) -> Places:
        """The tokens that pass each filter in turn, by their ids. All but `top_h` keep `least` of them."""
        tokens = np.arange(len(logits))
        if self.top_h:
            tokens = largest(logits, _TOP_H_TOKENS)
            terms = _entropy_terms(self._chances(logits[tokens])).cumsum()
            tokens = tokens[: max(int(np.searchsorted(terms, self.top_h * terms[-1], "right")), 1)]
        if self.top_k and (count := max(self.top_k, least)) < len(tokens):
            tokens = tokens[(scores := logits[tokens]) >= np.partition(scores, -count)[-count]]
        for keep, value, idle in (
            (_top_p, self.top_p, (1,)),
            (_min_p, self.min_p, (0,)),
            (_typical, self.typical_p, (1,)),
            (_epsilon, self.epsilon_cutoff, (0, 1)),
            (_eta, self.eta_cutoff, (0, 1)),
        ):
            if value not in idle:
                tokens = tokens[keep(self._chances(logits[tokens]), value, least)]
        return np.sort(tokens)

    def _chances(self, logits: NDArray[Any]) -> Chances:
        with np.errstate(over="ignore"):
            chances: Chances = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        return chances / float(chances.sum())


def no_finite_score() -> ExecutionError:
    return ExecutionError("the model gave no finite score for the next token, or its settings allow none")


def _top_p(chances: Chances, mass: float, least: int) -> Places:
    order = largest(chances, max(_LIKELY_ENOUGH, least))
    order = order if chances[order].sum() >= mass else largest(chances, len(chances))
    return order[: max(int(np.searchsorted(chances[order].cumsum(), mass)) + 1, least)]


def _min_p(chances: Chances, share: float, least: int) -> Places:
    return _epsilon(chances, share * chances.max(), least)


def _typical(chances: Chances, mass: float, least: int) -> Places:
    with np.errstate(divide="ignore"):
        distances = np.abs(np.log(chances) + _entropy_terms(chances).sum())
    order = np.argsort(distances)
    last = min(int(np.searchsorted(chances[order].cumsum(), mass)), len(order) - 1)
    return order[: max(int((distances <= distances[order[last]]).sum()), least)]


def _epsilon(chances: Chances, cutoff: float, least: int) -> Places:
    return np.flatnonzero(chances >= min(cutoff, chances[largest(chances, least)[-1]]))


def _eta(chances: Chances, cutoff: float, least: int) -> Places:
    return _epsilon(chances, min(cutoff, cutoff**0.5 * math.exp(-_entropy_terms(chances).sum())), least)


def _entropy_terms(chances: Chances) -> Chances:
    return -chances * np.log(np.where(chances > 0, chances, 1))


def largest(values: NDArray[Any], count: int) -> Places:
    """Their positions, the largest first."""
    positions = np.argpartition(-values, count)[:count] if count < len(values) else np.arange(len(values))
    return positions[np.argsort(-values[positions], kind="stable")]
