"""Bounds-checked access to a FlatBuffers table. The Python package has no verifier, and is slow."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import CorruptFileError

Fields = Mapping[str, tuple[int, np.dtype[Any]]]
T = TypeVar("T")

_U32 = struct.Struct("<I").unpack_from


class Table:
    """The table that the offset at `pointer` leads to. Nothing is read past the end of `memory`."""

    __slots__ = ("_fields", "_offsets", "_position", "memory", "name")

    def __init__(self, memory: memoryview, pointer: int, fields: Fields, name: str) -> None:
        self.memory, self._fields, self.name = memory, fields, name
        try:
            self._position: int = pointer + _U32(memory, pointer)[0]
            vtable = self._position - struct.unpack_from("<i", memory, self._position)[0]
            if vtable < 0:
                raise self.corrupt("a table lies outside the index")
            count = min(struct.unpack_from("<H", memory, vtable)[0] // 2 - 2, len(fields))
            self._offsets = struct.unpack_from(f"<{count}H", memory, vtable + 4) + (0,) * (
                len(fields) - count
            )
        except struct.error:
            raise self.corrupt("a table lies outside the index") from None

    def detached(self) -> "Table":
        """The same table, without whatever a subclass holds."""
        table = Table.__new__(Table)
        table.memory, table.name, table._fields = self.memory, self.name, self._fields
        table._position, table._offsets = self._position, self._offsets
        return table

    def corrupt(self, problem: str) -> CorruptFileError:
        return CorruptFileError(f"{self.name}: {problem}")

    def field_position(self, field: str) -> int:
        """0 if the field is absent."""
        offset: int = self._offsets[self._fields[field][0]]
        return offset and self._position + offset

    def scalar(self, field: str) -> int:
        position, dtype = self.field_position(field), self._fields[field][1]
        if not position:
            return 0
        if position + dtype.itemsize > len(self.memory):
            raise self.corrupt(f"the field {field} lies outside the index")
        data = self.memory[position : position + dtype.itemsize]
        return int.from_bytes(data, "little", signed=dtype.kind == "i")

    def span(self, field: str) -> tuple[int, int]:
        """Where a vector's elements start, and how many there are."""
        slot, dtype = self._fields[field]
        if not self._offsets[slot]:
            return 0, 0
        pointer = self._position + self._offsets[slot]
        try:
            start = pointer + _U32(self.memory, pointer)[0] + 4
            count = _U32(self.memory, start - 4)[0]
        except struct.error:
            raise self.corrupt(f"the vector {field} lies outside the index") from None
        if start + count * dtype.itemsize > len(self.memory) or (count and start % dtype.alignment):
            raise self.corrupt(f"the vector {field} lies outside the index, or is misaligned")
        return start, count

    def vector(self, field: str) -> NDArray[Any]:
        start, count = self.span(field)
        return np.ndarray(count, self._fields[field][1], self.memory, start)

    def rows(self, field: str) -> list[Any]:
        """A vector as a list of ints, or of tuples in the schema's field order."""
        rows: list[Any] = self.vector(field).tolist() if self.field_position(field) else []
        return rows

    def item(self, items: Sequence[T], position: int, what: str) -> T:
        if not 0 <= position < len(items):
            raise self.corrupt(f"refers to {what} {position:,}, which does not exist or comes too late")
        return items[position]

    def check_ranges(self, starts: NDArray[Any], counts: NDArray[Any], size: int, what: str) -> None:
        """Ranges must ascend without overlap, or a small file could decode into a huge model."""
        ends = starts.astype(np.int64) + counts
        if len(ends) and (ends[-1] > size or (starts[1:] < ends[:-1]).any()):
            raise self.corrupt(f"ranges of {what} overlap or run past their end")


class Cursor:
    """Takes ranges from a list, and holds them to the same rule as `Table.check_ranges`."""

    __slots__ = ("_end", "_field", "_rows", "_table")

    def __init__(self, table: Table, field: str) -> None:
        self._table, self._field, self._rows, self._end = table, field, table.rows(field), 0

    def take(self, start: int, count: int) -> list[Any]:
        if start < self._end or start + count > len(self._rows):
            raise self._table.corrupt(f"ranges of {self._field} overlap or run past their end")
        self._end = start + count
        return self._rows[start : self._end]
