import ml_dtypes
import numpy as np
import pytest

import fbmodel
from fbmodel import DType, LazyTensor, PackedTensor, ValidationError
from fbmodel.ir import tensors
from tests.support import optional

SUB_BYTE = [dtype for dtype in DType if 0 < dtype.block_bits < 8]


def test_the_table_covers_onnx_with_its_numpy_types():
    onnx = optional("onnx")
    ours = {dtype.onnx: dtype for dtype in DType if dtype.onnx}
    assert set(ours) == set(onnx.TensorProto.DataType.values()) - {0}
    for code, dtype in ours.items():
        assert dtype is DType.STRING or dtype.numpy == onnx.helper.tensor_dtype_to_np_dtype(code)


def test_the_table_covers_gguf_with_its_block_sizes():
    gguf = optional("gguf")
    known = set(DType) - {DType.Q2_0, DType.Q8_1_F16}
    ours = {dtype.gguf: (dtype.block_size, dtype.block_bits // 8) for dtype in known if dtype.gguf}
    assert ours == {kind.name: size for kind, size in gguf.GGML_QUANT_SIZES.items()}
    assert all(d.value == 256 + gguf.GGMLQuantizationType[d.name] for d in known if d.block_size > 1)


@pytest.mark.parametrize("dtype", SUB_BYTE, ids=str)
@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 5, 67])
def test_sub_byte_types_pack_as_in_onnx(dtype, count):
    onnx = optional("onnx")
    array = (np.arange(count) * 7 % (1 << dtype.block_bits)).astype("u1").view(dtype.numpy)
    packed = tensors.stored_bytes(array)
    assert packed.tobytes() == onnx.numpy_helper.from_array(array).raw_data
    assert PackedTensor(dtype, [count], packed).unpack().tobytes() == array.tobytes()


@pytest.mark.parametrize("dtype", [">f4", "u1", ml_dtypes.int4, ml_dtypes.float6_e2m3fn])
def test_chunks_of_a_strided_array_join_into_its_bytes(dtype, monkeypatch):
    array = (np.arange(5 * 7 * 11) % 7).astype(dtype).reshape(5, 7, 11).transpose(2, 0, 1)[::-1]
    whole = tensors.stored_bytes(np.ascontiguousarray(array)).tobytes()
    monkeypatch.setattr(tensors, "CHUNK_BYTES", 9)
    chunks = list(tensors.stored_chunks(array))
    assert b"".join(chunk.tobytes() for chunk in chunks) == whole
    assert max(chunk.size for chunk in chunks) <= 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("int4", [3], b"\0"), "takes 2 bytes, not 1"),
        (("float32", [1], b"\0" * 4), "not a packed type"),
        (("q4_0", [33], b""), "multiple of 32"),
        (("int4", [-1], b""), "not a possible shape"),
        (("int4", [0, 2**40, 2**40], b""), "not a possible shape"),
        (("no_such_type", [1], b""), "cannot be stored"),
        (("f4,,", [1], b""), "cannot be stored"),
    ],
)
def test_a_packed_tensor_must_match_its_bytes(arguments, message):
    with pytest.raises(ValidationError, match=message):
        PackedTensor(*arguments)


def test_a_lazy_tensor_must_produce_what_it_declared():
    with pytest.raises(ValidationError, match=r"declared float32\[2\].*produced float64\[2\]"):
        LazyTensor("float32", [2], lambda: np.zeros(2)).read()


def test_strings_that_are_not_text_unpack_as_bytes():
    assert fbmodel.Model({"s": np.array([b"\xff", b"a"])}).tensors["s"].unpack().tolist() == [b"\xff", b"a"]
