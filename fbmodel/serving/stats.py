"""What one worker counts, in memory that the others can read. No file is involved, so no disk can fail it."""

import bisect
import itertools
import mmap
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fbmodel import errors

_PROTOCOLS = ("rest", "grpc")
_OUTCOMES = ("ok", "invalid", "not_found", "failed", "refused", "timed_out", "cancelled")
_STATES = ("stale", "partial", "unavailable")
# The first that fits counts.
CAUSES = {
    errors.ChecksumError: "checksum",
    errors.TruncatedFileError: "truncated",
    errors.CorruptFileError: "corrupt",
    errors.SignatureError: "signature",
    errors.LimitError: "limit",
    errors.UnsupportedFormatError: "unsupported",
    errors.ExecutionError: "engine",
    OSError: "unreadable",
    Exception: "other",
}

# One model's figures, which the constants below index.
Counters: TypeAlias = "memoryview[float]"

_MOST_MODELS, _NAME_BYTES = 4096, 256
_TIMES = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_columns = itertools.count()


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.buckets = [next(_columns) for _ in range(len(bounds) + 1)]
        self.total = next(_columns)

    def observe(self, counters: Counters, value: float) -> None:
        counters[self.buckets[bisect.bisect_left(self.bounds, value)]] += 1
        counters[self.total] += value


REQUESTS = {key: next(_columns) for key in itertools.product(_PROTOCOLS, _OUTCOMES)}
FAULTS = {key: next(_columns) for key in itertools.product(_STATES, CAUSES.values())}
TOKENS = {kind: next(_columns) for kind in ("prompt", "cached", "new")}
SECONDS, WAIT, BATCH = Histogram(_TIMES), Histogram(_TIMES), Histogram((1, 2, 4, 8, 16, 32, 64, 128))
FAILED_SECONDS, RUN_SECONDS, ROWS, DEPTH, LAST_ANSWER = itertools.islice(_columns, 5)
# These are of the whole worker, and kept in the counters without a name.
RESIDENT_MODELS, RESIDENT_BYTES, _NAMED = itertools.islice(_columns, 3)
_WIDTH = next(_columns)
_LATEST_OR_FULLEST = [LAST_ANSWER, RESIDENT_MODELS, RESIDENT_BYTES]


class WorkerStats:
    """Made before the fork, and written by one thread of one worker at a time."""

    def __init__(self) -> None:
        self._names = np.frombuffer(mmap.mmap(-1, _MOST_MODELS * _NAME_BYTES), f"S{_NAME_BYTES}")
        self._values = np.frombuffer(mmap.mmap(-1, _MOST_MODELS * _WIDTH * 8)).reshape(-1, _WIDTH)
        self.take_over()

    def take_over(self) -> None:
        """A worker counts on from where the one before it ended, and holds nothing of what that held."""
        self._known: dict[str, Counters] = {name: values.data for name, values in self.read().items()}  # type: ignore[misc]
        self._values[: len(self._known), [DEPTH, RESIDENT_MODELS, RESIDENT_BYTES, *FAULTS.values()]] = 0

    def of(self, name: str) -> Counters:
        """Only for a model that exists, since the names that clients make up have no end."""
        if name not in self._known:
            if (row := len(self._known)) == _MOST_MODELS:
                return self._known[""]
            self._names[row], self._values[0, _NAMED] = name.encode(errors="replace"), row
            self._known[name] = self._values[row].data
        return self._known[name]

    def read(self) -> dict[str, NDArray[Any]]:
        rows = range(int(self._values[0, _NAMED]) + 1)
        return {self._names[row].decode(): self._values[row] for row in rows}


def combined(workers: Iterable[WorkerStats]) -> dict[str, NDArray[Any]]:
    totals: dict[str, NDArray[Any]] = {}
    for stats in workers:
        for name, values in stats.read().items():
            before = totals.get(name, np.zeros(_WIDTH))
            totals[name] = before + values
            totals[name][_LATEST_OR_FULLEST] = np.maximum(before, values)[_LATEST_OR_FULLEST]
    return totals
