"""Zip archives, told apart by the names of their members: PyTorch's four, Keras and numpy."""

import re
import struct
import zlib
from typing import NamedTuple

from fbmodel.identification.result import FETCH_AGAIN, Identification
from fbmodel.identification.window import Window
from fbmodel.options import GraphDumpFormat

_END = struct.Struct("<12xIIH")
_END64 = struct.Struct("<40xQQ")
_LOCAL = struct.Struct("<8xH16xHH")
_ENTRY = struct.Struct("<20xI4xHHH8xI")
_LOCATOR_BYTES = 20
_MAX_COMMENT_BYTES = 0xFFFF
_IN_ZIP64 = 0xFFFFFFFF
# What marks a kind is written first or last, with the tensors in between.
_DIRECTORY_EDGE_BYTES = 4096
_MEMBER_BYTES = 1024

_FORMATS = {"pytorch": GraphDumpFormat.PYTORCH, "npz": GraphDumpFormat.NPZ}
_KINDS_BY_FIRST_MEMBER = {
    "npz": re.compile(rb".*\.npy", re.DOTALL),
    "pytorch": re.compile(rb"[^/]*/data\.pkl"),
    "torchscript": re.compile(rb"[^/]*/data/\d+"),
    "torch-export": re.compile(rb"[^/]*/(?:archive_format|data/(?:weights|constants|aotinductor)/.*)"),
    "torch-package": re.compile(rb"[^/]*/\.data/.*"),
}
_KERAS_VERSION = re.compile(rb'"keras_version"\s*:\s*"([\w.+-]*)"')


class _Member(NamedTuple):
    offset: int
    stored_bytes: int


def check(window: Window) -> Identification | None:
    if window.head[:4] not in (b"PK\x03\x04", b"PK\x05\x06"):
        return None
    directory = _find_directory(window)
    if directory is None:
        return _cut_archive(window)
    members = _edge_members(window, *directory)
    if all(name.endswith(b".npy") for name in members) and (members or not directory[1]):
        return Identification("npz", GraphDumpFormat.NPZ)
    if b"config.json" in members and (
        keras := _KERAS_VERSION.search(_text(window, members, b"metadata.json"))
    ):
        return Identification("keras", version=keras[1].decode() or None)
    return _torch_archive(window, members)


def _torch_archive(window: Window, members: dict[bytes, _Member]) -> Identification | None:
    folder = next(iter(members), b"").partition(b"/")[0] + b"/"
    version_names = [b"version", b".data/version"]
    if _text(window, members, folder + b"archive_format") == b"pt2":
        kind, version_names = "torch-export", [b"archive_version"]
    elif folder + b".data/extern_modules" in members:
        kind = "torch-package"
    elif folder + b"constants.pkl" in members:
        kind = "torchscript"
    elif folder + b"data.pkl" in members:
        kind = "pytorch"
    else:
        return None
    versions = (_text(window, members, folder + name) for name in version_names)
    return Identification(kind, _FORMATS.get(kind), next((v.decode() for v in versions if v.isdigit()), None))


def _cut_archive(window: Window) -> Identification:
    """Without the directory, only the first member tells what the archive was going to be."""
    name = window.head[_LOCAL.size :][: int.from_bytes(window.head[26:28], "little")]
    kind = next((kind for kind, first in _KINDS_BY_FIRST_MEMBER.items() if first.fullmatch(name)), "unknown")
    if name == b"metadata.json" and _KERAS_VERSION.search(_content(window, _Member(0, _MEMBER_BYTES))):
        kind = "keras"
    problem = (
        f"truncated, the zip archive stops at {window.size:,} bytes without its directory; {FETCH_AGAIN}"
    )
    return Identification(kind, _FORMATS.get(kind), problem=problem)


def _find_directory(window: Window) -> tuple[int, int] | None:
    """The central directory's offset and size."""
    for comment_bytes in (0, _MAX_COMMENT_BYTES):
        start = max(window.size - comment_bytes - _END.size - _LOCATOR_BYTES - _END64.size, 0)
        tail = window.read(start, window.size - start)
        end = tail.rfind(b"PK\x05\x06", 0, max(len(tail) - _END.size + 4, 0))
        if end < 0:
            continue
        size, offset, _ = _END.unpack_from(tail, end)
        end64 = end - _LOCATOR_BYTES - _END64.size
        if end64 >= 0 and tail.startswith(b"PK\x06\x06", end64):
            size, offset = _END64.unpack_from(tail, end64)
            end = end64
        # An archive stored inside a cut one has an end record too, but its offsets do not fit.
        if offset + size == start + end:
            return offset, size
    return None


def _edge_members(window: Window, offset: int, size: int) -> dict[bytes, _Member]:
    if size <= 2 * _DIRECTORY_EDGE_BYTES:
        return _members(window.read(offset, size))
    first = window.read(offset, _DIRECTORY_EDGE_BYTES)
    last = window.read(offset + size - _DIRECTORY_EDGE_BYTES, _DIRECTORY_EDGE_BYTES)
    return _members(first) | _members(last)


def _members(entries: bytes) -> dict[bytes, _Member]:
    """The whole entries in a piece of the directory."""
    members = {}
    place = entries.find(b"PK\x01\x02")
    while 0 <= place <= len(entries) - _ENTRY.size:
        stored_bytes, name_bytes, extra_bytes, comment_bytes, offset = _ENTRY.unpack_from(entries, place)
        name_end = place + _ENTRY.size + name_bytes
        if name_end + extra_bytes > len(entries):
            break
        if offset == _IN_ZIP64 and entries.startswith(b"\x01\0", name_end):
            # The offset is the last of the numbers that were too large for the entry itself.
            field_end = name_end + 4 + int.from_bytes(entries[name_end + 2 : name_end + 4], "little")
            offset = int.from_bytes(entries[field_end - 8 : field_end], "little")
        members[entries[place + _ENTRY.size : name_end]] = _Member(offset, stored_bytes)
        place = entries.find(b"PK\x01\x02", name_end + extra_bytes + comment_bytes)
    return members


def _text(window: Window, members: dict[bytes, _Member], name: bytes) -> bytes:
    return _content(window, members[name]).strip() if name in members else b""


def _content(window: Window, member: _Member) -> bytes:
    """The start of a member, or nothing if it cannot be read."""
    header = window.read(member.offset, _LOCAL.size)
    if len(header) < _LOCAL.size:
        return b""
    method, name_bytes, extra_bytes = _LOCAL.unpack(header)
    start = member.offset + _LOCAL.size + name_bytes + extra_bytes
    stored = window.read(start, min(member.stored_bytes, _MEMBER_BYTES))
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, _MEMBER_BYTES) if method else stored
    except zlib.error:
        return b""
