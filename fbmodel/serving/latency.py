"""How long a method's runs take, going by its last ones."""

import collections
from typing import NamedTuple

_RECENT_RUNS, _MARGIN = 15, 1.25


class _Timing(NamedTuple):
    rate: float
    seconds: float
    size: int


class LatencyEstimator:
    """No guess is above the longest of those runs, since a run's time need not grow with its size."""

    def __init__(self) -> None:
        self._all: collections.deque[_Timing] = collections.deque(maxlen=_RECENT_RUNS)
        self._under_load: collections.deque[_Timing] = collections.deque(maxlen=_RECENT_RUNS)

    def add(self, size: int, seconds: float, *, is_as_under_load: bool) -> None:
        """A batch of only one request says nothing of how quickly a queue empties."""
        if size:
            self._all.append(timing := _Timing(seconds / size, seconds, size))
            if is_as_under_load:
                self._under_load.append(timing)

    def seconds(self, size: int) -> float:
        return _guess(self._all, size)

    def under_load(self, size: int) -> float:
        """A request's share of a full run. It is 0 until there has been one."""
        return _guess(self._under_load, size)


def _guess(timings: collections.deque[_Timing], size: int) -> float:
    if not timings:
        return 0
    rates, seconds, sizes = zip(*timings, strict=True)
    # The median is not misled by one stall, nor the mean by many tiny runs.
    rate: float = min(sorted(rates)[(len(rates) - 1) // 2], sum(seconds) / sum(sizes))
    return _MARGIN * min(rate * size, float(max(seconds)))
