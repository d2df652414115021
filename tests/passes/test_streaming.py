"""`cast` and `quantize` take little memory, and `spilled` computes their results once."""

import errno
import io
import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import fbmodel
from fbmodel import LazyTensor, SerializationError, passes
from fbmodel.options import DEFAULT_LIMITS
from fbmodel.passes import spilling
from fbmodel.passes.shrinking import shrunk
from tests.tuning import random


def product(weight, *, transposed=True):
    g = fbmodel.GraphBuilder()
    matrix = g.Cast(g.parameter("w", weight), to=fbmodel.DType.FLOAT32.value)
    g.output(g.MatMul(g.input("x", "float32"), g.Transpose(matrix) if transposed else matrix), "y")
    return g.model()


@pytest.fixture
def on_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("FBMODEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(spilling, "_IN_MEMORY_BYTES", 0)


@pytest.mark.parametrize(
    ("dtype", "quantize", "transposed"),
    [("float16", None, True), ("float32", None, True), ("float32", "int8", False), (None, "int4", True)],
)
def test_memory_does_not_grow_with_a_matrix(dtype, quantize, transposed, tmp_path, monkeypatch):
    monkeypatch.setattr("fbmodel.ir.tensors.CHUNK_BYTES", 1 << 18)
    monkeypatch.setattr("fbmodel.passes.error_feedback.allowed_cores", lambda: 1)

    def peak(rows):
        weight = np.tile(random(0, 64, 1024).astype(ml_dtypes.bfloat16), (rows // 64, 1))
        fbmodel.save(product(weight, transposed=transposed), path := tmp_path / f"{rows}.fbm")
        model = fbmodel.load(path).model
        tracemalloc.start()
        try:
            fbmodel.save(shrunk(model, dtype, quantize, DEFAULT_LIMITS), tmp_path / "small.fbm")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # The larger one has six million more numbers. A thread may let go of a slab of 2 MiB a moment later.
    assert -peak(2048) + peak(8192) < 3_000_000


def test_a_cast_gives_the_values_that_numpy_does_and_keeps_what_has_the_dtype(tmp_path, monkeypatch):
    monkeypatch.setattr("fbmodel.ir.tensors.CHUNK_BYTES", 1000)
    narrow, wide = random(0, 30, 50).astype(ml_dtypes.bfloat16), random(1, 30, 50).T
    model = fbmodel.Model({"narrow": narrow, "wide": wide, "tied": wide})
    assert passes.cast(model, "bfloat16").tensors.entry("narrow") is narrow
    fbmodel.save(small := passes.cast(model, "float16"), tmp_path / "m.fbm")
    for tensors in (small.tensors, fbmodel.load(tmp_path / "m.fbm").tensors):
        assert tensors["wide"] is tensors["tied"]
        assert not tensors["wide"].flags.writeable
        np.testing.assert_array_equal(tensors["wide"], wide.astype("f2"), strict=True)
        np.testing.assert_array_equal(tensors["narrow"], narrow.astype("f4").astype("f2"), strict=True)


@pytest.mark.parametrize("beside", [0, np.nan, -np.inf])
def test_an_overflow_in_the_last_piece_is_found(beside, monkeypatch):
    monkeypatch.setattr("fbmodel.ir.tensors.CHUNK_BYTES", 1000)
    fits, overflows = (np.array([*[1] * 2000, beside, last], "f4") for last in (-65519, -65520))
    small = passes.cast(fbmodel.Model({"fits": fits, "overflows": overflows}), "float16")
    assert [str(small.tensors.info(name).dtype) for name in small.tensors] == ["float16", "float32"]


@pytest.mark.parametrize(("dtype", "quantize"), [("float16", None), (None, "int8"), ("float32", "int4")])
def test_a_lazy_weight_is_read_once(dtype, quantize, on_disk, tmp_path):
    weight, reads = random(0, 64, 64).astype(ml_dtypes.bfloat16), []
    lazy = LazyTensor(weight.dtype, weight.shape, lambda: reads.append(1) or weight)
    fbmodel.save(shrunk(product(lazy), dtype, quantize, DEFAULT_LIMITS), tmp_path / "m.fbm")
    assert len(reads) == 1
    assert not fbmodel.diff(tmp_path / "m.fbm", shrunk(product(weight), dtype, quantize, DEFAULT_LIMITS))


def test_a_spilled_model_is_the_same_over_a_file_without_a_name(on_disk, tmp_path):
    g = fbmodel.GraphBuilder()
    x = g.MatMul(g.input("x", "float32"), g.constant(random(0, 50, 70)))
    g.output(g.MatMul(x, g.parameter("w", random(1, 70, 9))), "y")
    lazy, told = passes.quantize(g.model(), "int8"), []
    lazy.metadata["drift"] = "kept"
    model = spilling.spilled(lazy, lambda done, total: told.append((done, total)))
    assert not fbmodel.diff(model, lazy)
    held = [
        *dict(model.tensors.entries()).values(),
        *(b.tensor for b in model.graph.initializers if not b.slot),
    ]
    assert [(t.flags.owndata, t.ctypes.data % 64) for t in held] == [(False, 0)] * 4
    assert told[-1] == (sum(t.nbytes for t in held),) * 2
    assert not os.listdir(tmp_path / "cache")
    assert spilling.spilled(model) is model


def test_a_full_disk_is_an_error_with_a_remedy(on_disk, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(spilling.tempfile, "TemporaryFile", lambda **_: Full())
    with pytest.raises(SerializationError, match=r"No space left.*FBMODEL_CACHE_DIR"):
        spilling.spilled(passes.cast(product(random(0, 64, 64)), "float16"))
