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
# A vocabulary is searched and summed in this many groups, so that little is done for each token.
_GROUPS = 1024
# transformers takes the entropy for `top_h` from so many tokens.
_TOP_H_TOKENS = 100

Probabilities = NDArray[np.float64]
Indices = NDArray[np.intp]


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
        tokens = self._filtered(logits, 1)
        place = _drawn(self._weights(logits if tokens is None else logits[tokens]), self.random.random())
        return place if tokens is None else int(tokens[place])

    def allowed(self, logits: NDArray[Any], least: int = 1) -> Indices:
        """The tokens that pass each filter in turn, by their ids. All but `top_h` keep `least` of them."""
        tokens = self._filtered(logits, least)
        return np.arange(len(logits)) if tokens is None else tokens

    def _filtered(self, logits: NDArray[Any], least: int) -> Indices | None:
        """None stands for all, which spares copying a whole vocabulary."""
        tokens: Indices | None = None
        if self.top_h:
            tokens = largest(logits, _TOP_H_TOKENS)
            terms = _entropy_terms(self._probabilities(logits[tokens])).cumsum()
            tokens = tokens[: max(int(np.searchsorted(terms, self.top_h * terms[-1], "right")), 1)]
        if self.top_k:
            kept = _top_k(logits if tokens is None else logits[tokens], max(self.top_k, least))
            tokens = kept if tokens is None else tokens[kept]
        # A schema often leaves only a few.
        if tokens is None and 2 * np.count_nonzero(possible := logits > -np.inf) < len(logits):
            tokens = np.flatnonzero(possible)
        for keep, value, idle in (
            (_top_p, self.top_p, (1,)),
            (_min_p, self.min_p, (0,)),
            (_typical, self.typical_p, (1,)),
            (_epsilon, self.epsilon_cutoff, (0, 1)),
            (_eta, self.eta_cutoff, (0, 1)),
        ):
            if value not in idle:
                kept = keep(self._probabilities(logits if tokens is None else logits[tokens]), value, least)
                tokens = kept if tokens is None else tokens[kept]
        return None if tokens is None else np.sort(tokens)

    def _probabilities(self, logits: NDArray[Any]) -> Probabilities:
        probs = self._weights(logits)
        probs *= 1 / probs.sum()
        return probs

    def _weights(self, logits: NDArray[Any]) -> Probabilities:
        weights: Probabilities = np.subtract(logits, logits.max(), dtype=np.float64)
        if self.temperature != 1:
            with np.errstate(over="ignore"):
                weights /= self.temperature
        return np.exp(weights, out=weights)


def no_finite_score() -> ExecutionError:
    return ExecutionError("the model gave no finite score for the next token, or its settings allow none")


def _drawn(weights: Probabilities, share: float) -> int:
    """The first place where their running sum passes that `share` of the whole."""
    size = max(len(weights) // _GROUPS, 256)
    sums = np.add.reduceat(weights, np.arange(0, len(weights), size)).cumsum()
    group = _passing(sums, sought := share * sums[-1])
    within = weights[group * size :][:size].cumsum()
    return group * size + _passing(within, sought - (sums[group - 1] if group else 0))


def _passing(sums: Probabilities, sought: float) -> int:
    """Should rounding leave all below it, the last that adds anything."""
    return int(min(sums.searchsorted(sought, "right"), sums.searchsorted(sums[-1])))


def _top_k(logits: NDArray[Any], count: int) -> Indices:
    """With all that tie for the last place, unless they have no chance."""
    indices = _contenders(logits, count)
    if len(indices) <= count:
        return indices
    kept: Indices = indices[(scores := logits[indices]) >= np.partition(scores, -count)[-count]]
    return kept


def _contenders(values: NDArray[Any], count: int) -> Indices:
    """A few indices, in order, that have all the `count` largest but for minus infinity."""
    floor = np.finfo(values.dtype).min
    if 2 * count <= _GROUPS <= len(values):
        # So many groups have a value that reaches it.
        peaks = values[: len(values) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
        floor = max(floor, np.partition(peaks, -count)[-count])
    return np.flatnonzero(values >= floor)


def _top_p(probs: Probabilities, mass: float, least: int) -> Indices:
    indices = _contenders(probs, max(_LIKELY_ENOUGH, least))
    if (among := probs[indices]).sum() < mass:
        # All below this are together no more than what is left out.
        indices = np.flatnonzero(probs >= min((1 - mass) / len(probs), among.min()))
        among = probs[indices]
    # Sorting values is many times quicker than sorting indices.
    falling = np.sort(among)[::-1]
    count = min(max(int(falling.cumsum().searchsorted(mass)) + 1, least), len(falling))
    is_kept = among > falling[count - 1]
    is_kept[np.flatnonzero(among == falling[count - 1])[: count - np.count_nonzero(is_kept)]] = True
    return indices[np.flatnonzero(is_kept)]


def _min_p(probs: Probabilities, share: float, least: int) -> Indices:
    return _epsilon(probs, share * probs.max(), least)


def _typical(probs: Probabilities, mass: float, least: int) -> Indices:
    with np.errstate(divide="ignore"):
        distances = np.abs(np.log(probs) + _entropy_terms(probs).sum())
    order = np.argsort(distances)
    last = min(int(np.searchsorted(probs[order].cumsum(), mass)), len(order) - 1)
    return order[: max(int((distances <= distances[order[last]]).sum()), least)]


def _epsilon(probs: Probabilities, cutoff: float, least: int) -> Indices:
    return np.flatnonzero(probs >= min(cutoff, probs[largest(probs, least)[-1]]))


def _eta(probs: Probabilities, cutoff: float, least: int) -> Indices:
    return _epsilon(probs, min(cutoff, cutoff**0.5 * math.exp(-_entropy_terms(probs).sum())), least)


def _entropy_terms(probs: Probabilities) -> Probabilities:
    return -probs * np.log(np.where(probs > 0, probs, 1))


def largest(values: NDArray[Any], count: int) -> Indices:
    """Their positions, the largest first."""
    if len(positions := _contenders(values, count)) < count:
        positions = np.arange(len(values))
    if count < len(positions):
        positions = positions[np.sort(np.argpartition(-values[positions], count)[:count])]
    return positions[np.argsort(-values[positions], kind="stable")]
