"""The KV cache of some texts, in one allocation."""

import contextlib
import math
import mmap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# For each of a decoder's states, its heads and the width of one.
Layout = Mapping[str, tuple[int, int]]


class Reservation:
    """Memory that counts against the limit for as long as this lives."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


def token_bytes(layout: Layout) -> int:
    return 4 * sum(map(math.prod, layout.values()))


class KVCache:
    """A row for each text, of `capacity` tokens. Only with a `reservation` may their lengths differ."""

    def __init__(
        self, layout: Layout, rows: int, capacity: int, reservation: Reservation | None = None
    ) -> None:
        self.rows, self.capacity, self._reservation = rows, capacity, reservation
        self.nbytes, offset = rows * capacity * token_bytes(layout), 0
        # numpy asks for huge pages, and every step reads all of these. A graph may read the unused part too.
        memory = _in_small_pages(self.nbytes) if reservation and rows > 1 else np.zeros(self.nbytes, np.uint8)
        self.arrays: dict[str, NDArray[np.float32]] = {}
        for name, (heads, width) in layout.items():
            self.arrays[name] = np.ndarray((rows, heads, capacity, width), np.float32, memory, offset)
            offset += self.arrays[name].nbytes
        # The engine's hold on the first so many rows, which takes too long to make for each step.
        self.bound: tuple[int, Any] = 0, None


class KVSlot(NamedTuple):
    """Where one text's keys and values are. The first there are those of the token at `start`."""

    kv: KVCache
    row: int = 0
    start: int = 0

    def fill(self, source: "KVSlot", begin: int, end: int) -> "KVSlot":
        here, there = (slice(begin - slot.start, end - slot.start) for slot in (self, source))
        for name, array in self.kv.arrays.items():
            array[self.row, :, here] = source.kv.arrays[name][source.row, :, there]
        return self


def _in_small_pages(nbytes: int) -> Any:
    """The capacity that the shorter texts leave unused then takes no memory."""
    memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):  # The system has no huge pages.
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory
