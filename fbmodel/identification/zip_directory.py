"""Just enough of the zip format to look members up by name. `zipfile` would read every entry."""

import itertools
import struct
import zlib
from collections.abc import Iterator

from fbmodel.identification.window import Window

_END = struct.Struct("<12xII2x")
_END64 = struct.Struct("<40xQQ")
_LOCAL = struct.Struct("<8xH16xHH")
_ENTRY = struct.Struct("<20xI4xHH10xI")
_ENTRY_MAGIC = b"PK\x01\x02"
_LOCATOR_BYTES = 20
_MAX_COMMENT_BYTES = 0xFFFF
_IN_ZIP64 = 0xFFFFFFFF
# What marks a kind is written first or last, with the tensors in between.
_EDGE_BYTES = 8 << 10
_SAMPLED_NAMES = 12
_MEMBER_BYTES = 1024


class Directory:
    """Both ends of an archive's central directory, or all of a short one."""

    def __init__(self, window: Window, offset: int, size: int) -> None:
        self._window = window
        self.empty = not size
        if size <= 2 * _EDGE_BYTES:
            self._entries = window.read(offset, size)
        else:
            last = offset + size - _EDGE_BYTES
            self._entries = window.read(offset, _EDGE_BYTES) + window.read(last, _EDGE_BYTES)

    def sampled_names(self) -> Iterator[bytes]:
        """The first few names, and then the last few."""
        yield from itertools.islice(self._names(0), _SAMPLED_NAMES)
        yield from self._names(max(len(self._entries) - 64 * _SAMPLED_NAMES, 0))

    def __contains__(self, name: bytes) -> bool:
        return self._find(name) is not None

    def text(self, name: bytes) -> bytes:
        """The start of a member, or nothing if there is none of that name."""
        place = self._find(name)
        if place is None:
            return b""
        stored_bytes, name_bytes, extra_bytes, offset = _ENTRY.unpack_from(self._entries, place)
        extra = self._entries[place + _ENTRY.size + name_bytes :][:extra_bytes]
        if offset == _IN_ZIP64 and extra.startswith(b"\x01\0"):
            # The offset is the last of the numbers that were too large for the entry itself.
            field = extra[4 : 4 + int.from_bytes(extra[2:4], "little")]
            offset = int.from_bytes(field[-8:], "little")
        return member_start(self._window, offset, stored_bytes).strip()

    def _names(self, place: int) -> Iterator[bytes]:
        while 0 <= (place := self._entries.find(_ENTRY_MAGIC, place)) <= len(self._entries) - _ENTRY.size:
            name = self._name_at(place)
            yield name
            place += _ENTRY.size + len(name)

    def _find(self, name: bytes) -> int | None:
        found = _ENTRY.size - 1
        while (found := self._entries.find(name, found + 1)) >= 0:
            place = found - _ENTRY.size
            if self._entries.startswith(_ENTRY_MAGIC, place) and self._name_at(place) == name:
                return place
        return None

    def _name_at(self, place: int) -> bytes:
        start = place + _ENTRY.size
        return self._entries[start : start + _ENTRY.unpack_from(self._entries, place)[1]]


def find_directory(window: Window) -> Directory | None:
    for comment_bytes in (0, _MAX_COMMENT_BYTES):
        start = max(window.size - comment_bytes - _END.size - _LOCATOR_BYTES - _END64.size, 0)
        tail = window.read(start, window.size - start)
        end = tail.rfind(b"PK\x05\x06", 0, max(len(tail) - _END.size + 4, 0))
        if end < 0:
            continue
        size, offset = _END.unpack_from(tail, end)
        end64 = end - _LOCATOR_BYTES - _END64.size
        if end64 >= 0 and tail.startswith(b"PK\x06\x06", end64):
            size, offset = _END64.unpack_from(tail, end64)
            end = end64
        # An archive stored inside a cut one has an end record too, but its offsets do not fit.
        if offset + size == start + end:
            return Directory(window, offset, size)
    return None


def first_name(window: Window) -> bytes:
    """The name of the member at the start of the file, which needs no directory."""
    return window.read(_LOCAL.size, int.from_bytes(window.head[26:28], "little"))


def member_start(window: Window, offset: int, stored_bytes: int = _MEMBER_BYTES) -> bytes:
    """The first bytes of the member at `offset`, or nothing if they cannot be read."""
    header = window.read(offset, _LOCAL.size)
    if len(header) < _LOCAL.size:
        return b""
    method, name_bytes, extra_bytes = _LOCAL.unpack(header)
    start = offset + _LOCAL.size + name_bytes + extra_bytes
    stored = window.read(start, min(stored_bytes, _MEMBER_BYTES))
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, _MEMBER_BYTES) if method else stored
    except zlib.error:
        return b""
