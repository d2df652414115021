"""Small reads from anywhere in a file, however slow the file is to reach."""

import io
import os
from typing import IO, cast

import numpy as np

from fbmodel.storage import Bytes, InputFile, Source, open_input
from fbmodel.storage.input import is_seekable

HEAD_BYTES = 4096
_BLOCK_BYTES = 64 << 10


class Window:
    """A file's `size`, its first bytes as `head`, and any other range on request."""

    def __init__(self, source: InputFile, head: bytes) -> None:
        self.size = source.size
        self.head = head
        self._source = source
        self._blocks: dict[int, bytes] = {}

    def read(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes: fewer where the file ends first."""
        end = min(offset + length, self.size)
        if not 0 <= offset < end:
            return b""
        if end <= len(self.head):
            return self.head[offset:end]
        if self._source.buffer is not None:
            return self._source.read(offset, end - offset).tobytes()
        numbers = range(offset // _BLOCK_BYTES, (end - 1) // _BLOCK_BYTES + 1)
        if missing := [number for number in numbers if number not in self._blocks]:
            self._fetch(missing[0], missing[-1])
        skipped = offset % _BLOCK_BYTES
        return b"".join(self._blocks[number] for number in numbers)[skipped : skipped + end - offset]

    def _fetch(self, first: int, last: int) -> None:
        """One request for a run of blocks."""
        start = first * _BLOCK_BYTES
        data = self._source.read(start, min((last + 1) * _BLOCK_BYTES, self.size) - start)
        for number, place in enumerate(range(0, data.size, _BLOCK_BYTES), first):
            self._blocks[number] = data[place : place + _BLOCK_BYTES].tobytes()


class _StreamRanges(InputFile):
    """A seekable stream from its current position, to which every read returns it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.name = str(getattr(stream, "name", "<stream>"))
        self.mode = "read"
        self._stream = stream
        self._start = stream.tell()
        try:
            stream.seek(0, os.SEEK_END)
            self.size = max(stream.tell() - self._start, 0)
        finally:
            stream.seek(self._start)

    def read(self, offset: int, length: int) -> Bytes:
        data = b""
        try:
            self._stream.seek(self._start + offset)
            while len(data) < length and (part := self._stream.read(length - len(data))):
                data += part
        finally:
            self._stream.seek(self._start)
        return np.frombuffer(data.ljust(length, b"\0"), np.uint8)


def open_ranged(file: Source) -> InputFile:
    """Like `open_input`, but a stream that can seek is never read whole."""
    if is_seekable(file) and not isinstance(file, io.TextIOBase):
        return _StreamRanges(cast("IO[bytes]", file))
    return open_input(file)
