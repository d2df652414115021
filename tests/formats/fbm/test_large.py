"""Files and tensors past 2 and 4 GiB, and the memory that large ones take."""

import os

import numpy as np
import pytest

import fbmodel
from fbmodel.formats.fbm.header import Header
from tests.hostile import Crafted
from tests.models import saved

GIB = 1 << 30


@pytest.mark.parametrize("mode", ["mmap", "cow"])
def test_a_sparse_file_larger_than_memory_opens(tmp_path, mode):
    crafted = Crafted(saved({"huge": np.zeros(1, "u1")}))
    crafted["tensors"]["size"][0] = crafted["dims"][0] = 64 * GIB
    size = Header.from_bytes(crafted.data).file_size - 1 + 64 * GIB
    (tmp_path / "m.fbm").write_bytes(crafted.sealed(file_size=size))
    os.truncate(tmp_path / "m.fbm", size)
    huge = fbmodel.load(tmp_path / "m.fbm", mode=mode).tensors["huge"]
    assert (huge.size, huge[-1], huge.flags.writeable) == (64 * GIB, 0, mode == "cow")


@pytest.mark.heavy
def test_a_gibibyte_is_saved_and_viewed_in_little_private_memory(python, tmp_path):
    printed = python("""
        import numpy as np, fbmodel
        from tests.support import private_bytes
        tensors = {f"t{n}": np.full((2048, 2048), n, "f4") for n in range(64)}
        tensors |= {"t0": tensors["t0"].T, "t1": tensors["t1"].view(">f4")}
        before = private_bytes()
        peak = [before]
        fbmodel.save(tensors, "m.fbm", progress=lambda *_: peak.append(private_bytes()))
        print(max(peak) - before)
        before = private_bytes()
        views = dict(fbmodel.load("m.fbm").tensors)
        assert views["t63"].max() == 63
        print(private_bytes() - before)
    """)
    (tmp_path / "m.fbm").unlink()
    saving, viewing = map(int, printed.split())
    assert saving < 64e6
    assert viewing < 5e6


def test_lazy_tensors_peak_at_about_one(python, tmp_path):
    printed = python("""
        import numpy as np, fbmodel
        from tests.support import private_bytes
        peak = [private_bytes()]
        def produce():
            tensor = np.ones(40_000_000, "u1")
            peak.append(private_bytes())
            return tensor
        fbmodel.save({str(n): fbmodel.LazyTensor("uint8", [40_000_000], produce) for n in range(6)}, "m.fbm")
        print(max(peak) - peak[0])
    """)
    (tmp_path / "m.fbm").unlink()
    assert 40e6 <= int(printed) < 55e6
