"""Where the data of each storage lies, in a checkpoint of either form."""

import functools
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from fbmodel.errors import CorruptFileError
from fbmodel.formats.codec import Checked
from fbmodel.formats.pytorch.unpickling import PERSISTENT, Call, Name
from fbmodel.formats.zip_directory import LOCAL_HEADER, STORED, Entry, data_start
from fbmodel.formats.zip_member import Member, check_members
from fbmodel.ir.dtypes import DType
from fbmodel.storage import InputFile
from fbmodel.storage.extents import Extent

_HAS_DESCRIPTOR = 0x8
_ZIP64_FROM = 0xFFFFFFFF
_ALIGNMENT = 64
_COUNT_BYTES = 8
_ELEMENTS = {
    "Double": DType.FLOAT64,
    "Float": DType.FLOAT32,
    "Half": DType.FLOAT16,
    "BFloat16": DType.BFLOAT16,
    "Long": DType.INT64,
    "Int": DType.INT32,
    "Short": DType.INT16,
    "Char": DType.INT8,
    "Byte": DType.UINT8,
    "Bool": DType.BOOL,
    "ComplexDouble": DType.COMPLEX128,
    "ComplexFloat": DType.COMPLEX64,
    "QInt8": DType.INT8,
    "QInt32": DType.INT32,
    "QUInt8": DType.UINT8,
    "QUInt4x2": DType.UINT8,
    "QUInt2x4": DType.UINT8,
}
_CLASSES = {f"{m}.{kind}Storage": dtype for m in ("torch", "torch.cuda") for kind, dtype in _ELEMENTS.items()}
_CLASSES |= dict.fromkeys(("torch.storage.UntypedStorage", "torch.storage._UntypedStorage"), DType.UINT8)


class Storage(NamedTuple):
    """`length` elements under `key`. A tensor's offset counts from `first`, which only old files set."""

    key: str
    kind: str
    dtype: DType
    length: int
    first: int

    @classmethod
    def of(cls, value: Any) -> "Storage | None":
        if type(value) is not Call or value.function is not PERSISTENT or type(value.arguments) is not tuple:
            return None
        if len(fields := value.arguments) not in (5, 6) or fields[0] != "storage":
            return None
        kind, key, count, view = fields[1], fields[2], fields[4], fields[-1]
        first = view[1] if type(view) is tuple and len(view) == 3 else 0
        if (type(kind), type(key), type(count), type(first)) != (Name, str, int, int):
            return None
        is_sound = kind in _CLASSES and 0 <= first <= count < 1 << 63 and len(key) < 256
        return cls(key, kind, _CLASSES[kind], count, first) if is_sound else None


class Storages(Protocol):
    is_big_endian: bool

    def extent(self, key: str) -> Extent:
        """Raises `KeyError` if the file has no such storage."""

    def verify(self) -> Checked: ...


class ZipStorages:
    def __init__(self, archive: InputFile, members: list[Entry], *, verify: bool) -> None:
        self._archive, self._members, self._verify = archive, members, verify
        self._folder = members[0].name.partition("/")[0] + "/" if members else ""
        self._by_name = {member.name: member for member in members}
        self._extents: dict[str, Extent] = {}
        order = self.member("byteorder")
        self.is_big_endian = order is not None and order.peek(0, 8) == b"big"

    def member(self, name: str) -> Member | None:
        entry = self._by_name.get(self._folder + name)
        return entry and Member(self._archive, entry, verify=self._verify and entry.crc != 0)

    def extent(self, key: str) -> Extent:
        if key not in self._extents:
            entry = self._by_name[f"{self._folder}data/{key}"]
            start, is_checked = self._starts.get(entry.name), self._verify and entry.crc != 0
            if start is None or is_checked or self._archive.buffer is None:
                member = Member(self._archive, entry, verify=is_checked, start=start)
                self._extents[key] = Extent(member, 0, entry.size)
            else:
                self._extents[key] = Extent(self._archive, start, entry.size)
        return self._extents[key]

    def verify(self) -> Checked:
        # torch finds a member in any case of letters, so it might read another pickle than we have.
        pickle = f"{self._folder}data.pkl".lower()
        if sum(entry.name.lower() == pickle for entry in self._members) > 1:
            raise CorruptFileError(f"{self._archive.name}: has more than one data.pkl")
        # torch.save can be told to leave its checksums zero.
        summed = (entry for entry in self._members if entry.crc)
        check_members(
            self._archive,
            [Member(self._archive, e, verify=True, start=self._starts.get(e.name)) for e in summed],
        )
        return Checked.of(
            [Checked.ALL if entry.crc else Checked.NONE for entry in self._members if entry.size]
        )

    @functools.cached_property
    def _starts(self) -> dict[str, int]:
        """Reading each member's own header would take a page of the disk, or a request, for every tensor.

        In an archive as torch wrote it, data ends just before the next header, and starts aligned.
        """
        prefix, starts = f"{self._folder}data/", {}
        for member, after in pairwise(sorted(self._members, key=lambda member: member.header_offset)):
            if member.size and member.name.startswith(prefix):
                start = starts[member.name] = after.header_offset - _descriptor_bytes(member) - member.size
                if (
                    start % _ALIGNMENT
                    or member.method != STORED
                    or start < member.header_offset + LOCAL_HEADER.size
                ):
                    return {}
        first = next(iter(starts), None)
        return starts if first and starts[first] == data_start(self._archive, self._by_name[first]) else {}


def _descriptor_bytes(member: Entry) -> int:
    """The size of the record between a member's data and the next header."""
    if not member.flags & _HAS_DESCRIPTOR:
        return 0
    return 24 if member.size >= _ZIP64_FROM or member.header_offset >= _ZIP64_FROM else 16


class LegacyStorages:
    """After the pickles, for each of `keys`: a count of its elements, and then those, little-endian."""

    is_big_endian = False

    def __init__(self, source: InputFile, start: int, keys: Any, persistent: list[Call]) -> None:
        self._source = source
        # The first use of a key says what its elements are.
        known = {storage.key: storage for storage in map(Storage.of, reversed(persistent)) if storage}
        if type(keys) is not list or not all(type(key) is str and key in known for key in keys):
            raise CorruptFileError(f"{source.name}: its list of storages does not fit its tensors")
        self._found: dict[str, tuple[Storage, Extent]] = {}
        for key in keys:
            size = known[key].length * known[key].dtype._word_bytes
            self._found[key] = known[key], Extent(source, start + _COUNT_BYTES, size)
            start += _COUNT_BYTES + size
        source.check_range(0, start)

    def extent(self, key: str) -> Extent:
        return self._found[key][1]

    def verify(self) -> Checked:
        places = {extent.offset - _COUNT_BYTES: storage for storage, extent in self._found.values()}
        with self._source.expecting((place, _COUNT_BYTES) for place in places):
            for place, storage in places.items():
                stated = int.from_bytes(self._source.read(place, _COUNT_BYTES).tobytes(), "little")
                if stated != storage.length:
                    raise CorruptFileError(
                        f"{self._source.name}: storage {storage.key!r} is not of its stated size"
                    )
        return Checked.NONE
