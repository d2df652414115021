"""Walk a GGUF header, whose length is known only at its end."""

import copy
import struct
from typing import Any, Literal

import numpy as np

from fbmodel.errors import CorruptFileError, TruncatedFileError, UnsupportedFormatError
from fbmodel.formats.gguf import layout
from fbmodel.formats.gguf.layout import ARRAY, NUMBER_TYPES, STRING
from fbmodel.ir.attributes import text_or_bytes
from fbmodel.ir.dtypes import DType
from fbmodel.options import Limits
from fbmodel.storage import InputFile
from fbmodel.storage.input import truncation

_FIRST_CHUNK_BYTES, _LARGEST_CHUNK_BYTES = 64 << 10, 16 << 20
_NUMBER_BYTES = {kind: dtype.itemsize for kind, dtype in NUMBER_TYPES.items()}
_STRUCTS = {order + code: struct.Struct(order + code) for order in "<>" for code in "IQ"}


def preamble(source: InputFile) -> tuple[int, bool] | None:
    """The version, and whether it is written big-endian. None without the magic."""
    head = source.head
    if not head.startswith(layout.MAGIC) or len(head) < 8:
        return None
    big_endian = head[4:6] == b"\0\0"
    return int.from_bytes(head[4:8], "big" if big_endian else "little"), big_endian


class Cursor:
    """A position in the header, starting after the version. `needed` is how far it last had to see."""

    def __init__(self, source: InputFile, limits: Limits) -> None:
        self.source, self._limits = source, limits
        if (opening := preamble(source)) is None:
            raise CorruptFileError(f"{source.name}: does not begin as a GGUF file does")
        version, self.big_endian = opening
        if not 1 <= version <= layout.VERSION:
            raise UnsupportedFormatError(f"{source.name}: is GGUF version {version}; try a newer fbmodel")
        self._order: Literal[">", "<"] = ">" if self.big_endian else "<"
        self._u32, self._u64 = _STRUCTS[self._order + "I"], _STRUCTS[self._order + "Q"]
        self._count = self._u32 if version == 1 else self._u64
        self.position = self.needed = 8
        self._chunk, self._chunk_start = source.head[: limits.max_index_bytes], 0

    def counts(self) -> tuple[int, int]:
        """How many tensors and how many metadata entries there are. They come first."""
        counts = self._number(self._count), self._number(self._count)
        self._check_limit("max_tensors", counts[0], "the number of tensors")
        return counts

    def metadata(self, count: int) -> dict[str, tuple[int, int, int]]:
        """Check and pass over the entries. Returns each one's kind, start and end, for `value`."""
        entries = {}
        for _ in range(count):
            key, kind, start = self._name(), self._number(self._u32), self.position
            if key in entries:
                raise CorruptFileError(f"{self.source.name}: gives the metadata key {key!r} twice")
            self._skip_values(kind, 1, 0)
            entries[key] = kind, start, self.position
        self._reach(0)
        return entries

    def alignment(self, entries: dict[str, tuple[int, int, int]]) -> int:
        entry = entries.get(layout.ALIGNMENT_KEY)
        alignment = layout.alignment_of({layout.ALIGNMENT_KEY: self.value(*entry)} if entry else {})
        if alignment is None:
            raise CorruptFileError(f"{self.source.name}: {layout.ALIGNMENT_RULE}")
        return alignment

    def tensor(self) -> tuple[str, DType, list[int], int]:
        """The next entry of the tensor table: name, dtype, shape, and offset from the start of the data."""
        name, rank = self._name(), self._number(self._u32)
        if rank > self._limits.max_rank:
            self._check_limit("max_rank", rank, f"the rank of tensor {name!r}")
        shape = [self._number(self._count) for _ in range(rank)][::-1]
        code, offset = self._number(self._u32), self._number(self._u64)
        if code not in layout.TENSOR_TYPES:
            raise UnsupportedFormatError(
                f"{self.source.name}: tensor {name!r} has the unknown type {code}; try a newer fbmodel"
            )
        return name, layout.TENSOR_TYPES[code], shape, offset

    def value(self, kind: int, start: int, end: int) -> Any:
        """Decode one value. This cursor does not move, so threads may share it."""
        cursor = copy.copy(self)
        cursor.position = cursor._chunk_start = start
        cursor._chunk = self.source.peek(start, end - start)
        value = cursor._values(kind, 1)[0]
        return bool(value) if isinstance(value, np.bool_) else value

    def _skip_values(self, kind: int, count: int, depth: int) -> None:
        if kind in _NUMBER_BYTES:
            self.position += count * _NUMBER_BYTES[kind]
        elif kind == STRING:
            self._skip_strings(count)
        elif kind == ARRAY:
            self._skip_arrays(count, depth)
        else:
            raise CorruptFileError(f"{self.source.name}: unknown value type {kind} at byte {self.position:,}")

    def _skip_arrays(self, count: int, depth: int) -> None:
        self._check_limit("max_depth", depth, "the nesting of a value")
        for _ in range(count):
            self._skip_values(self._number(self._u32), self._number(self._count), depth + 1)

    def _values(self, kind: int, count: int) -> Any:
        if kind == STRING:
            return self._strings(count)
        if kind == ARRAY:
            # An empty list already stands for an array of no strings.
            arrays = (self._values(self._number(self._u32), self._number(self._count)) for _ in range(count))
            return list(arrays) or ()
        dtype = NUMBER_TYPES[kind]
        return np.frombuffer(self._take(count * dtype.itemsize), dtype.newbyteorder(self._order)).astype(
            dtype
        )

    # A vocabulary goes through the next two loops, so they call as little as they can.

    def _skip_strings(self, count: int) -> None:
        unpack, width = self._count.unpack_from, self._count.size
        if count > 1:
            self._check_reachable(self.position + count * width)
        while count:
            place = self._reach(width)
            chunk, last = self._chunk, len(self._chunk) - width
            for done in range(count):
                if place > last:
                    count -= done
                    break
                place += width + unpack(chunk, place)[0]
            else:
                count = 0
            self.position = self._chunk_start + place

    def _strings(self, count: int) -> list[str | bytes]:
        unpack, width = self._count.unpack_from, self._count.size
        chunk, end = self._chunk, self.position - self._chunk_start
        strings: list[str | bytes] = []
        for _ in range(count):
            start = end + width
            end = start + unpack(chunk, end)[0]
            # Some vocabularies hold pieces of characters. Those stay bytes.
            strings.append(text_or_bytes(chunk[start:end]))
        self.position = self._chunk_start + end
        return strings

    def _name(self) -> str:
        name = self._take(self._number(self._count))
        try:
            return name.decode()
        except UnicodeDecodeError:
            raise CorruptFileError(f"{self.source.name}: the name {name[:80]!r} is not UTF-8") from None

    def _take(self, length: int) -> bytes:
        place = self._reach(length)
        self.position += length
        return self._chunk[place : place + length]

    def _number(self, form: struct.Struct) -> int:
        place, size = self.position - self._chunk_start, form.size
        if place + size > len(self._chunk):
            place = self._reach(size)
        self.position += size
        number: int = form.unpack_from(self._chunk, place)[0]
        return number

    def _reach(self, length: int) -> int:
        """Have the next `length` bytes in the chunk, and say where."""
        place = self.position - self._chunk_start
        if place + length <= len(self._chunk):
            return place
        self._check_reachable(self.position + length)
        self._chunk_start = self.position
        ahead = min(self._next_chunk_bytes(), self._limits.max_index_bytes - self.position)
        self._chunk = self.source.peek(self.position, max(length, ahead))
        return 0

    def _next_chunk_bytes(self) -> int:
        """Doubling keeps the requests for a remote header few, and what is fetched in vain small."""
        return min(max(self.position, _FIRST_CHUNK_BYTES - self.position), _LARGEST_CHUNK_BYTES)

    def _check_reachable(self, end: int) -> None:
        self.needed, source = end, self.source
        if end > source.size:
            raise TruncatedFileError(f"{source.name}: {truncation(source.size, end, exact=False)}")
        self._check_limit("max_index_bytes", end, "the size of the header")

    def _check_limit(self, limit: str, amount: int, subject: str) -> None:
        if amount > getattr(self._limits, limit):
            self._limits.check(limit, amount, f"{self.source.name}: {subject}")
