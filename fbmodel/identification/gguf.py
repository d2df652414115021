"""GGUF. The file does not state its size, which follows from the tensor table behind all the metadata.

A vocabulary there can be stepped over only one string at a time. So a first pass guesses where each long
list ends, and is believed if it accounts for the file's size exactly. If not, a second takes every step.
"""

import math
import re
import struct

from fbmodel.errors import ValidationError
from fbmodel.identification.result import Identification, truncation
from fbmodel.identification.window import Window
from fbmodel.ir.dtypes import GGUF_CODE_BASE, DType
from fbmodel.options import GraphDumpFormat

_STRING, _ARRAY, _UINT32 = 8, 9, 4
_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_ELEMENT_BYTES = {0: 4, 1: 2, 24: 1, 25: 2, 26: 4, 27: 8, 28: 8, 30: 2}
_ALIGNMENT_KEY = b"general.alignment"

_MAX_ENTRIES = 100_000
_MAX_STRINGS = 1_000_000
_MAX_FETCHED_BYTES = 64 << 20
_MAX_NAME_BYTES = 0xFFFF
_MAX_RANK = 8
_MAX_NESTING = 8
_LONG_LIST = 256
_PROBE_BYTES = 256
_STRING_RUN = re.compile(rb"\0{7}[^\0]+\0{7}[^\0]+\0{7}[^\0]+\0{7}")
_TENSOR_ENTRIES = re.compile(
    rb"(?:(.)\0{7}[ -~]++(?:\x02\0\0\0.{28}|\x01\0\0\0.{20}|\x03\0\0\0.{36}|\x04\0\0\0.{44}))++", re.DOTALL
)


class _UnreadableError(Exception):
    """The header is damaged, or past the bounds: its size stays unknown."""


class _CutError(Exception):
    """The file ends inside its header, which needs `args[0]` bytes at least."""


def check(window: Window) -> Identification | None:
    head = window.head
    if head[:4] != b"GGUF" or len(head) < 8:
        return None
    order = ">" if head[4:6] == b"\0\0" else "<"
    (version,) = struct.unpack_from(order + "I", head, 4)
    if not 1 <= version <= 3:
        return None
    return Identification("gguf", GraphDumpFormat.GGUF, str(version), _problem(window, order, version))


def _problem(window: Window, order: str, version: int) -> str | None:
    if order == "<" and version > 1:
        try:
            if window.size in _GuessingWalk(window, order, version).sizes():
                return None
        except (_UnreadableError, _CutError):
            pass
    try:
        needed, padded = _Walk(window, order, version).sizes()
    except _UnreadableError:
        return None
    except _CutError as cut:
        return truncation(window.size, cut.args[0], exact=False)
    return truncation(window.size, padded) if window.size < needed else None


class _Walk:
    """One pass over the header."""

    chunk_bytes = 1 << 20

    def __init__(self, window: Window, order: str, version: int) -> None:
        self.window = window
        self.position = 8
        self._chunk, self._chunk_start = window.head, 0
        self._fetched = self._strings = self._values = 0
        count = "I" if version == 1 else "Q"
        self._count, self._u32, self._u64 = (struct.Struct(order + code) for code in (count, "I", "Q"))

    def sizes(self) -> tuple[int, int]:
        """Where the file's content ends, and where the padding after it does."""
        tensors, entries = self._number(self._count), self._number(self._count)
        if max(tensors, entries) > _MAX_ENTRIES:
            raise _UnreadableError
        alignment = 32
        for _ in range(entries):
            key = self._name()
            kind = self._number(self._u32)
            if kind == _UINT32 and key == _ALIGNMENT_KEY:
                alignment = self._number(self._u32) or alignment
            else:
                self._skip_value(kind, 0)
        data_size = self.data_size(tensors) if tensors else 0
        end = self.position + (-self.position % alignment + data_size if data_size else 0)
        return end, end + -end % alignment

    def data_size(self, tensors: int) -> int:
        return max(self.tensor_end() for _ in range(tensors))

    def tensor_end(self) -> int:
        self._name()
        rank = self._number(self._u32)
        if rank > _MAX_RANK:
            raise _UnreadableError
        shape = [self._number(self._count) for _ in range(rank)][::-1]
        kind, offset = self._number(self._u32), self._number(self._u64)
        if kind in _ELEMENT_BYTES:
            return offset + _ELEMENT_BYTES[kind] * math.prod(shape)
        try:
            return offset + DType(GGUF_CODE_BASE + kind).nbytes(shape)
        except (ValueError, ValidationError):
            raise _UnreadableError from None

    def skip_strings(self, count: int) -> None:
        self._strings += count
        if self._strings > _MAX_STRINGS:
            raise _UnreadableError
        unpack, width = self._count.unpack_from, self._count.size
        while count:
            place = self._reach(width)
            chunk, last = self._chunk, len(self._chunk) - width
            while count and place <= last:
                place += width + unpack(chunk, place)[0]
                count -= 1
            self.position = self._chunk_start + place

    def _skip_value(self, kind: int, depth: int) -> None:
        if kind in _SCALAR_BYTES:
            self.position += _SCALAR_BYTES[kind]
        elif kind == _STRING:
            length = self._number(self._count)
            self.position += length
        elif kind == _ARRAY and depth < _MAX_NESTING:
            self._skip_array(self._number(self._u32), self._number(self._count), depth)
        else:
            raise _UnreadableError

    def _skip_array(self, kind: int, count: int, depth: int) -> None:
        if kind in _SCALAR_BYTES:
            self.position += count * _SCALAR_BYTES[kind]
        elif kind == _STRING:
            self.skip_strings(count)
        else:
            self._values += count
            if self._values > _MAX_ENTRIES:
                raise _UnreadableError
            for _ in range(count):
                self._skip_value(kind, depth + 1)

    def _name(self) -> bytes:
        length = self._number(self._count)
        if length > _MAX_NAME_BYTES:
            raise _UnreadableError
        place = self._reach(length)
        self.position += length
        return self._chunk[place : place + length]

    def _number(self, layout: struct.Struct) -> int:
        place = self._reach(layout.size)
        self.position += layout.size
        number: int = layout.unpack_from(self._chunk, place)[0]
        return number

    def _reach(self, length: int) -> int:
        """Have the next `length` bytes in the chunk, and say where."""
        place = self.position - self._chunk_start
        if place + length <= len(self._chunk):
            return place
        if self.position + length > self.window.size:
            raise _CutError(self.position + length)
        self._chunk_start = self.position
        self._chunk = self.window.read(self.position, max(length, self.chunk_bytes))
        self._fetched += len(self._chunk)
        if self._fetched > _MAX_FETCHED_BYTES:
            raise _UnreadableError
        return 0


class _GuessingWalk(_Walk):
    """Leaps over long lists, and takes the last tensor in the table for the last in the file."""

    chunk_bytes = 1024
    _probes_left = 256

    def data_size(self, tensors: int) -> int:
        entries = _TENSOR_ENTRIES.match(self.window.read(self.position, 128 * tensors))
        if entries is None:
            raise _UnreadableError
        self.position += entries.start(1)
        return self.tensor_end()

    def skip_strings(self, count: int) -> None:
        if count < _LONG_LIST:
            super().skip_strings(count)
            return
        # No stride is long enough to clear the numbers, four bytes a token, that follow a vocabulary.
        inside, stride = self.position, 3 * count
        outside = inside + 8 * count
        while self._string_near(outside) is not None:
            inside, outside = outside, outside + stride
        while outside - inside > _PROBE_BYTES:
            middle = (inside + outside) // 2
            inside, outside = (inside, middle) if self._string_near(middle) is None else (middle, outside)
        self._pass_last_strings(self._string_near(inside) or self.position)

    def _string_near(self, offset: int) -> int | None:
        """Where a run of short strings starts, just after `offset`."""
        self._probes_left -= 1
        if self._probes_left < 0:
            raise _UnreadableError
        run = _STRING_RUN.search(self.window.read(offset, _PROBE_BYTES), 1)
        return offset + run.start() - 1 if run else None

    def _pass_last_strings(self, start: int) -> None:
        """The last thing that reads as a string is the next entry's name, so stop in front of it."""
        chunk = self.window.read(start, 16 * _PROBE_BYTES)
        place = name = 0
        while (
            place < len(chunk) and 0 < (length := int.from_bytes(chunk[place : place + 8], "little")) < 4096
        ):
            name, place = place, place + 8 + length
        self.position = start + name
