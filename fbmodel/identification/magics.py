"""Formats that we cannot load, and that a few fixed bytes give away."""

import re

from fbmodel.formats.codec import Finding
from fbmodel.storage import InputFile

_LEADING = {
    b"lmgg": "ggml",
    b"fmgg": "ggml",
    b"tjgg": "ggml",
    b"algg": "ggml",
    b"MGBC": "megengine",
    b"MGBS": "megengine",
    b"mgb0001": "megengine",
    b"mgb0000a": "megengine",
    b"mgbtest0": "megengine",
    b"packed_model": "megengine",
    b"ptrt": "tensorrt",
    b"ftrt": "tensorrt",
    b"|TZR|": "tensorizer",
    b"ZTEN": "ztensor",
    b"\x89ZT2\r\n\x1a\n": "ztensor",
    b"\x89HDF\r\n\x1a\n": "hdf5",
    b"\xdd\x85\x76\x00": "ncnn",
}
_LEADING_PATTERN = re.compile(b"|".join(map(re.escape, _LEADING)))
_FLATBUFFERS = {b"ORTM": "ort", b"TFL3": "tflite", b"FT01": "executorch-data", b"PTMF": "torch-mobile"}
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def probe(source: InputFile) -> Finding | None:
    return _leading_magic(source.head) or _flatbuffer(source) or _described_engine(source)


def _leading_magic(head: bytes) -> Finding | None:
    if match := _LEADING_PATTERN.match(head):
        magic, kind = match[0], _LEADING[match[0]]
    elif head[8:12] == b"mgv2":
        magic, kind = b"mgv2", "megengine"
    else:
        return None
    # A text may well begin with "packed_model".
    if magic.isascii() and not _NOT_TEXT.search(head):
        return None
    return Finding(kind, version=_version(magic, head))


def _version(magic: bytes, head: bytes) -> str | None:
    after = head[len(magic) : len(magic) + 4]
    match magic:
        case b"\x89HDF\r\n\x1a\n" if after:
            return str(after[0])
        case b"fmgg" | b"tjgg" | b"algg" | b"|TZR|" if len(after) == 4:
            return str(int.from_bytes(after, "little"))
        case b"ZTEN" if after.isdigit():
            return str(int(after))
        case b"\x89ZT2\r\n\x1a\n" | b"mgv2":
            return "2"
    return None


def _flatbuffer(source: InputFile) -> Finding | None:
    identifier = source.head[4:8]
    numbered = len(identifier) == 4 and identifier[2:].isdigit()
    kind = "executorch" if numbered and identifier[:2] == b"ET" else _FLATBUFFERS.get(identifier)
    if kind is None or not 8 <= int.from_bytes(source.head[:4], "little") < source.size:
        return None
    digits = identifier.lstrip(b"EFLMOPRT")
    return Finding(kind, version=str(int(digits)) if digits else None)


def _described_engine(source: InputFile) -> Finding | None:
    """A TensorRT engine that an exporter put behind a JSON description."""
    if source.head[4:5] != b"{" or source.head[3]:
        return None
    end = 4 + int.from_bytes(source.head[:4], "little")
    return Finding("tensorrt") if source.peek(end - 1, 5) in (b"}ptrt", b"}ftrt") else None
