"""Walk a GGUF header, whose length is known only at its end."""

import copy
import struct
from typing import Any, Literal

import numpy as np

from fbmodel.errors import CorruptFileError, UnsupportedFormatError
from fbmodel.formats.gguf.layout import ARRAY, MAGIC, NUMBER_TYPES, STRING, VERSION
from fbmodel.options import Limits
from fbmodel.storage import InputFile

_FIRST_WINDOW_BYTES = 1 << 16


class Cursor:
    """A position in the header, starting after the version. It reads the file in growing steps."""

    def __init__(self, source: InputFile, limits: Limits) -> None:
        self._source, self._limits = source, limits
        self._window = b""
        self.position = 0
        if self.take(4) != MAGIC:
            raise CorruptFileError(f"{source.name}: does not begin as a GGUF file does")
        raw_version = self.take(4)
        self.big_endian = raw_version[:2] == b"\0\0"
        self._order: Literal[">", "<"] = ">" if self.big_endian else "<"
        self._u32, self._u64 = struct.Struct(self._order + "I"), struct.Struct(self._order + "Q")
        (version,) = self._u32.unpack(raw_version)
        if not 1 <= version <= VERSION:
            raise UnsupportedFormatError(f"{source.name}: is GGUF version {version}; try a newer fbmodel")
        self._count = self._u32 if version == 1 else self._u64

    def take(self, length: int) -> bytes:
        self._skip(length)
        return self._window[self.position - length : self.position]

    def u32(self) -> int:
        return self._number(self._u32)

    def u64(self) -> int:
        return self._number(self._u64)

    def count(self) -> int:
        """A length or dimension, whose width depends on the version."""
        return self._number(self._count)

    def name(self) -> str:
        text = _text(self.take(self.count()))
        if isinstance(text, bytes):
            raise CorruptFileError(f"{self._source.name}: the name {text[:80]!r} is not UTF-8")
        return text

    def skip_value(self, kind: int, count: int = 1, depth: int = 0) -> None:
        """Check and pass over `count` values. `value_at` can then decode them."""
        if kind in NUMBER_TYPES:
            self._skip(count * NUMBER_TYPES[kind].itemsize)
        elif kind == STRING:
            self._skip_strings(count)
        elif kind == ARRAY:
            self._limits.check("max_depth", depth, f"{self._source.name}: the nesting of a value")
            for _ in range(count):
                self.skip_value(self.u32(), self.count(), depth + 1)
        else:
            raise CorruptFileError(
                f"{self._source.name}: unknown value type {kind} at byte {self.position:,}"
            )

    def value_at(self, position: int, kind: int) -> Any:
        """Decode one value. This cursor does not move, so threads may share it."""
        cursor = copy.copy(self)
        cursor.position = position
        value = cursor._values(kind, 1)[0]
        return bool(value) if isinstance(value, np.bool_) else value

    def _values(self, kind: int, count: int) -> Any:
        if kind == STRING:
            return self._strings(count)
        if kind == ARRAY:
            # An empty list already stands for an array of no strings.
            return [self._values(self.u32(), self.count()) for _ in range(count)] or ()
        dtype = NUMBER_TYPES[kind]
        return np.frombuffer(self.take(count * dtype.itemsize), dtype.newbyteorder(self._order)).astype(dtype)

    # A vocabulary goes through the next two loops, so they call as little as they can.

    def _skip_strings(self, count: int) -> None:
        unpack, width = self._count.unpack_from, self._count.size
        self._reach(self.position + count * width)
        window, position = self._window, self.position
        last = len(window) - width
        for _ in range(count):
            if position > last:
                self._reach(position + width)
                window, last = self._window, len(self._window) - width
            position += width + unpack(window, position)[0]
        self._skip(position - self.position)

    def _strings(self, count: int) -> list[str | bytes]:
        unpack, width = self._count.unpack_from, self._count.size
        window, end = self._window, self.position
        strings = []
        for _ in range(count):
            start = end + width
            end = start + unpack(window, end)[0]
            strings.append(_text(window[start:end]))
        self.position = end
        return strings

    def _number(self, layout: struct.Struct) -> int:
        self._skip(layout.size)
        number: int = layout.unpack_from(self._window, self.position - layout.size)[0]
        return number

    def _skip(self, length: int) -> None:
        self.position += length
        if self.position > len(self._window):
            self._reach(self.position)

    def _reach(self, end: int) -> None:
        held = len(self._window)
        if end > held:
            self._source.check_range(0, end)
            self._limits.check("max_index_bytes", end, f"{self._source.name}: the size of the header")
            ahead = min(max(2 * held, _FIRST_WINDOW_BYTES), self._source.size, self._limits.max_index_bytes)
            self._window += self._source.read(held, max(end, ahead) - held).tobytes()


def _text(raw: bytes) -> str | bytes:
    """Some vocabularies hold pieces of characters. Those stay bytes."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw
