"""A GGUF type that the kernel lacks becomes float32 once, when a model starts."""

import numpy as np
import pytest

import fbmodel
from fbmodel import DType, PackedTensor
from fbmodel.runtime.kernels.library import VARIABLE
from fbmodel.runtime.kernels.operators import ENCODING_OF, LINEAR, LOOKUP
from tests.kernels.models import tied_model
from tests.support import optional

optional("onnxruntime")
gguf = optional("gguf")
ROWS, COLUMNS = 32, 256
# The gguf package has no reader for these.
UNREAD = {DType.Q8_1, DType.Q8_K, DType.Q1_0, DType.Q2_0, DType.Q8_1_F16}
OTHERS = [dtype for dtype in DType if dtype.block_size > 1 and dtype not in {*ENCODING_OF, *UNREAD}]


def random_table(dtype):
    """With its values. Random bytes give some blocks absurd scales, so those are passed over."""
    count, size = ROWS * COLUMNS // dtype.block_size, dtype.block_bits // 8
    blocks = np.random.default_rng(0).integers(0, 256, (8 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks.reshape(64, -1), gguf.GGMLQuantizationType[dtype.name])
    values = values.reshape(len(blocks), -1)
    chosen = np.flatnonzero(abs(values).max(1) < 1e6)[:count]
    return PackedTensor(dtype, (ROWS, COLUMNS), blocks[chosen].reshape(-1)), values[chosen].reshape(ROWS, -1)


def check_answers(results, values, ids, x):
    np.testing.assert_array_equal(results["rows"], values[ids])
    assert (abs(results["y"] - x.astype("f8") @ values.T) <= 2e-6 * abs(x) @ abs(values.T)).all()


INPUTS = {"ids": np.array([3, 0, -1]), "x": np.random.default_rng(1).standard_normal((3, COLUMNS), "f4")}


@pytest.mark.parametrize("dtype", OTHERS, ids=str)
def test_the_kernel_multiplies_by_the_values_of_any_other_type(profiled, dtype):
    table, values = random_table(dtype)
    results, operators = profiled(tied_model(table), **INPUTS)
    check_answers(results, values, **INPUTS)
    assert {LINEAR, LOOKUP} <= set(operators)


@pytest.mark.parametrize("variable", ["", "none"], ids=["kernel", "none"])
def test_a_tied_table_is_widened_once(monkeypatch, tmp_path, variable):
    monkeypatch.setenv(VARIABLE, variable)
    table, values = random_table(DType.Q3_K)
    fbmodel.save(tied_model(table), file := tmp_path / "m.fbm")
    calls, dequantize = [], gguf.dequantize
    monkeypatch.setattr(gguf, "dequantize", lambda *arguments: calls.append(1) or dequantize(*arguments))
    executable = fbmodel.compile(file)
    for _ in range(2):
        check_answers(executable.run(INPUTS), values, **INPUTS)
    assert len(calls) == 1


def test_q1_0_is_a_scale_and_a_sign_for_each_number():
    block = np.array([*np.float16(0.5).tobytes(), 0b0000_0101, *[0] * 14, 0b1000_0000], np.uint8)
    expected = np.full((1, 128), -0.5)
    expected[0, [0, 2, 127]] = 0.5
    np.testing.assert_array_equal(PackedTensor(DType.Q1_0, (1, 128), block).unpack(), expected)
