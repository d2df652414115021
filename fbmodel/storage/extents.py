"""Where stored bytes lie. Every read and every check of a tensor's bytes goes through this module."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import xxhash

from fbmodel.errors import ChecksumError
from fbmodel.storage.checksum_state import mismatch
from fbmodel.storage.input import InputFile
from fbmodel.storage.mapping import Bytes

_FETCH_BYTES = 64 << 20


class Hasher(Protocol):
    def update(self, data: memoryview, /) -> None: ...

    def intdigest(self) -> int: ...


class Checksum(NamedTuple):
    """`subject()` names the file and what the bytes are. Finding that name can be slow, so it waits."""

    hasher: Callable[[], Hasher]
    value: int
    subject: Callable[[], str]

    def mismatch(self) -> ChecksumError:
        return mismatch(self.subject())


class Interleaving(NamedTuple):
    """The order in which the engine's convolutions read their weights. See `ir/interleaving.py`."""

    output_lanes: int
    input_lanes: int
    output_axis: int


class Layout(NamedTuple):
    """How elements are arranged. `strides` are in bytes, and None for C order."""

    strides: tuple[int, ...] | None = None
    big_endian: bool = False
    interleaving: Interleaving | None = None


PLAIN = Layout()


class Extent(NamedTuple):
    """`size` bytes at `offset` in `source`."""

    source: InputFile
    offset: int
    size: int
    checksum: Checksum | None = None
    layout: Layout = PLAIN

    def read(self, *, verify: bool) -> Bytes:
        """A view where the source has a buffer, and otherwise one ranged read."""
        data = self.source.read(self.offset, self.size)
        if verify and self.checksum is not None:
            self.source.watch.confirm_if_due()
            hasher = self.checksum.hasher()
            hasher.update(data.data)
            if hasher.intdigest() != self.checksum.value:
                raise self.checksum.mismatch()
            self.note_match()
        return data

    def note_match(self) -> None:
        """So that using a view of it does not hash it again."""
        if self.checksum and (checksums := self.source.watch.checksums):
            checksums.noted.add((self.offset, self.offset + self.size, self.checksum.value))

    def checked_chunks(self) -> Iterator[Bytes]:
        """The bytes in pieces of a bounded size. Damage is raised after the last."""
        chunks = self.source.chunks(self.offset, self.size)
        if self.checksum is None:
            yield from chunks
            return
        hasher = self.checksum.hasher()
        for chunk in chunks:
            hasher.update(chunk.data)
            yield chunk
        if hasher.intdigest() != self.checksum.value:
            raise self.checksum.mismatch()

    def check(self) -> None:
        for _ in self.checked_chunks():
            pass


def xxh3_of(chunks: Iterable[Any]) -> int:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(memoryview(chunk))
    return digest.intdigest()


class SequentialReader:
    """Goes over a file's extents from front to back, with no object and no request for each of them."""

    def __init__(self, source: InputFile) -> None:
        self._source = source
        self._start = self._end = 0
        self._memory = memoryview(b"")
        if source.buffer is not None:
            self._memory, self._end = source.buffer.data, source.size

    def xxh3(self, start: int, end: int) -> int:
        if end <= self._end:
            return xxhash.xxh3_64_intdigest(self._memory[start - self._start : end - self._start])
        return xxh3_of(self._pieces(start, end))

    def is_zero(self, start: int, end: int) -> bool:
        return not any(piece.tobytes().strip(b"\0") for piece in self._pieces(start, end))

    def _pieces(self, start: int, end: int) -> Iterator[memoryview]:
        while start < end:
            if start >= self._end:
                self._start, self._end = start, min(start + _FETCH_BYTES, self._source.size)
                self._memory = self._source.read(start, self._end - start).data
            stop = min(end, self._end, start + _FETCH_BYTES)
            yield self._memory[start - self._start : stop - self._start]
            start = stop
