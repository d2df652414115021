"""Make many small Python objects quickly."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Below this many runs of one length, slicing each is quicker than going through numpy.
_FEWEST_IN_BULK = 64


def as_tuples(items: NDArray[Any], starts: NDArray[Any], counts: NDArray[Any]) -> NDArray[np.object_]:
    """For each start and count, that run of `items` as a tuple."""
    tuples = np.empty(len(starts), object)
    tuples.fill(())
    left = counts > 0
    if len(starts) >= _FEWEST_IN_BULK:
        common = np.bincount(np.minimum(counts, _FEWEST_IN_BULK))[:_FEWEST_IN_BULK] >= _FEWEST_IN_BULK
        for count in filter(None, np.flatnonzero(common).tolist()):
            (chosen,) = (counts == count).nonzero()
            firsts = starts[chosen]
            columns = [items.take(firsts + place).tolist() for place in range(count)]
            tuples[chosen] = np.fromiter(zip(*columns, strict=True), object, len(chosen))
            left[chosen] = False
    (rest,) = left.nonzero()
    for position, start, count in zip(
        rest.tolist(), starts[rest].tolist(), counts[rest].tolist(), strict=True
    ):
        tuples[position] = tuple(items[start : start + count].tolist())
    return tuples


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The garbage collector would scan the new objects again and again, which triples the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
