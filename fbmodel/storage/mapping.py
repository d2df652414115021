"""Bring a local file into the address space, by mapping it or by reading it."""

import ctypes
import functools
import mmap
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import TruncatedFileError
from fbmodel.storage import system

Bytes = NDArray[np.uint8]

_PARALLEL_READ_BYTES = 16 << 20
_PARALLEL_TOUCH_BYTES = 64 << 20  # Each piece starts the system's read-ahead anew.
_READ_THREADS = 8
_COPIED_BYTES = 64 << 10


def map_file(descriptor: int, size: int, path: str | None, *, writable: bool) -> Bytes:
    """One memmap of the whole file. Writes to a writable one stay in this process."""
    mapping = system.map_whole(descriptor, size, writable=writable)
    # np.memmap's constructor takes no flags, and costs as much as the rest of an open.
    array: Any = np.ndarray.__new__(np.memmap, size, np.uint8, mapping)
    array._mmap, array.offset, array.filename = mapping, 0, path
    array.mode = "c" if writable else "r"
    return array  # type: ignore[no-any-return]


def read_file(descriptor: int, size: int, name: str) -> Bytes:
    """A read-only private copy of the whole file, page-aligned, fetched by large parallel reads."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    system.advise(memory, "MADV_HUGEPAGE")
    view = memoryview(memory)

    def fill(start: int, end: int) -> None:
        while start < end:
            count = system.read_into(descriptor, view[start:end], start)
            if not count:
                raise TruncatedFileError(f"{name}: shrank to {start:,} of {size:,} bytes while being read")
            start += count

    _in_pieces(fill, size, _PARALLEL_READ_BYTES)
    return np.frombuffer(view.toreadonly(), np.uint8)


def prefetch(arrays: Iterable[NDArray[Any]]) -> None:
    """Make the pages behind contiguous arrays resident, so that later reads do not wait for the disk."""
    for array in arrays:
        if array.size and array.flags.c_contiguous:
            touch = functools.partial(_touch, array.reshape(-1).view(np.uint8))
            _in_pieces(touch, array.nbytes, _PARALLEL_TOUCH_BYTES)


def _touch(pages: Bytes, start: int, end: int) -> None:
    pages[start : end : mmap.PAGESIZE].max(initial=pages[end - 1])


def _in_pieces(work: Callable[[int, int], None], size: int, piece: int) -> None:
    """Give `work` each piece's start and end. A disk serves several readers faster than one."""
    if size <= piece:
        work(0, size)
    else:
        from concurrent.futures import ThreadPoolExecutor  # It takes 5 ms to import.

        with ThreadPoolExecutor(_READ_THREADS) as pool:
            list(pool.map(lambda start: work(start, min(start + piece, size)), range(0, size, piece)))


def are_equal(first: Bytes, second: Bytes) -> bool:
    """For contiguous bytes. It is a third quicker than numpy, and lets other threads work meanwhile."""
    if first.size != second.size or first.size < _COPIED_BYTES:
        return first.tobytes() == second.tobytes()
    return not system.c_function("memcmp")(first.ctypes, second.ctypes, ctypes.c_size_t(first.size))
