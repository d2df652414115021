"""Small reads from anywhere in a file, however slow the file is to reach."""

import functools
import io
import os
import stat
from collections.abc import Callable
from typing import IO, cast

from fbmodel.storage import Source, open_input
from fbmodel.storage.input import PATH_TYPES, is_seekable

_HEAD_BYTES = 4096
_BLOCK_BYTES = 64 << 10

# Takes a length and an offset, in the order of os.pread.
_Fetch = Callable[[int, int], bytes]


class Window:
    """A file's `size`, its first bytes as `head`, and any other range on request. Close it after use."""

    __slots__ = ("_descriptor", "_fetch", "head", "size")
    _fetch: _Fetch

    def __init__(self, file: Source) -> None:
        self._descriptor: int | None = None
        if not (isinstance(file, PATH_TYPES) and self._open_regular_file(os.fspath(file))):
            self._open_other(file)
        self.head = b""
        try:
            self.head = self.read(0, _HEAD_BYTES)
        except BaseException:
            self.close()
            raise

    def read(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes: fewer where the file ends first."""
        end = min(offset + length, self.size)
        if not 0 <= offset < end:
            return b""
        if end <= len(self.head):
            return self.head[offset:end]
        # Padded, in case the file has shrunk since its size was taken.
        return self._fetch(end - offset, offset).ljust(end - offset, b"\0")

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _open_regular_file(self, path: str) -> bool:
        """Mapping a file costs several times the few reads that are needed here."""
        try:
            status = os.stat(path)
        except OSError:
            return False  # It may be a URL. If not, `open_input` raises the error again.
        if not stat.S_ISREG(status.st_mode):
            return False
        self._descriptor = os.open(path, os.O_RDONLY)
        self.size = os.lseek(self._descriptor, 0, os.SEEK_END)
        self._fetch = functools.partial(os.pread, self._descriptor)
        return True

    def _open_other(self, file: Source) -> None:
        if is_seekable(file) and not isinstance(file, io.TextIOBase):
            stream = _StreamRanges(cast("IO[bytes]", file))
            self.size, self._fetch = stream.size, _Blocks(stream.size, stream.read).read
            return
        source = open_input(file)
        self.size, self._fetch = source.size, lambda length, offset: source.read(offset, length).tobytes()
        if source.buffer is None:
            self._fetch = _Blocks(self.size, self._fetch).read


class _Blocks:
    """Where each read is costly, whole blocks are fetched and kept."""

    def __init__(self, size: int, fetch: _Fetch) -> None:
        self._size, self._fetch = size, fetch
        self._blocks: dict[int, bytes] = {}

    def read(self, length: int, offset: int) -> bytes:
        if offset + length <= _HEAD_BYTES:
            return self._fetch(length, offset)
        numbers = range(offset // _BLOCK_BYTES, (offset + length - 1) // _BLOCK_BYTES + 1)
        if missing := [number for number in numbers if number not in self._blocks]:
            start, end = missing[0] * _BLOCK_BYTES, min((missing[-1] + 1) * _BLOCK_BYTES, self._size)
            data = self._fetch(end - start, start)
            for number, place in enumerate(range(0, end - start, _BLOCK_BYTES), missing[0]):
                self._blocks[number] = data[place : place + _BLOCK_BYTES]
        skipped = offset % _BLOCK_BYTES
        return b"".join(self._blocks[number] for number in numbers)[skipped : skipped + length]


class _StreamRanges:
    """A seekable stream from its current position, to which every read returns it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._start = stream.tell()
        try:
            stream.seek(0, os.SEEK_END)
            self.size = max(stream.tell() - self._start, 0)
        finally:
            stream.seek(self._start)

    def read(self, length: int, offset: int) -> bytes:
        data = b""
        try:
            self._stream.seek(self._start + offset)
            while len(data) < length and (part := self._stream.read(length - len(data))):
                data += part
        finally:
            self._stream.seek(self._start)
        return data
