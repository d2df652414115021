"""The texts of one generation as its decoder sees them: a single one, or its beams."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from fbmodel.text.decoding import Decoding
from fbmodel.text.sampling import Sampler


class Continuations:
    """`rows` are the tokens of each, with the `start` that they share.

    Phi-3 reads a text anew when it passes `restart_after` tokens, since its positions then change.
    """

    def __init__(self, begin: Callable[[], Decoding], start: list[int], restart_after: int) -> None:
        self._begin, self._restart_after, self._start = begin, restart_after, start
        self._decoding, self.rows, self.made = begin(), [start.copy()], 0

    def logits(self) -> NDArray[np.float32]:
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

    def one_by_one(
        self,
        most: int,
        adjust: Callable[[NDArray[np.float32], list[int]], None],
        sampler: Sampler,
        ends: Callable[[list[int]], bool],
    ) -> Iterator[int]:
        """The new tokens of a single text, as they come. The arguments are those of a beam search."""
        new = list[int]()
        while len(new) < most and not (new and ends(new)):
            adjust(logits := self.logits()[0], self.rows[0])
            new.append(sampler.choose(logits))
            yield new[-1]
            self.extend([0], new[-1:])

    def _read_anew(self) -> NDArray[np.float32]:
        decoding = self._decoding = self._begin()
        if len(self.rows) == 1:
            return decoding.feed(self.rows[0])[None]
        decoding.expect(len(self.rows[0]))
        decoding.feed(self._start)
        decoding.select(np.zeros(len(self.rows), np.intp))
        for column in np.array(self.rows, np.int64).T[len(self._start) :]:
            logits = decoding.step(column[:, None].copy())
        return logits
