"""Have another thread bring in the pages of weights while the engine and the tokenizer start."""

import _thread
import contextlib
import ctypes
import mmap
from collections.abc import Sequence

import numpy as np

from fbmodel.runtime.kernels.library import prefaulter
from fbmodel.storage import Bytes

_LEAST_BYTES, _BRIDGED_BYTES = 16 << 20, 1 << 20


def prefault_in_background(arrays: Sequence[Bytes]) -> None:
    """Returns at once."""
    spans: list[list[int]] = []
    for address, size in sorted((array.ctypes.data, array.nbytes) for array in arrays):
        if spans and address - spans[-1][1] < _BRIDGED_BYTES:
            spans[-1][1] = max(spans[-1][1], address + size)
        else:
            spans.append([address - address % mmap.PAGESIZE, address + size])
    if sum(end - start for start, end in spans) < _LEAST_BYTES or not (bring_in := prefaulter()):
        return
    arguments = np.array(spans, np.uintp).ctypes, ctypes.c_size_t(len(spans))
    started = _thread.allocate_lock()

    def populate(keep_mapped: object) -> None:
        started.release()
        bring_in(*arguments)

    with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter exits.
        started.acquire()
        _thread.start_new_thread(populate, (arrays,))  # Importing `threading` takes a millisecond.
        started.acquire()  # Or the engine would take the GIL first, and keep it.
