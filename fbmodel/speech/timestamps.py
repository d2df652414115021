"""Whisper's tokens for times: where they may come, and how they divide a window into segments."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The encoder halves the number of frames, and there is a timestamp for each that is left.
FRAMES_PER_TIMESTAMP = 2


class Span(NamedTuple):
    """In frames from the start of the window."""

    start: int
    end: int
    tokens: Sequence[int]


class Timestamps(NamedTuple):
    """`zero` is the token of the time 0, and all above it are later. Those below `end_token` are text."""

    zero: int
    end_token: int
    latest_start: int | None

    def restrict(self, scores: NDArray[Any], made: Sequence[int]) -> None:
        """A segment is a time, some text and a later time, and the next one starts no earlier."""
        zero, times = self.zero, [token for token in made if token >= self.zero]
        scores[zero - 1] = -np.inf
        if not made:
            scores[:zero] = -np.inf
            if self.latest_start is not None:
                scores[zero + self.latest_start + 1 :] = -np.inf
        elif made[-1] < zero:
            scores[zero : max(times, default=0) + 1] = -np.inf
        elif len(made) == 1 or made[-2] >= zero:
            scores[zero:] = -np.inf
        else:
            scores[: self.end_token] = scores[zero : made[-1]] = -np.inf
        # The chance of a pause is spread over many neighbouring times, so they count together.
        best = scores[zero:].max(initial=-np.inf)
        if best > -np.inf and best + np.log(np.exp(scores[zero:] - best).sum()) > scores[:zero].max():
            scores[:zero] = -np.inf

    def spans(self, tokens: Sequence[int], length: int) -> tuple[list[Span], int]:
        """The segments of a window of `length` frames, and where the next window starts.

        A segment that the window cuts off is left out, and is heard again in the next.
        """
        is_time = [token >= self.zero for token in tokens]
        cuts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
        if not cuts:
            times = [self._frame(token) for token in itertools.compress(tokens, is_time)]
            return [Span(0, (times[-1] if times else 0) or length, tokens)], length
        is_whole = is_time[-2:] == [False, True]
        bounds = itertools.pairwise([0, *cuts, len(tokens)] if is_whole else [0, *cuts])
        spans = [Span(self._frame(tokens[a]), self._frame(tokens[b - 1]), tokens[a:b]) for a, b in bounds]
        # A segment that ends at 0 would have the same window heard for ever.
        return spans, length if is_whole else spans[-1].end or length

    def _frame(self, token: int) -> int:
        return max(token - self.zero, 0) * FRAMES_PER_TIMESTAMP
