"""Formats that a few fixed bytes give away."""

import re

from fbmodel.identification.result import Identification
from fbmodel.identification.window import Window
from fbmodel.options import GraphDumpFormat

_LEADING = {
    b"lmgg": "ggml",
    b"fmgg": "ggml",
    b"tjgg": "ggml",
    b"algg": "ggml",
    b"MGBC": "megengine",
    b"MGBS": "megengine",
    b"mgbtest0": "megengine",
    b"packed_model": "megengine",
    b"ptrt": "tensorrt",
    b"ftrt": "tensorrt",
    b"|TZR|": "tensorizer",
    b"ZTEN": "ztensor",
    b"\x89ZT2\r\n\x1a\n": "ztensor",
    b"\x89HDF\r\n\x1a\n": "hdf5",
    b"\x93NUMPY": "npy",
    b"\xdd\x85\x76\x00": "ncnn",
}
_LEADING_PATTERN = re.compile(b"|".join(map(re.escape, _LEADING)))
_FLATBUFFERS = {b"ORTM": "ort", b"TFL3": "tflite", b"FT01": "executorch-data", b"PTMF": "torch-mobile"}
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def check(window: Window) -> Identification | None:
    return _leading_magic(window.head) or _flatbuffer(window) or _described_engine(window)


def _leading_magic(head: bytes) -> Identification | None:
    if match := _LEADING_PATTERN.match(head):
        magic, kind = match[0], _LEADING[match[0]]
    elif head[8:12] == b"mgv2":
        magic, kind = b"mgv2", "megengine"
    else:
        return None
    # A text may well begin with "packed_model", and ncnn's number may be a safetensors header's size.
    if (magic.isascii() and not _NOT_TEXT.search(head)) or (kind == "ncnn" and head[4:9] == b"\0\0\0\0{"):
        return None
    return Identification(kind, GraphDumpFormat.NPZ if kind == "npy" else None, _version(magic, head))


def _version(magic: bytes, head: bytes) -> str | None:
    after = head[len(magic) : len(magic) + 4]
    match magic:
        case b"\x93NUMPY" if len(after) >= 2:
            return f"{after[0]}.{after[1]}"
        case b"\x89HDF\r\n\x1a\n" if after:
            return str(after[0])
        case b"fmgg" | b"tjgg" | b"algg" | b"|TZR|" if len(after) == 4:
            return str(int.from_bytes(after, "little"))
        case b"ZTEN" if after.isdigit():
            return str(int(after))
        case b"\x89ZT2\r\n\x1a\n" | b"mgv2":
            return "2"
    return None


def _flatbuffer(window: Window) -> Identification | None:
    identifier = window.head[4:8]
    numbered = len(identifier) == 4 and identifier[2:].isdigit()
    kind = "executorch" if numbered and identifier[:2] == b"ET" else _FLATBUFFERS.get(identifier)
    if kind is None or not 8 <= int.from_bytes(window.head[:4], "little") < window.size:
        return None
    digits = identifier.lstrip(b"EFLMOPRT")
    return Identification(kind, version=str(int(digits)) if digits else None)


def _described_engine(window: Window) -> Identification | None:
    """A TensorRT engine that an exporter put behind a JSON description."""
    if window.head[4:5] != b"{" or window.head[3]:
        return None
    end = 4 + int.from_bytes(window.head[:4], "little")
    return Identification("tensorrt") if window.read(end - 1, 5) in (b"}ptrt", b"}ftrt") else None
