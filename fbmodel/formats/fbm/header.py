"""The fixed header, which sits between a FlatBuffer's identifier and its contents."""

import struct
from typing import NamedTuple

import xxhash

from fbmodel.errors import CorruptFileError, UnsupportedFormatError
from fbmodel.storage import InputFile

MAGIC = b"FBM1"
VERSION = 1
BLOCKED, BASE, FOREIGN = 0x1, 0x2, 0x4
KNOWN_FEATURES = BLOCKED | BASE | FOREIGN
MAX_INDEX_SIZE = (1 << 31) - 1
NONE = 0xFFFFFFFF
MAX_INLINE_LITERAL = 1024

_LAYOUT = struct.Struct("<IIQQQQQQQ")
HEADER_START = 8
HEADER_SIZE = _LAYOUT.size
HEADER_END = HEADER_START + HEADER_SIZE
_CHECKSUM_START = HEADER_END - 8
# The identifier, `header_size`, `version` and `file_size`: all that a probe needs.
PROBED_FIELDS = struct.Struct("<4x4sII16xQ")


class Header(NamedTuple):
    """The index is `[0, index_size)`. Its first `catalog_size` bytes are checked at every open."""

    header_size: int
    version: int
    required_features: int
    index_size: int
    file_size: int
    catalog_size: int
    bodies_checksum: int
    reserved: int = 0
    checksum: int = 0

    def to_bytes(self) -> bytes:
        return _LAYOUT.pack(*self)

    @classmethod
    def from_bytes(cls, file_start: bytes | memoryview) -> "Header":
        return cls._make(_LAYOUT.unpack_from(file_start, HEADER_START))


def has_magic(source: InputFile) -> bool:
    return source.head.startswith(MAGIC, 4)


def read_header(source: InputFile) -> Header:
    """The header of a file that this release can read and that is all there."""
    if not has_magic(source):
        raise UnsupportedFormatError(f"{source.name}: is not an fbmodel file")
    source.check_range(0, HEADER_END)
    header = Header.from_bytes(source.head)
    if header.version != VERSION:
        raise UnsupportedFormatError(
            f"{source.name}: has format version {header.version} and this release reads {VERSION}; "
            "upgrade fbmodel"
        )
    if unknown := header.required_features & ~KNOWN_FEATURES:
        raise UnsupportedFormatError(
            f"{source.name}: requires features that this release lacks ({unknown:#x}); upgrade fbmodel"
        )
    if (
        header.header_size % 16
        or not HEADER_END <= HEADER_START + header.header_size <= header.catalog_size <= header.index_size
        or header.index_size > min(header.file_size, MAX_INDEX_SIZE)
    ):
        raise CorruptFileError(f"{source.name}: the sizes in the header contradict each other")
    source.check_range(0, header.file_size)
    return header


def catalog_checksum(index: memoryview, catalog_size: int) -> int:
    digest = xxhash.xxh3_64(index[:_CHECKSUM_START])
    digest.update(index[HEADER_END:catalog_size])
    return digest.intdigest()


def seal(index: memoryview, header: Header) -> None:
    """Write `header` into a finished index, with both checksums."""
    bodies_checksum = xxhash.xxh3_64_intdigest(index[header.catalog_size : header.index_size])
    header = header._replace(bodies_checksum=bodies_checksum)
    index[HEADER_START:HEADER_END] = header.to_bytes()
    header = header._replace(checksum=catalog_checksum(index, header.catalog_size))
    index[HEADER_START:HEADER_END] = header.to_bytes()
