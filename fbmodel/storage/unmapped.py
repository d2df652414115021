"""Files that are only peeked at. Mapping a file, or reading a stream whole, would cost more than that."""

import os
from typing import IO

import numpy as np

from fbmodel.storage.input import HEAD_BYTES, InputFile, stream_name
from fbmodel.storage.mapping import Bytes
from fbmodel.storage.system import open_to_read, read_at


class _Unmapped(InputFile):
    mode = "mmap"

    def read(self, offset: int, length: int) -> Bytes:
        self.check_range(offset, length)
        return np.frombuffer(self._copy_of(offset, length), np.uint8)


class UnmappedFile(_Unmapped):
    """A regular file of `size` bytes. It holds a descriptor until `release`."""

    _has_page_cache = True

    def __init__(self, path: str, size: int) -> None:
        self.name, self.size = path, size
        self._descriptor = open_to_read(path)
        try:
            self.head = read_at(self._descriptor, HEAD_BYTES, 0)
        except BaseException:
            self.release()
            raise
        if len(self.head) < HEAD_BYTES:
            self.size = len(self.head)

    def _copy_of(self, offset: int, length: int) -> bytes:
        # Padded, in case the file has shrunk since its size was taken.
        return read_at(self._descriptor, length, offset).ljust(length, b"\0")

    def release(self) -> None:
        os.close(self._descriptor)


class UnmappedStream(_Unmapped):
    """A seekable stream from its current position, to which every read returns it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.name = stream_name(stream)
        self._stream, self._start = stream, stream.tell()
        try:
            stream.seek(0, os.SEEK_END)
            self.size = max(stream.tell() - self._start, 0)
        finally:
            stream.seek(self._start)

    def _copy_of(self, offset: int, length: int) -> bytes:
        data = b""
        try:
            self._stream.seek(self._start + offset)
            while len(data) < length and (part := self._stream.read(length - len(data))):
                data += part
        finally:
            self._stream.seek(self._start)
        return data.ljust(length, b"\0")
