"""String pools, from both sides."""

import struct
from collections.abc import Collection
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.formats.fbm.table import Table
from fbmodel.options import Limits

_BOUNDS = struct.Struct("<II").unpack_from
EXPANDED = "the size of the index with shared strings written out"


class StringReader:
    """Decodes one string at a time, or all at once."""

    __slots__ = ("_count", "_may_hold_binary", "_offsets_start", "_size", "_start", "_table", "_texts")

    def __init__(self, table: Table) -> None:
        self._table = table
        self._start, self._size = table.span("strings")
        self._offsets_start, offsets = table.span("string_offsets")
        self._count = offsets - 1
        self._texts: NDArray[np.object_] | None = None
        self._may_hold_binary = False

    def raw(self, string: int) -> bytes:
        if not 0 <= string < self._count:
            raise self._table.corrupt(f"refers to string {string:,}, which does not exist")
        start, end = _BOUNDS(self._table.memory, self._offsets_start + 4 * string)
        if not start < end <= self._size:
            raise self._table.corrupt(f"string {string:,} lies outside its pool")
        return bytes(self._table.memory[self._start + start : self._start + end - 1])

    def text(self, string: int) -> str:
        try:
            return self.raw(string).decode()
        except UnicodeDecodeError:
            raise self._table.corrupt(f"string {string:,} is not UTF-8") from None

    def texts(self, strings: NDArray[Any]) -> list[str]:
        """Many at once. Equal ids give the same object, so repeats cost no memory."""
        texts: list[str] = self.text_array(strings).tolist()
        return texts

    def text_array(self, strings: NDArray[Any]) -> NDArray[np.object_]:
        if self._texts is None:
            self._texts = np.fromiter(self._decode_all(), object, max(self._count, 0))
        self._check_ids(strings)
        texts = self._texts.take(strings)
        if self._may_hold_binary and None in texts.tolist():
            raise self._table.corrupt("a name is not UTF-8")
        return texts

    def check_expansion(self, columns: Collection[NDArray[Any]], limits: Limits) -> None:
        """A million references to one long string would take a terabyte to print or export."""
        sizes = np.diff(self.check_offsets()) - 1
        for strings in columns:
            self._check_ids(strings)
        if len(sizes) and int(sizes.max()) * sum(map(len, columns)) > limits.max_index_bytes:
            total = sum(int(sizes.take(strings).sum(dtype=np.int64)) for strings in columns)
            limits.check("max_index_bytes", total, f"{self._table.name}: {EXPANDED}")

    def _check_ids(self, strings: NDArray[Any]) -> None:
        if len(strings) and not 0 <= strings.min() <= strings.max() < self._count:
            raise self._table.corrupt("refers to a string that does not exist")

    def check_offsets(self) -> NDArray[Any]:
        offsets = self._table.vector("string_offsets")
        if len(offsets) < 2 or offsets[:2].tolist() != [0, 1] or offsets[-1] != self._size:
            raise self._table.corrupt("a string pool does not match its offsets")
        if (offsets[1:] <= offsets[:-1]).any():
            raise self._table.corrupt("a string pool's offsets do not ascend")
        return offsets

    def _decode_all(self) -> list[Any]:
        offsets = self.check_offsets()
        pool = self._table.vector("strings")
        if pool.take(offsets[1:] - 1).any():
            raise self._table.corrupt("a string lacks its closing zero byte")
        # Splitting is several times quicker than slicing, and right if no string holds a zero byte itself.
        if pool.size - np.count_nonzero(pool) == self._count:
            try:
                return str(pool.data, "utf-8").split("\0")
            except UnicodeDecodeError:
                pass
        self._may_hold_binary = True
        data = pool.tobytes()
        return [_text_or_none(data[start : end - 1]) for start, end in pairwise(offsets.tolist())]


def _text_or_none(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


class StringWriter:
    """Gives each distinct string one id."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._ids: dict[str | bytes, int] = {"": 0}
        self._expanded = 0

    def add(self, string: str | bytes) -> int:
        if not string:
            return 0
        self._expanded += len(string)
        return self._ids.setdefault(string, len(self._ids))

    def add_all(self, strings: Collection[Any]) -> list[int]:
        ids = self._ids
        self._expanded += sum(map(len, filter(None, strings)))
        return [ids.setdefault(string, len(ids)) if string else 0 for string in strings]

    def columns(self) -> dict[str, Any]:
        self._limits.check("max_index_bytes", self._expanded, EXPANDED)
        try:
            encoded = [string if isinstance(string, bytes) else string.encode() for string in self._ids]
        except AttributeError as error:
            raise ValidationError(f"a name must be a string, and {error.obj!r} is not") from None
        offsets = np.zeros(len(encoded) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)) + 1, out=offsets[1:])
        return {"strings": np.frombuffer(b"\0".join([*encoded, b""]), np.uint8), "string_offsets": offsets}
