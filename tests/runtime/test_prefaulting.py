"""The pages of weights are brought in before anything reads them."""

import mmap
import sys
import time

import numpy as np
import pytest

from fbmodel.runtime.kernels.library import usable_paths
from fbmodel.runtime.prefaulting import prefault_in_background

MIB = 1 << 20


def is_mapped_in(array):
    """For each of its pages."""
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        table.seek(array.ctypes.data // mmap.PAGESIZE * 8)
        return np.frombuffer(table.read(array.nbytes // mmap.PAGESIZE * 8), np.int64) < 0


@pytest.mark.skipif(sys.platform != "linux" or not usable_paths(), reason="needs the kernel, on Linux")
def test_each_span_is_brought_in_and_a_wide_gap_is_not(tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(32 * MIB))
    with open(path, "rb") as file:
        data = np.frombuffer(mapping := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    try:
        mapping.madvise(22, 0, mmap.PAGESIZE)
        is_mapped_in(data)
    except OSError:
        pytest.skip("needs MADV_POPULATE_READ and /proc/self/pagemap")
    first, last, deadline = data[100 : 10 * MIB], data[22 * MIB :], time.monotonic() + 30
    assert not is_mapped_in(last).any()
    prefault_in_background([last, first])
    while not is_mapped_in(last).all():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert is_mapped_in(first).all()
    assert not is_mapped_in(data[14 * MIB : 18 * MIB]).any()
