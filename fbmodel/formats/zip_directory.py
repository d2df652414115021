"""The records of a zip archive. NPZ files and PyTorch checkpoints are such archives.

Not `zipfile`, which builds every entry before it answers: a probe needs a few, and a limit must come first.
"""

import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from fbmodel.errors import CorruptFileError, TruncatedFileError
from fbmodel.formats.codec import Fault
from fbmodel.options import Limits
from fbmodel.storage import InputFile
from fbmodel.storage.input import FETCH_AGAIN

STORED, DEFLATED = 0, 8
# The magic, the method, and the lengths of the name and the extra field.
LOCAL_HEADER = struct.Struct("<4s4xH16xHH")

_LOCAL_MAGIC, _ENTRY_MAGIC, _END_MAGIC, _END64_MAGIC = b"PK\3\4", b"PK\1\2", b"PK\5\6", b"PK\6\6"
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END, _END64 = struct.Struct("<10xHII2x"), struct.Struct("<32xQQQ")
_EXTRA_FIELD = struct.Struct("<HH")
_LOCATOR_BYTES = 20
_MAX_COMMENT_BYTES = 0xFFFF
_IN_ZIP64, _ZIP64_FIELD = 0xFFFFFFFF, 1
_UTF8_NAME = 0x800
# What marks a kind is written first or last, with the tensors in between.
_EDGE_BYTES = 8 << 10
_SAMPLED_NAMES = 12
_MEMBER_BYTES = 1024


class Entry(NamedTuple):
    name: str
    flags: int
    method: int
    crc: int
    stored_size: int
    size: int
    header_offset: int


class Directory(NamedTuple):
    """Where an archive's central directory lies, and how many entries it claims."""

    source: InputFile
    claimed: int
    size: int
    offset: int

    def entries(self, limits: Limits) -> list[Entry]:
        counted = f"{self.source.name}: the number of zip members"
        limits.check("max_tensors", self.claimed, counted)
        limits.check("max_index_bytes", self.size, f"{self.source.name}: the size of the zip directory")
        data, place = self.source.peek(self.offset, self.size), 0
        entries: list[Entry] = []
        while place < len(data) and len(entries) <= limits.max_tensors:
            try:
                entry, place = _entry_at(data, place)
            except (struct.error, ValueError) as error:
                raise CorruptFileError(
                    f"{self.source.name}: a damaged zip archive ({error}); fetch it again"
                ) from None
            entries.append(entry)
        limits.check("max_tensors", len(entries), counted)
        return entries


class Sample:
    """Both ends of a directory, or all of a short one. It is enough to tell kinds of archive apart."""

    def __init__(self, directory: Directory) -> None:
        self._source, _, size, offset = directory
        if size <= 2 * _EDGE_BYTES:
            self._data = self._source.peek(offset, size)
        else:
            last = offset + size - _EDGE_BYTES
            self._data = self._source.peek(offset, _EDGE_BYTES) + self._source.peek(last, _EDGE_BYTES)

    def names(self) -> Iterator[bytes]:
        """The first few names, and then the last few."""
        yield from itertools.islice(self._names(0), _SAMPLED_NAMES)
        yield from self._names(max(len(self._data) - 64 * _SAMPLED_NAMES, 0))

    def __contains__(self, name: bytes) -> bool:
        return self._find(name) is not None

    def text(self, name: bytes) -> bytes:
        """The start of a member, or nothing if there is no sound one of that name."""
        if (place := self._find(name)) is None:
            return b""
        try:
            entry = _entry_at(self._data, place)[0]
        except (struct.error, ValueError):
            return b""
        return member_start(self._source, entry.header_offset, entry.stored_size).strip()

    def _names(self, place: int) -> Iterator[bytes]:
        find, last = self._data.find, len(self._data) - _ENTRY.size
        while 0 <= (place := find(_ENTRY_MAGIC, place)) <= last:
            name = self._name_at(place)
            yield name
            place += _ENTRY.size + len(name)

    def _find(self, name: bytes) -> int | None:
        found = _ENTRY.size - 1
        while (found := self._data.find(name, found + 1)) >= 0:
            place = found - _ENTRY.size
            if self._data.startswith(_ENTRY_MAGIC, place) and self._name_at(place) == name:
                return place
        return None

    def _name_at(self, place: int) -> bytes:
        start = place + _ENTRY.size
        return self._data[start : start + _ENTRY.unpack_from(self._data, place)[6]]


def is_zip(source: InputFile) -> bool:
    return source.head.startswith((_LOCAL_MAGIC, _END_MAGIC))


def find_directory(source: InputFile) -> Directory | None:
    for comment_bytes in (0, _MAX_COMMENT_BYTES):
        start = max(source.size - comment_bytes - _END.size - _LOCATOR_BYTES - _END64.size, 0)
        tail = source.peek(start, source.size - start)
        end = tail.rfind(_END_MAGIC, 0, max(len(tail) - _END.size + 4, 0))
        if end < 0:
            continue
        claimed, size, offset = _END.unpack_from(tail, end)
        end64 = end - _LOCATOR_BYTES - _END64.size
        if end64 >= 0 and tail.startswith(_END64_MAGIC, end64):
            claimed, size, offset = _END64.unpack_from(tail, end64)
            end = end64
        # An archive stored inside a cut one has an end record too, but its offsets do not fit.
        if offset + size == start + end:
            return Directory(source, claimed, size, offset)
    return None


def missing_directory(source: InputFile) -> Fault:
    stop = f"the zip archive stops at {source.size:,} bytes without its directory"
    return Fault(TruncatedFileError, f"truncated, {stop}; {FETCH_AGAIN}")


def first_name(source: InputFile) -> bytes:
    """The name of the member at the start of the file, which needs no directory."""
    header = _local_header(source.head)
    return source.peek(LOCAL_HEADER.size, header[1]) if header else b""


def data_start(source: InputFile, entry: Entry) -> int:
    header = _local_header(source.read(entry.header_offset, LOCAL_HEADER.size).tobytes())
    if header is None:
        raise CorruptFileError(f"{source.name}: {entry.name!r} is not where the archive's directory says")
    return entry.header_offset + header[2]


def member_start(source: InputFile, offset: int, stored_size: int = _MEMBER_BYTES) -> bytes:
    """The first bytes of the member at `offset`, or nothing if they cannot be read."""
    if (header := _local_header(source.peek(offset, LOCAL_HEADER.size))) is None:
        return b""
    method, _, length = header
    stored = source.peek(offset + length, min(stored_size, _MEMBER_BYTES))
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, _MEMBER_BYTES) if method else stored
    except zlib.error:
        return b""


def _local_header(data: bytes) -> tuple[int, int, int] | None:
    """A member's method, the length of its name, and that of all that comes before its data."""
    if len(data) < LOCAL_HEADER.size or not data.startswith(_LOCAL_MAGIC):
        return None
    _, method, name_bytes, extra_bytes = LOCAL_HEADER.unpack_from(data)
    return method, name_bytes, LOCAL_HEADER.size + name_bytes + extra_bytes


def _entry_at(data: bytes, place: int) -> tuple[Entry, int]:
    """An entry of the directory, and where the next one starts."""
    magic, flags, method, crc, stored_size, size, *lengths, offset = _ENTRY.unpack_from(data, place)
    start = place + _ENTRY.size
    name_end, end = start + lengths[0], start + sum(lengths)
    if magic != _ENTRY_MAGIC or end > len(data):
        raise ValueError("an entry of its directory is malformed")
    if _IN_ZIP64 in (size, stored_size, offset):
        extra = data[name_end : name_end + lengths[1]]
        size, stored_size, offset = _widened((size, stored_size, offset), extra)
    name = data[start:name_end].decode("utf-8" if flags & _UTF8_NAME else "cp437")
    return Entry(name, flags, method, crc, stored_size, size, offset), end


def _widened(numbers: tuple[int, ...], extra: bytes) -> list[int]:
    """Each number that was too large for the entry itself is in its zip64 field, in order."""
    place = 0
    while (field := _EXTRA_FIELD.unpack_from(extra, place))[0] != _ZIP64_FIELD:
        place += _EXTRA_FIELD.size + field[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(_IN_ZIP64)}Q", extra, place + _EXTRA_FIELD.size))
    return [next(wide) if number == _IN_ZIP64 else number for number in numbers]
