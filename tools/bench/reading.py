"""The limit of a token: one read of a file's weights from memory, by the quickest of several plain ways."""

import ctypes
import itertools
import mmap
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

SOURCE = Path(__file__).with_name("reading.c")
STREAMS, AHEAD = (1, 4, 8, 16), (0, 1024, 4096)
PASSES = 7


def read_time(path: str, threads: int) -> float:
    """The median of the best way's passes, as a token's time is a median too."""
    pages, read = np.memmap(path, "u1", "r"), _compiled()
    share = _weight_bytes(path) // threads // mmap.PAGESIZE * mmap.PAGESIZE
    starts = [pages.ctypes.data + thread * share for thread in range(threads)]
    with ThreadPoolExecutor(threads) as pool:

        def one_pass(way: tuple[int, int]) -> float:
            began = time.perf_counter()
            others = [pool.submit(read, start, share, *way) for start in starts[1:]]
            read(starts[0], share, *way)
            for other in others:
                other.result()
            return time.perf_counter() - began

        ways = list(itertools.product(STREAMS, AHEAD))
        one_pass(ways[0])  # Maps the pages.
        best = min(ways * 2, key=one_pass)
        return statistics.median(one_pass(best) for _ in range(PASSES))


def _weight_bytes(path: str) -> int:
    """A tied weight has two names and one address."""
    import fbmodel

    tensors = fbmodel.load(path).tensors.values()
    arrays = (tensor.data if isinstance(tensor, fbmodel.PackedTensor) else tensor for tensor in tensors)
    return sum({array.ctypes.data: array.nbytes for array in arrays}.values())


def _compiled():
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/reading.so"
        subprocess.run(["cc", "-O2", "-Wall", "-shared", "-fPIC", "-o", library, SOURCE], check=True)
        read = ctypes.CDLL(library).read_lines
    read.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3]
    return read
