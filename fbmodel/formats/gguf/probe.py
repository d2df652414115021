"""A GGUF file does not state its size, which follows from the tensor table behind all the metadata.

A vocabulary there can be stepped over only one string at a time. So a first pass guesses where each long
list ends, and is believed if it accounts for the file's size exactly. If not, a second takes every step.
"""

import re

from fbmodel.errors import CorruptFileError, FbmodelError, LimitError, TruncatedFileError
from fbmodel.formats.codec import Fault, Finding, cut_short
from fbmodel.formats.gguf.cursor import Cursor, preamble
from fbmodel.formats.gguf.layout import VERSION
from fbmodel.formats.reencoding import reencoding_fault
from fbmodel.ir.dtypes import DType
from fbmodel.options import GraphDumpFormat, Limits
from fbmodel.storage import InputFile

_VERSIONS = {n: Finding("gguf", GraphDumpFormat.GGUF, str(n)) for n in range(1, VERSION + 1)}
_BOUNDS = Limits(max_index_bytes=64 << 20, max_tensors=100_000, max_rank=8, max_depth=8)
_MAX_STRINGS = 1_000_000
_LONG_LIST = 256
_PROBE_BYTES = 256
_STRING_RUN = re.compile(rb"\0{7}[^\0]+\0{7}[^\0]+\0{7}[^\0]+\0{7}")
# The tensor table, as far as the length of the last entry's name.
_NAME_LENGTH = rb"[^\0]\0{7}"
_REST_OF_ENTRY = rb"[ -~]++(?:\x02\0\0\0.{28}|\x01\0\0\0.{20}|\x03\0\0\0.{36}|\x04\0\0\0.{44})"
_TENSOR_ENTRIES = re.compile(b"%s(?:%s%s)*+" % (_NAME_LENGTH, _REST_OF_ENTRY, _NAME_LENGTH), re.DOTALL)


def probe(source: InputFile) -> Finding | None:
    opening = preamble(source)
    return opening and _VERSIONS.get(opening[0])


def shortfall(source: InputFile) -> Fault | None:
    try:
        if source.size in _GuessingWalk(source, _BOUNDS).sizes():
            return None
    except FbmodelError:
        pass
    walk = _Walk(source, _BOUNDS)
    try:
        needed, padded = walk.sizes()
    except TruncatedFileError:
        return cut_short(source, walk.needed, exact=False)
    except FbmodelError:
        # The header is damaged, or past the bounds, so its size stays unknown.
        return reencoding_fault(source)
    if source.size < needed:
        return cut_short(source, padded)
    return reencoding_fault(source) if source.size > padded else None


class _Walk(Cursor):
    """One pass over the header, of a bounded length."""

    _strings_left, _arrays_left = _MAX_STRINGS, _BOUNDS.max_tensors

    def sizes(self) -> tuple[int, int]:
        """Where the file's content ends, and where the padding after it does."""
        tensors, entries = self.counts()
        self._check_limit("max_tensors", entries, "the number of metadata entries")
        alignment = self.alignment(self.metadata(entries))
        data_size = self._data_size(tensors) if tensors else 0
        end = self.position + (-self.position % alignment + data_size if data_size else 0)
        return end, end + -end % alignment

    def _data_size(self, tensors: int) -> int:
        return max(self._tensor_end() for _ in range(tensors))

    def _tensor_end(self) -> int:
        _, dtype, shape, offset = self.tensor()
        return offset + (DType.Q8_1_F16 if dtype is DType.Q8_1 else dtype).nbytes(shape)

    def _skip_strings(self, count: int) -> None:
        self._strings_left -= count
        if self._strings_left < 0:
            raise LimitError("too many strings to step over")
        super()._skip_strings(count)

    def _skip_arrays(self, count: int, depth: int) -> None:
        self._arrays_left -= count
        if self._arrays_left < 0:
            raise LimitError("too many arrays to step over")
        super()._skip_arrays(count, depth)


class _GuessingWalk(_Walk):
    """Leaps over long lists, and takes the last tensor in the table for the last in the file."""

    _probes_left = 256

    def _next_chunk_bytes(self) -> int:
        return 4 * _PROBE_BYTES

    def _data_size(self, tensors: int) -> int:
        entries = _TENSOR_ENTRIES.match(self.source.peek(self.position, 128 * tensors))
        if entries is None:
            raise CorruptFileError("the guess did not lead to the tensor table")
        self.position += entries.end() - 8
        return self._tensor_end()

    def _skip_strings(self, count: int) -> None:
        if count < _LONG_LIST:
            super()._skip_strings(count)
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
            raise LimitError("too many guesses")
        run = _STRING_RUN.search(self.source.peek(offset, _PROBE_BYTES), 1)
        return offset + run.start() - 1 if run else None

    def _pass_last_strings(self, start: int) -> None:
        """The last thing that reads as a string is the next entry's name, so stop in front of it."""
        chunk = self.source.peek(start, 16 * _PROBE_BYTES)
        place = name = 0
        while (
            place < len(chunk) and 0 < (length := int.from_bytes(chunk[place : place + 8], "little")) < 4096
        ):
            name, place = place, place + 8 + length
        self.position = start + name
