"""The members of a zip archive, left where they lie. NPZ files and PyTorch checkpoints are such archives."""

import struct
import zipfile
import zlib

import numpy as np

from fbmodel.errors import ChecksumError, CorruptFileError, UnsupportedFormatError
from fbmodel.formats.stored import Stored, check_disjoint
from fbmodel.options import Limits
from fbmodel.storage import Bytes, InputFile
from fbmodel.storage.stream import as_stream

LOCAL_HEADER = struct.Struct("<4s22xHH")

_ENCRYPTED = 0x1
_MAX_DEFLATE_RATIO = 1032
_INFLATE_STEP_BYTES = 1 << 16


def is_zip(source: InputFile) -> bool:
    return source.read(0, min(source.size, 2)).tobytes() == b"PK"


def list_members(archive: InputFile, limits: Limits) -> list[zipfile.ZipInfo]:
    """The files in the archive, once their sizes are known to be possible."""
    try:
        with zipfile.ZipFile(as_stream(archive)) as directory:
            members = [member for member in directory.infolist() if not member.filename.endswith("/")]
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError) as error:
        raise CorruptFileError(f"{archive.name}: a damaged zip archive ({error}); fetch it again") from None
    limits.check("max_tensors", len(members), f"{archive.name}: the number of zip members")
    names = set()
    for member in members:
        where = f"{archive.name}: {member.filename!r}"
        stored = member.compress_type == zipfile.ZIP_STORED
        if member.flag_bits & _ENCRYPTED or not (stored or member.compress_type == zipfile.ZIP_DEFLATED):
            raise UnsupportedFormatError(f"{where} is encrypted, or compressed by other means than deflate")
        largest = member.compress_size * (1 if stored else _MAX_DEFLATE_RATIO)
        if member.header_offset < 0 or member.file_size > largest:
            raise CorruptFileError(f"{where} has an impossible place or size")
        if member.filename in names:
            raise CorruptFileError(f"{where} is in the archive twice")
        names.add(member.filename)
    check_disjoint(archive, [(m.header_offset, m.compress_size, m.filename) for m in members])
    return members


class Member(InputFile):
    """One file of an archive. With `verify`, the first `read` checks its CRC; inflating always does."""

    def __init__(
        self, archive: InputFile, entry: zipfile.ZipInfo, *, verify: bool, start: int | None = None
    ) -> None:
        self.name, self.size, self.mode = f"{archive.name}: {entry.filename!r}", entry.file_size, archive.mode
        self._archive, self._entry, self._unchecked = archive, entry, verify
        self._deflated = entry.compress_type == zipfile.ZIP_DEFLATED
        self._start = self._data_start() if start is None else start
        archive.check_range(self._start, entry.compress_size)
        self._is_plain = not (verify or self._deflated)

    def direct(self, tensor: Stored) -> Stored:
        """A tensor in this member as one in the archive itself, if nothing has to be inflated or checked."""
        if not self._is_plain:
            return tensor
        return tensor._replace(source=self._archive, offset=self._start + tensor.offset)

    def peek(self, length: int) -> bytes:
        """Up to `length` bytes from the start, unchecked."""
        length = min(length, self.size)
        return (
            self._inflate(length) if self._deflated else self._archive.read(self._start, length)
        ).tobytes()

    def read(self, offset: int, length: int) -> Bytes:
        self.check_range(offset, length)
        if not (self._deflated or self._unchecked):
            return self._archive.read(self._start + offset, length)
        data = self._inflate(self.size) if self._deflated else self._archive.read(self._start, self.size)
        if zlib.crc32(data.data) != self._entry.CRC:
            raise ChecksumError(f"{self.name} does not match its checksum; fetch or copy the file again")
        self._unchecked = False
        return data[offset : offset + length]

    def _data_start(self) -> int:
        offset = self._entry.header_offset
        magic, *lengths = LOCAL_HEADER.unpack(self._archive.read(offset, LOCAL_HEADER.size).data)
        if magic != b"PK\x03\x04":
            raise CorruptFileError(f"{self.name} is not where the archive's directory says")
        return offset + LOCAL_HEADER.size + int(sum(lengths))

    def _inflate(self, length: int) -> Bytes:
        available = self._entry.compress_size
        if length < self.size:
            # No deflate stream needs this much input for `length` bytes, short of padding.
            available = min(available, 2 * length + 1024)
        packed = self._archive.read(self._start, available)
        inflater, data = zlib.decompressobj(-zlib.MAX_WBITS), bytearray()
        try:
            for start in range(0, packed.size, _INFLATE_STEP_BYTES):
                if len(data) < length:
                    step = packed[start : start + _INFLATE_STEP_BYTES]
                    data += inflater.decompress(step.data, length - len(data))
        except zlib.error as error:
            raise CorruptFileError(f"{self.name} cannot be decompressed: {error}") from None
        if len(data) < length:
            raise CorruptFileError(f"{self.name} decompresses to less than its stated size")
        return np.frombuffer(data if self.mode == "cow" else memoryview(data).toreadonly(), np.uint8)
