"""Beam search, which finds the text that transformers' finds."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.text.decoding import DecodingState
from fbmodel.text.sampling import Sampler, largest, no_finite_score

Scores = NDArray[np.float32]


class Hypotheses:
    """One generation's text, or its beams. `rows` are the tokens of each, with the `start` that they share.

    Phi-3 reads a text anew when it passes `restart_after` tokens, since its positions then change.
    """

    def __init__(self, begin: Callable[[], DecodingState], start: list[int], restart_after: int) -> None:
        self._begin, self._restart_after, self._start = begin, restart_after, start
        self._decoding, self.rows, self.made = begin(), [start.copy()], 0

    def logits(self) -> Scores:
        """For each row, of the token that follows. Call it once after each `extend`."""
        if not self.made:
            return self._decoding.feed(self._start)[None]
        if len(self.rows[0]) - 1 == self._restart_after:
            return self._read_anew()
        return self._decoding.step(np.array([row[-1:] for row in self.rows], np.int64))

    def extend(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        """Row n becomes the row `parents[n]` and then `tokens[n]`."""
        if list(parents) != list(range(len(self.rows))):
            self._decoding.select(np.array(parents, np.intp))
            self.rows = [self.rows[parent].copy() for parent in parents]
        for row, token in zip(self.rows, tokens, strict=True):
            row.append(token)
        self.made += 1

    def _read_anew(self) -> Scores:
        decoding = self._decoding = self._begin()
        if len(self.rows) == 1:
            return decoding.feed(self.rows[0])[None]
        decoding.expect(len(self.rows[0]))
        decoding.feed(self._start)
        decoding.select(np.zeros(len(self.rows), np.intp))
        for column in np.array(self.rows, np.int64).T[len(self._start) :]:
            logits = decoding.step(column[:, None].copy())
        return logits


class BeamSearch(NamedTuple):
    """With transformers' names and defaults."""

    num_beams: int = 1
    length_penalty: float = 1
    early_stopping: bool | str = False
    renormalize_logits: bool = False
    eos_token_id: Sequence[int] = ()

    def steps(
        self,
        texts: Hypotheses,
        most: int,
        adjust: Callable[[Scores, list[int]], None],
        sampler: Sampler,
        ends: Callable[[list[int]], bool],
    ) -> Iterator[list[int]]:
        """Nothing after each step, and at last the new tokens of the best text.

        `adjust` changes the scores after a row, and `ends` says whether new tokens are a whole text.
        """
        count, totals = self.num_beams, np.zeros(1, np.float32)
        finished: list[tuple[float, list[int]]] = []
        for length in range(1, most + 1):
            scores = normalized(texts.logits())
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
            yield []
        if most and not finished:
            raise no_finite_score()
        yield finished[0][1] if most else []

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
                    normalized(row)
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


def normalized(logits: Scores) -> Scores:
    """Makes them the logarithms of the probabilities."""
    with np.errstate(invalid="ignore"):
        logits -= logits.max(axis=-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    return logits
