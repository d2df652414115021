"""The members of a zip archive, left where they lie."""

import functools
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from fbmodel.errors import CorruptFileError, UnsupportedFormatError
from fbmodel.formats import zip_directory
from fbmodel.formats.stored import check_disjoint
from fbmodel.formats.zip_directory import DEFLATED, STORED, Entry
from fbmodel.options import NO_LIMITS, Limits
from fbmodel.storage import Bytes, InputFile
from fbmodel.storage.checksum_state import ChecksumTable
from fbmodel.storage.extents import Checksum, Extent
from fbmodel.storage.input import named_buffer

_ENCRYPTED = 0x1
_MAX_DEFLATE_RATIO = 1032
_MOST_HEADER_BYTES = 4096
_INFLATE_STEP_BYTES = 1 << 16
_INFLATED_CHUNK_BYTES = 1 << 20


def list_members(archive: InputFile, limits: Limits) -> list[Entry]:
    """The files in the archive, once their sizes are known to be possible."""
    if (directory := zip_directory.find_directory(archive)) is None:
        fault = zip_directory.missing_directory(archive)
        raise fault.cause(f"{archive.name}: {fault.text}")
    members = [entry for entry in directory.entries(limits) if not entry.name.endswith("/")]
    names = set()
    for member in members:
        if member.flags & _ENCRYPTED or member.method not in (STORED, DEFLATED):
            raise UnsupportedFormatError(
                f"{archive.name}: {member.name!r} is encrypted, or compressed by other means than deflate"
            )
        if member.size > member.stored_size * (1 if member.method == STORED else _MAX_DEFLATE_RATIO):
            raise CorruptFileError(f"{archive.name}: {member.name!r} has an impossible place or size")
        if member.name in names:
            raise CorruptFileError(f"{archive.name}: {member.name!r} is in the archive twice")
        names.add(member.name)
    check_disjoint(archive, [(m.header_offset, m.stored_size, m.name) for m in members])
    archive.watch.checksum_source = _list_checksums, b""
    return members


def _list_checksums(name: str, data: Bytes) -> ChecksumTable:
    """Of the members that can be viewed. torch.save can be told to leave its checksums zero."""
    archive = named_buffer(name, data)
    members = sorted(
        (zip_directory.data_start(archive, member), member.size, member.crc)
        for member in list_members(archive, NO_LIMITS)
        if member.method == STORED and member.size and member.crc
    )
    starts, ends = [start for start, _, _ in members], [start + size for start, size, _ in members]
    return ChecksumTable(starts, ends, [crc for _, _, crc in members], zlib.crc32, _label_at)


def _label_at(name: str, data: Bytes, start: int) -> str:
    before = (m for m in list_members(named_buffer(name, data), NO_LIMITS) if m.header_offset < start)
    return repr(max(before, key=lambda member: member.header_offset).name)


class _Crc32:
    def __init__(self, start: int = 0) -> None:
        self._value = start

    def update(self, data: memoryview, /) -> None:
        self._value = zlib.crc32(data, self._value)

    def intdigest(self) -> int:
        return self._value


class Member(InputFile):
    """One file of an archive. With `verify`, the first `read` checks its CRC; inflating always does."""

    def __init__(self, archive: InputFile, entry: Entry, *, verify: bool, start: int | None = None) -> None:
        name = self.name = f"{archive.name}: {entry.name!r}"
        self.size, self.mode = entry.size, archive.mode
        start = zip_directory.data_start(archive, entry) if start is None else start
        archive.check_range(start, entry.stored_size)
        self.watch = archive.watch
        self.is_compressed = entry.method == DEFLATED
        if self.is_compressed:
            archive, start = _Inflated(name, Extent(archive, start, entry.stored_size), entry.size), 0
        self.extent = Extent(archive, start, entry.size, Checksum(_Crc32, entry.crc, name.__str__))
        self._unchecked = self._has_to_be_read = verify or self.is_compressed

    def direct(self, inner: Extent) -> Extent:
        """An extent of this member as one of the archive itself, if nothing has to be inflated or checked.

        What is fetched from a remote archive is always checked, since no later use could tell where it lay.
        """
        archive, start, _, checksum, _ = self.extent
        if self._has_to_be_read:
            return inner
        if archive.buffer is not None or checksum is None or not checksum.value:
            checksum = None
        elif inner.offset + inner.size < self.size or inner.offset > _MOST_HEADER_BYTES:
            self._unchecked = True
            return inner
        else:
            before = zlib.crc32(self.peek(0, inner.offset)) if inner.offset else 0
            checksum = checksum._replace(hasher=functools.partial(_Crc32, before))
        return Extent(archive, start + inner.offset, inner.size, checksum, inner.layout)

    def peek(self, offset: int, length: int) -> bytes:
        """Unchecked."""
        length = min(length, self.size - offset)
        return self.extent.source.read(self.extent.offset + offset, length).tobytes()

    def read(self, offset: int, length: int) -> Bytes:
        self.check_range(offset, length)
        if not self._unchecked:
            return self.extent.source.read(self.extent.offset + offset, length)
        data = self.extent.read(verify=True)
        self._unchecked = self.is_compressed
        return data[offset : offset + length]

    def chunks(self, offset: int, length: int) -> Iterator[Bytes]:
        """Always checked, so all of the member goes by."""
        return _between(self.extent.checked_chunks(), offset, offset + length)


class _Inflated(InputFile):
    """A deflated extent, which can only be read from its start."""

    def __init__(self, name: str, packed: Extent, size: int) -> None:
        self.name, self.size, self.mode = name, size, packed.source.mode
        self._packed = packed

    def read(self, offset: int, length: int) -> Bytes:
        data = bytearray()
        for chunk in self.chunks(offset, length):
            data += chunk.data
        return np.frombuffer(data if self.mode == "cow" else memoryview(data).toreadonly(), np.uint8)

    def chunks(self, offset: int, length: int) -> Iterator[Bytes]:
        return _between(self._inflate(offset + length), offset, offset + length)

    def _inflate(self, left: int) -> Iterator[Bytes]:
        packed = self._packed
        packed.source.watch.confirm_if_due()
        if left < self.size:
            # No deflate stream needs this much input for so many bytes, short of padding.
            packed = packed._replace(size=min(packed.size, 2 * left + 1024))
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        for chunk in packed.checked_chunks():
            for start in range(0, chunk.size, _INFLATE_STEP_BYTES):
                step = chunk[start : start + _INFLATE_STEP_BYTES].tobytes()
                while left:
                    try:
                        data = inflater.decompress(step, min(left, _INFLATED_CHUNK_BYTES))
                    except zlib.error as error:
                        raise CorruptFileError(f"{self.name} cannot be decompressed: {error}") from None
                    if not data:
                        break
                    step, left = inflater.unconsumed_tail, left - len(data)
                    yield np.frombuffer(data, np.uint8)
        if left:
            raise CorruptFileError(f"{self.name} decompresses to less than its stated size")


def in_archive(extent: Extent) -> Extent:
    """What is read from the file for an extent, which for one inside a member is all of that."""
    if not isinstance(extent.source, Member):
        return extent
    stored = extent.source.extent
    return stored.source._packed if isinstance(stored.source, _Inflated) else stored


def check_members(archive: InputFile, members: Sequence[Member]) -> None:
    with archive.expecting(in_archive(Extent(member, 0, member.size))[1:3] for member in members):
        for member in members:
            member.extent.check()


def _between(chunks: Iterator[Bytes], start: int, end: int) -> Iterator[Bytes]:
    position = 0
    for chunk in chunks:
        if position + chunk.size > start and position < end:
            yield chunk[max(start - position, 0) : end - position]
        position += chunk.size
