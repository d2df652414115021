"""Beam search, which finds the text that transformers' finds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.text.continuing import Continuations
from fbmodel.text.generation_settings import filled
from fbmodel.text.sampling import Sampler, largest, no_finite_score

Scores = NDArray[np.float32]


class BeamSearch(NamedTuple):
    """With transformers' names and defaults."""

    num_beams: int = 1
    length_penalty: float = 1
    early_stopping: bool | str = False
    renormalize_logits: bool = False
    eos_token_id: Sequence[int] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "BeamSearch":
        return filled(cls, settings)

    def best(
        self,
        texts: Continuations,
        most: int,
        adjust: Callable[[Scores, list[int]], None],
        sampler: Sampler,
        ends: Callable[[list[int]], bool],
    ) -> list[int]:
        """The new tokens. `adjust` changes the scores after a row, and `ends` says if new tokens are all."""
        count, totals = self.num_beams, np.zeros(1, np.float32)
        finished: list[tuple[float, list[int]]] = []
        for length in range(1, most + 1):
            scores = _normalized(texts.logits())
            for row, tokens in zip(scores, texts.rows, strict=True):
                adjust(row, tokens)
            going: list[tuple[float, int, int]] = []
            for rank, (total, parent, token) in enumerate(self._candidates(scores, totals, sampler)):
                new = [*texts.rows[parent][len(texts.rows[parent]) - texts.made :], token]
                if length < most and not ends(new):
                    going.append((total, parent, token))
                elif rank < count:
                    finished.append((total / length**self.length_penalty, new))
                if len(going) == count:
                    break
            finished = sorted(finished, key=lambda text: -text[0])[:count]
            if not going or (
                len(finished) == count and self._is_over(going[0][0], finished[-1][0], length, most)
            ):
                break
            # The batch keeps its size, with copies that cannot win.
            going += [(-np.inf, *going[0][1:])] * (count - len(going))
            sums, parents, chosen = zip(*going, strict=True)
            texts.extend(parents, chosen)
            totals = np.array(sums, np.float32)
        if most and not finished:
            raise no_finite_score()
        return finished[0][1] if most else []

    def _candidates(self, scores: Scores, totals: Scores, sampler: Sampler) -> list[tuple[float, int, int]]:
        """The total, row and token of each, the best first. There are enough even if all beams can end."""
        each, width = max(2, 1 + len(self.eos_token_id)), scores.shape[1]
        if np.isnan(scores).any():
            raise no_finite_score()
        with np.errstate(over="ignore"):
            for row in scores:
                if not np.isfinite(row.max()):
                    continue
                if sampler.random is not None:
                    allowed = sampler.allowed(row, each)
                    kept, row[:] = row[allowed].astype(np.float64) / sampler.temperature, -np.inf
                    row[allowed] = np.maximum(kept, np.where(np.isfinite(kept), np.finfo("f4").min, kept))
                if self.renormalize_logits:
                    _normalized(row)
            sums = (scores + totals[:, None]).ravel()
        if sampler.random is None:
            places = largest(sums, each * self.num_beams)
        else:
            # The largest after Gumbel noise are a fair draw without replacement.
            noise = sampler.random.gumbel(size=self.num_beams * width)[: len(sums)]
            places = largest(sums + noise, each * self.num_beams)
            places = places[np.argsort(-sums[places], kind="stable")]
        return [(float(sums[at]), at // width, at % width) for at in places.tolist() if sums[at] > -np.inf]

    def _is_over(self, best_going: float, worst_finished: float, length: int, most: int) -> bool:
        if self.early_stopping is True:
            return True
        hoped = most if self.early_stopping == "never" and self.length_penalty > 0 else length
        return bool(best_going / hoped**self.length_penalty <= worst_finished)


def _normalized(logits: Scores) -> Scores:
    """Makes them the logarithms of the probabilities."""
    with np.errstate(invalid="ignore"):
        logits -= logits.max(axis=-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    return logits
