"""Formats whose libraries are not at hand, failed downloads, and lookalikes."""

import codecs
import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fbmodel
from fbmodel import GraphDumpFormat, Identification, identify

BODY = bytes(64)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90405214\n"
HTML_PAGE = b'\n<!-- sign in -->\n<!DOCTYPE html>\n<html lang="en"><body>404</body></html>'


def u32(number):
    return struct.pack("<I", number)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


GRAPH_DEF = field(1, field(1, b"x") + field(2, b"Placeholder")) + field(
    1, field(1, b"dense/Relu") + field(2, b"Relu") + field(3, b"x") + field(4, b"/device:CPU:0")
)

SIGNED = [
    (u32(28) + b"TFL3" + BODY, "tflite", "3"),
    (u32(28) + b"ET12" + BODY, "executorch", "12"),
    (u32(28) + b"FT01" + BODY, "executorch-data", "1"),
    (u32(72) + u32(28) + b"mgv2" + BODY, "megengine", "2"),
    (b"MGBC" + BODY, "megengine", None),
    (b"MGBS" + BODY, "megengine", None),
    (b"mgbtest0" + u32(1) + b"MGBS" + BODY, "megengine", None),
    (b"packed_model" + BODY, "megengine", None),
    (b"mgb0001\0" + BODY, "megengine", None),
    (b"mgb0000a" + BODY, "megengine", None),
    (b"lmgg" + BODY, "ggml", None),
    (b"fmgg" + u32(1) + BODY, "ggml", "1"),
    (b"tjgg" + u32(3) + BODY, "ggml", "3"),
    (b"algg" + u32(1) + BODY, "ggml", "1"),
    (b"\x08\x04" + field(2, field(1, field(1, b"image"))) + field(500, BODY), "coreml", "4"),
    (b"\x08\x01" + field(2, field(1, field(4, b"serve")) + field(2, GRAPH_DEF)), "tensorflow", "1"),
    (GRAPH_DEF, "tensorflow", None),
    (b'<?xml version="1.0"?>\n<net name="m" version="11">\n<layers/></net>', "openvino", "11"),
    (b"ptrt" + BODY, "tensorrt", None),
    (b"ftrt" + BODY, "tensorrt", None),
    (u32(9) + b'{"a": 12}' + b"ftrt" + BODY, "tensorrt", None),
    (b"7767517\r\n3 3\r\n", "ncnn", None),
    (u32(7767517) + u32(3) + BODY, "ncnn", None),
    (b"|TZR|" + u32(4) + BODY, "tensorizer", "4"),
    (b"\x89ZT2\r\n\x1a\n" + BODY, "ztensor", "2"),
    (b"ZTEN0001" + BODY, "ztensor", "1"),
]


@pytest.mark.parametrize(("content", "kind", "version"), SIGNED)
def test_signature(content, kind, version):
    assert identify(content) == Identification(kind, version=version)


@pytest.mark.parametrize(
    "content",
    [
        b"packed_model = load()\n",
        b"GGUF is a file format.\n",
        b"The TFL3 identifier",
        u32(5000) + b"ORTM" + BODY,
        b"<network/>",
        b"<svg><net/></svg>",
        b"77675170\n",
        b'{"weights": "weight_map"}',
        b"N.",
        b"cat\ndog\nare animals.",
        b"Very good.\nVery good.",
        b"N" * 100 + b".",
        b"(" * 100 + b".",
        b"\x80\x02\xff\xff",
        b"\x08\x01\x10\x02",
        field(1, field(1, b"file.proto") + field(2, b"package.name")),
        BODY,
    ],
)
def test_lookalikes_are_unknown(content):
    assert identify(content) == Identification("unknown")


def safetensors_of(header, data=b""):
    return struct.pack("<Q", len(header)) + header + data


@pytest.mark.parametrize("length", [2, 0x0280, 0x0A08, 7767517])
def test_structure_outranks_a_header_size_that_spells_a_magic(length):
    content = safetensors_of(b"{}".ljust(length))
    assert identify(content) == Identification("safetensors", GraphDumpFormat.SAFETENSORS)


def test_safetensors_with_spacing_and_entries_out_of_order():
    entries = {f"t{n}": {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]} for n in range(99, -1, -1)}
    whole = safetensors_of(b" \n" + json.dumps(entries, indent=1).encode(), bytes(100))
    assert identify(whole) == Identification("safetensors", GraphDumpFormat.SAFETENSORS)
    assert f"{len(whole) - 1:,} of {len(whole):,} bytes" in identify(whole[:-1]).problem


def test_the_first_gguf_version_has_narrow_counts():
    table = u32(1) + b"w" + u32(1) + u32(8) + u32(0) + bytes(8)
    whole = (b"GGUF" + u32(1) + u32(1) + u32(0) + table).ljust(64 + 32, b"\0")
    assert identify(whole) == Identification("gguf", GraphDumpFormat.GGUF, "1")
    assert "95 of 96 bytes" in identify(whole[:-1]).problem


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("indent", [None, "\t"])
@pytest.mark.parametrize("padding", [0, 50_000])
def test_a_shard_index_however_it_was_saved(encoding, indent, padding):
    index = {"metadata": {"note": "x" * padding}, "weight_map": {"w": "model-1.safetensors"}}
    text = "\n " + json.dumps(index, indent=indent).replace("\n", "\r\n")
    assert identify(text.encode(encoding)) == Identification("safetensors-index", GraphDumpFormat.SAFETENSORS)


@pytest.mark.parametrize(
    ("content", "kind", "remedy"),
    [
        (LFS_POINTER, "git-lfs-pointer", "90,405,214 bytes; run `git lfs pull`"),
        (LFS_POINTER.replace(b"\n", b"\r\n"), "git-lfs-pointer", "90,405,214 bytes; run `git lfs pull`"),
        (HTML_PAGE, "html", "direct link"),
        (codecs.BOM_UTF8 + b"<HTML>", "html", "direct link"),
        (b"", "empty", "again"),
    ],
)
def test_a_failed_download_says_what_to_do(tmp_path, content, kind, remedy):
    path = tmp_path / "model.fbm"
    path.write_bytes(content)
    found = identify(path)
    assert (found.kind, found.format) == (kind, None)
    assert remedy in found.problem
    with pytest.raises(fbmodel.SerializationError, match=remedy):
        fbmodel.load(path)


OPENINGS = [
    b"",
    b"GGUF\3\0\0\0",
    b"GGUF\0\0\0\1",
    b"PK\3\4",
    b"PK\5\6",
    b"\x80\4",
    b"\x08\1\x3a",
    b"\xff\xfe",
]
PIECES = [bytes(7), b"\1", b"\x08\0\0\0", b"\x09\0\0\0", b"\xff" * 8, b"PK\5\6", b"PK\1\2", b"{"]


@given(
    st.sampled_from(OPENINGS + [content[:12] for content, _, _ in SIGNED]),
    st.lists(st.sampled_from(PIECES) | st.binary(max_size=12), max_size=30),
)
def test_any_bytes_get_an_answer(opening, pieces):
    assert isinstance(identify(opening + b"".join(pieces)), Identification)


def test_our_own_files_import_no_other_checker(python):
    script = """
        import sys, fbmodel
        fbmodel.save({}, "m.fbm")
        before = set(sys.modules)
        print(fbmodel.identify("m.fbm").kind, set(sys.modules) - before, "pickletools" in sys.modules)
    """
    assert python(script) == "fbmodel set() False"
