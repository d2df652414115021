import struct

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import (
    CorruptFileError,
    LimitError,
    SerializationError,
    TruncatedFileError,
    UnsupportedFormatError,
    ValidationError,
)
from fbmodel.formats.gguf import layout
from tests.support import optional

WEIGHT = np.random.default_rng(0).normal(size=(3, 256)).astype(np.float32)


def string(text):
    return struct.pack("<Q", len(text)) + text


def array(kind, count, data=b""):
    return struct.pack("<IQ", kind, count) + data


def tensor(name, offset, kind=0):
    return string(name) + struct.pack("<IQIQ", 1, 8, kind, offset)


def file_of(fields=(), tensors=(), data=b""):
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(fields))
    header += b"".join(string(key) + struct.pack("<I", kind) + value for key, kind, value in fields)
    header += b"".join(tensors)
    return header + bytes(-len(header) % 32) + data


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def through_fbm(source, folder):
    fbmodel.convert(source, folder / "m.fbm")
    fbmodel.convert(folder / "m.fbm", folder / "back.gguf")
    return folder / "back.gguf"


def test_the_tables_are_those_of_the_gguf_package():
    gguf = optional("gguf")
    theirs = {kind.value: (kind.name, *gguf.GGML_QUANT_SIZES[kind]) for kind in gguf.GGMLQuantizationType}
    assert {
        code: (t.gguf, t.block_size, t.block_bits // 8) for code, t in layout.TENSOR_TYPES.items()
    } == theirs | {42: ("Q2_0", 64, 18)}
    assert {code: t.type for code, t in layout.NUMBER_TYPES.items()} == gguf.GGUFReader.gguf_scalar_to_np


def test_a_quantized_file_goes_to_fbm_and_back(tmp_path):
    gguf = optional("gguf")
    kinds, path = gguf.GGMLQuantizationType, tmp_path / "m.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(128)
    for code, dtype in layout.NUMBER_TYPES.items():
        kind = gguf.GGUFValueType(code)
        writer.add_key_value(f"one.{dtype}", dtype.type(1).item(), kind)
        writer.add_key_value(
            f"many.{dtype}", np.array([1, 0], dtype).tolist(), gguf.GGUFValueType.ARRAY, kind
        )
    writer.add_token_list(["a", "", "中"])
    for kind in (kinds.Q4_0, kinds.Q5_1, kinds.Q8_0, kinds.BF16, kinds.F16, kinds.F32):
        writer.add_tensor(kind.name, gguf.quantize(WEIGHT, kind), raw_dtype=kind)
    writer.add_tensor("Q6_K", np.arange(420, dtype=np.uint8).reshape(2, 210), raw_dtype=kinds.Q6_K)
    finish(writer)

    loaded = fbmodel.load(path)
    assert str(loaded.tensors.info("Q6_K")) == "q6_k[2, 256]"
    np.testing.assert_allclose(loaded.tensors["Q8_0"].unpack(), WEIGHT, atol=0.03)
    assert type(loaded.metadata["one.uint16"]) is np.uint16
    assert loaded.metadata["one.bool"] is True
    assert loaded.metadata["tokenizer.ggml.tokens"] == ["a", "", "中"]

    back = through_fbm(path, tmp_path)
    assert back.read_bytes() == path.read_bytes()
    assert gguf.GGUFReader(back).get_tensor(0).tensor_type == kinds.Q4_0


def test_awkward_metadata_survives_byte_for_byte(tmp_path):
    nested = array(5, 1, struct.pack("<i", -1)) + array(8, 0) + array(9, 1, array(6, 0)) + array(9, 0)
    fields = [
        *((b"empty%d" % kind, 9, array(kind, 0)) for kind in range(13)),
        (b"nested", 9, array(9, 4, nested)),
        (b"pieces", 9, array(8, 2, string(b"ok") + string(b"\xe4\xb8"))),
        (b"piece", 8, string(b"\xff")),
        (b"nan", 6, b"\x01\x00\xc0\xff"),
        (b"largest", 10, b"\xff" * 8),
    ]
    data = file_of(fields)
    assert fbmodel.load(data).metadata["pieces"] == ["ok", b"\xe4\xb8"]
    assert through_fbm(data, tmp_path).read_bytes() == data


def test_a_vocabulary_stays_out_of_the_fbm_index(tmp_path):
    tokens = [f"token{number}" for number in range(150_000)]
    metadata = {"tokens": tokens, "scores": np.zeros(len(tokens), np.float32)}
    fbmodel.save({"w": WEIGHT}, tmp_path / "m.gguf", metadata=metadata)
    fbmodel.convert(tmp_path / "m.gguf", tmp_path / "m.fbm")
    small = fbmodel.Limits(max_index_bytes=4096)
    assert fbmodel.load(tmp_path / "m.fbm", limits=small).tensors["w"].shape == WEIGHT.shape
    assert fbmodel.load(tmp_path / "m.fbm").metadata["tokens"] == tokens
    with pytest.raises(LimitError, match="max_index_bytes"):
        fbmodel.load(tmp_path / "m.gguf", limits=small)


def test_python_values_get_a_type(tmp_path):
    metadata = {"count": 7, "negative": -7, "huge": 2**63, "real": 0.1, "list": [1, -2], "flags": [True]}
    fbmodel.save({}, tmp_path / "m.gguf", metadata=metadata)
    loaded = fbmodel.load(tmp_path / "m.gguf").metadata
    assert {key: value.tolist() for key, value in loaded.items()} == metadata
    assert [value.dtype.str[1:] for value in loaded.values()] == ["u4", "i8", "u8", "f8", "i4", "b1"]


@pytest.mark.parametrize(
    "value", [None, {}, b"text", 2**64, [1, "a"], [1, 0.5], [-1, 2**63], np.eye(2), np.float16(1), [[None]]]
)
def test_a_value_without_a_type_is_a_loss(tmp_path, value):
    with pytest.raises(SerializationError, match=r"types of metadata.*'k'"):
        fbmodel.save({}, tmp_path / "m.gguf", metadata={"k": value})
    fbmodel.save({}, tmp_path / "m.gguf", metadata={"k": value}, allow_loss=True)
    assert isinstance(fbmodel.load(tmp_path / "m.gguf").metadata["k"], str)


def test_rank_and_name_limits(tmp_path):
    arrays = {"deep": WEIGHT.reshape(3, 2, 2, 8, 8), "n" * 64: WEIGHT}
    with pytest.raises(SerializationError, match=r"over 4 dimensions \('deep'\).*over 63 bytes"):
        fbmodel.save(arrays, tmp_path / "m.gguf")
    fbmodel.save(arrays, tmp_path / "m.gguf", allow_loss=True)
    loaded = fbmodel.load(tmp_path / "m.gguf").tensors
    assert list(loaded) == list(arrays)
    np.testing.assert_array_equal(loaded["deep"], WEIGHT.reshape(6, 2, 8, 8))


def test_a_bad_alignment_is_refused(tmp_path):
    with pytest.raises(ValidationError, match="power of two"):
        fbmodel.save({}, tmp_path / "m.gguf", metadata={"general.alignment": 24})


def test_big_endian(tmp_path):
    gguf = optional("gguf")
    for name, kind in [("plain", None), ("blocks", gguf.GGMLQuantizationType.Q8_0)]:
        writer = gguf.GGUFWriter(tmp_path / name, "llama", endianess=gguf.GGUFEndian.BIG)
        writer.add_array("numbers", [1, 258])
        writer.add_tensor("w", gguf.quantize(WEIGHT, kind) if kind else WEIGHT.copy(), raw_dtype=kind)
        finish(writer)
    loaded = fbmodel.load(tmp_path / "plain")
    np.testing.assert_array_equal(loaded.tensors["w"], WEIGHT, strict=True)
    assert loaded.metadata["numbers"].tolist() == [1, 258]
    with pytest.raises(UnsupportedFormatError, match="gguf-convert-endian"):
        fbmodel.load(tmp_path / "blocks")


def test_version_one_has_narrow_counts():
    header = b"GGUF" + struct.pack("<IIII1sII1sI1sIIIQ", 1, 1, 1, 1, b"k", 8, 1, b"v", 1, b"w", 1, 1, 0, 0)
    loaded = fbmodel.load(header.ljust(64, b"\0") + struct.pack("<f", 2.5))
    assert (dict(loaded.metadata), loaded.tensors["w"].tolist()) == ({"k": "v"}, [2.5])


def test_a_split_file_loads_whole(tmp_path):
    writer = optional("gguf").GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=2)
    for number in range(5):
        writer.add_tensor(f"w{number}", WEIGHT + number)
    finish(writer)
    loaded = fbmodel.load(tmp_path)
    assert (len(loaded.tensors), list(loaded.metadata), len(loaded.assets)) == (
        5,
        ["general.architecture"],
        0,
    )
    np.testing.assert_array_equal(loaded.tensors["w4"], WEIGHT + 4)
    with pytest.raises(SerializationError, match="first of 3 parts"):
        fbmodel.load((tmp_path / "m-00001-of-00003.gguf").read_bytes())
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(CorruptFileError, match=r"m-00003-of-00003\.gguf.*missing"):
        fbmodel.load(tmp_path)


@pytest.mark.parametrize(
    ("fields", "tensors", "error", "message"),
    [
        ([(b"k", 0, b"\0")] * 2, [], CorruptFileError, "'k' twice"),
        ([(b"k", 13, b"")], [], CorruptFileError, "unknown value type 13"),
        ([(b"k", 9, array(8, 2**60))], [], TruncatedFileError, "truncated"),
        ([(b"k", 9, array(9, 1) * 100 + array(0, 0))], [], LimitError, "max_depth"),
        ([(b"general.alignment", 4, bytes(4))], [], CorruptFileError, "power of two"),
        ([], [tensor(b"a", 0), tensor(b"a", 32)], CorruptFileError, "two tensors named 'a'"),
        ([], [tensor(b"a", 0), tensor(b"b", 0)], CorruptFileError, "overlaps"),
        ([], [tensor(b"a", 4)], CorruptFileError, "not aligned"),
        ([], [tensor(b"a", 0, kind=2)], CorruptFileError, "multiple of 32"),
        ([], [tensor(b"a", 0, kind=200)], UnsupportedFormatError, "unknown type 200"),
    ],
)
def test_a_bad_header_is_named(fields, tensors, error, message):
    with pytest.raises(error, match=message):
        fbmodel.load(file_of(fields, tensors, bytes(64)))


@pytest.mark.parametrize(("dtype", "width"), [("q8_1", 40), ("q8_1_f16", 36)])
def test_both_layouts_of_q8_1_are_read_and_written(tmp_path, dtype, width):
    blocks = np.zeros((16, width), np.uint8)
    blocks[:, :2], blocks[:, -32:] = (
        np.array([0.5], "<f2").view("u1"),
        np.arange(-16, 16).astype("i1").view("u1"),
    )
    tables = [
        string(name) + struct.pack("<IQIQ", 1, 512, 9, n * blocks.size) for n, name in enumerate([b"a", b"b"])
    ]
    (path := tmp_path / "m.gguf").write_bytes(file_of(tensors=tables, data=blocks.tobytes() * 2))
    assert fbmodel.identify(path).problem is None
    assert [str(tensor.dtype) for tensor in fbmodel.load(path).tensors.values()] == [dtype] * 2
    assert through_fbm(path, tmp_path).read_bytes() == path.read_bytes()
    with pytest.raises(TruncatedFileError):
        fbmodel.load(path.read_bytes()[:-20])
    if width == 36:
        assert fbmodel.load(path).tensors["b"].unpack()[:32].tolist() == [n / 2 for n in range(-16, 16)]


def test_q2_0_is_a_scale_and_four_codes_to_a_byte(tmp_path):
    block = np.float16(0.5).tobytes() + bytes([0b11100100] * 16)
    (path := tmp_path / "m.gguf").write_bytes(
        file_of(tensors=[string(b"w") + struct.pack("<IQIQ", 1, 1024, 42, 0)], data=block * 16)
    )
    assert fbmodel.load(path).tensors["w"].unpack().tolist() == [-0.5, 0, 0.5, 1] * 256
    assert through_fbm(path, tmp_path).read_bytes() == path.read_bytes()


def test_lists_are_narrowed_only_where_they_fit_and_nesting_is_reported(tmp_path, caplog):
    given = {"small": [1, -2], "large": [2**40], "halves": [0.5], "tenths": [0.1], "nested": [[1], [2]]}
    given |= {"general.architecture": "x", "x.tenths": [0.1], "x.tenth": 0.1, "x.tiny": 1e-60}
    fbmodel.save({}, tmp_path / "m.gguf", metadata=given)
    found = fbmodel.load(tmp_path / "m.gguf").metadata
    kinds = [str(value.dtype) for value in found.values() if hasattr(value, "dtype")]
    assert kinds == ["int32", "int64", "float32", "float64", "float32", "float32", "float64"]
    assert "'nested' is an array of arrays" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (np.uint64(1), "32", np.uint64(32)),
        (np.float32(1), 3, np.float32(3)),
        (np.uint32(1), [4, 8], np.array([4, 8], "u4")),
        (np.array([1], "i2"), "[2, 3]", np.array([2, 3], "i2")),
        (np.uint32(1), np.int8(2), np.int8(2)),
        (True, "false", False),
        ("name", 7, "7"),
        (["a"], '["b"]', ["b"]),
        *((np.uint32(1), new, None) for new in (-1, 1.5, "many", True, None)),
        (np.float32(1), 1e60, None),
        (["a"], "b", None),
    ],
)
def test_an_edit_keeps_the_type_of_a_key(tmp_path, old, new, expected):
    fbmodel.save({}, path := tmp_path / "m.gguf", metadata={"key": old})
    if expected is None:
        with pytest.raises(ValidationError, match=r"'key' is .*cannot hold"):
            fbmodel.edit(path, metadata={"key": new})
        fbmodel.edit(path, metadata={"key": (expected := "text")}, remove_metadata=["key"])
    else:
        fbmodel.edit(path, metadata={"key": new})
    assert repr(fbmodel.load(path).metadata["key"]) == repr(expected)
