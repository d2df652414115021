import json

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import CorruptFileError, LimitError, SerializationError, UnsupportedFormatError
from fbmodel.ir.tensors import PackedTensor
from tests.support import optional


def file_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(begin, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": [end - begin] if shape is None else shape, "data_offsets": [begin, end]}


def test_the_real_library_agrees_in_both_directions(tmp_path):
    torch, library = optional("torch"), optional("safetensors.torch")
    names = [str(dtype) for dtype in fbmodel.DType if dtype.safetensors and not dtype.is_packed]
    tensors = {name: torch.tensor([[1.0, 2, 4]]).to(getattr(torch, name)) for name in names}
    library.save_file(tensors, tmp_path / "theirs", metadata={"format": "pt"})
    loaded = fbmodel.load(tmp_path / "theirs")
    for name in names:
        assert loaded.tensors[name].dtype.name == name
        assert loaded.tensors[name].tolist() == ([[True] * 3] if name == "bool" else [[1, 2, 4]])
    fbmodel.convert(tmp_path / "theirs", tmp_path / "ours.safetensors")
    with optional("safetensors").safe_open(tmp_path / "ours.safetensors", "pt") as ours:
        assert ours.metadata() == {"format": "pt"}
        for name, tensor in tensors.items():
            assert ours.get_tensor(name).dtype == tensor.dtype
            assert ours.get_tensor(name).view(torch.uint8).equal(tensor.view(torch.uint8))


def test_four_bit_floats_are_kept_if_they_fill_whole_bytes(tmp_path):
    path = tmp_path / "m.safetensors"
    with pytest.raises(SerializationError, match="float4_e2m1fn, stored as float32"):
        fbmodel.save({"w": PackedTensor("float4_e2m1fn", [3], b"\x21\x03")}, path)
    fbmodel.save({"w": PackedTensor("float4_e2m1fn", [4], b"\x21\x43")}, path)
    assert fbmodel.load(path).tensors["w"].unpack().tolist() == [0.5, 1, 1.5, 2]
    assert optional("safetensors").deserialize(path.read_bytes())[0][1]["data"] == b"\x21\x43"


def test_unaligned_data_is_viewed_in_place_and_converts(tmp_path):
    values = np.array([1.5, -2], np.float32)
    header = {"a": entry(0, 1), "b": entry(1, 9, "F32", [2])}
    (tmp_path / "m").write_bytes(file_of(json.dumps(header).encode().ljust(200), b"\x07" + values.tobytes()))
    view = fbmodel.load(tmp_path / "m").tensors["b"]
    assert view.tolist() == [1.5, -2]
    assert isinstance(view.base, np.memmap)
    fbmodel.convert(tmp_path / "m", tmp_path / "m.fbm")
    assert fbmodel.load(tmp_path / "m.fbm").tensors["b"].tolist() == [1.5, -2]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry(0, 4), "b": entry(2, 4)}, "'a'.*overlaps|overlaps that of 'a'"),
        ({"a": entry(0, 1), "b": entry(2, 4)}, "1 bytes of its data belong to no tensor"),
        ({"a": entry(0, 4, "F32", [2])}, r"'a' is float32\[2\]"),
        ({"a": entry(0, 4, shape=[-2, -2])}, "'a' has a bad shape"),
        ({"a": entry(0, 4, shape=[[4]])}, "'a' has a bad shape"),
        ({"a": entry(0, 4), "b": entry(4, 4, shape=[0, 2**63])}, "'b' has a bad shape"),
        ({"a": entry(-4, 0)}, "'a' needs"),
        ({"a": entry(0, 4), "b": {"dtype": "U8"}}, "'b' needs"),
        ({"a": entry(0, 4), "__metadata__": {"k": 1}}, "strings to strings"),
        ({"\ud800": entry(0, 4)}, "not valid JSON"),
        (b'{"a":' + b"[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_named(header, message):
    with pytest.raises(CorruptFileError, match=message):
        fbmodel.GraphLoader.make(file_of(header, bytes(4)), "safetensors").load()


def test_an_unknown_dtype_is_unsupported():
    with pytest.raises(UnsupportedFormatError, match="'a' has the unknown dtype 'F3'"):
        fbmodel.load(file_of({"a": entry(0, 1, "F3")}, b"\0"))


def test_the_header_size_is_limited():
    with pytest.raises(LimitError, match="max_index_bytes"):
        fbmodel.load(file_of({"a": entry(0, 1)}, b"\0"), limits=fbmodel.Limits(max_index_bytes=10))


def test_the_reserved_name_and_typed_metadata(tmp_path):
    path, arrays = tmp_path / "m.safetensors", {"__metadata__": np.ones(2)}
    metadata = {"n": 3, "a": np.arange(2), "s": "text"}
    with pytest.raises(SerializationError, match=r"not text \('n', 'a'\).*reserves"):
        fbmodel.save(arrays, path, metadata=metadata)
    fbmodel.save(arrays, path, metadata=metadata, allow_loss=True)
    loaded = fbmodel.load(path)
    assert dict(loaded.metadata) == {"n": "3", "a": "[0, 1]", "s": "text"}
    assert loaded.tensors["__metadata___1"].tolist() == [1, 1]
