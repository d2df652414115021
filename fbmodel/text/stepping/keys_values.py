"""The keys and values of some texts, in one piece of memory."""

import contextlib
import math
import mmap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# For each of a decoder's states, its heads and the width of one.
Layout = Mapping[str, tuple[int, int]]


class Claim:
    """Memory that counts against the limit for as long as this lives."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


def token_bytes(layout: Layout) -> int:
    return 4 * sum(map(math.prod, layout.values()))


class KeysValues:
    """A row for each text, with `room` for so many tokens. Only with a `claim` may their lengths differ."""

    def __init__(self, layout: Layout, rows: int, room: int, claim: Claim | None = None) -> None:
        self.rows, self.room, self._claim = rows, room, claim
        self.nbytes, offset = rows * room * token_bytes(layout), 0
        # numpy asks for huge pages, and every step reads all of these. A graph may read its unused room too.
        memory = _in_small_pages(self.nbytes) if claim and rows > 1 else np.zeros(self.nbytes, np.uint8)
        self.arrays: dict[str, NDArray[np.float32]] = {}
        for name, (heads, width) in layout.items():
            self.arrays[name] = np.ndarray((rows, heads, room, width), np.float32, memory, offset)
            offset += self.arrays[name].nbytes
        # The engine's hold on the first so many rows, which takes too long to make for each step.
        self.bound: tuple[int, Any] = 0, None


class Place(NamedTuple):
    """Where one text's keys and values are. The first there are those of the token at `start`."""

    store: KeysValues
    row: int = 0
    start: int = 0

    def fill(self, source: "Place", begin: int, end: int) -> None:
        here, there = (slice(begin - place.start, end - place.start) for place in (self, source))
        for name, array in self.store.arrays.items():
            array[self.row, :, here] = source.store.arrays[name][source.row, :, there]


def _in_small_pages(nbytes: int) -> Any:
    """The room that the shorter texts leave unused then takes no memory."""
    memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):  # The system has no huge pages.
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory
