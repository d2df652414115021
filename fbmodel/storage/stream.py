"""An `InputFile` as a file object, for libraries that want one."""

import io
from typing import Any

from fbmodel.storage.input import InputFile


class _RawStream(io.RawIOBase):
    def __init__(self, source: InputFile) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        count = min(len(view), self._source.size - self._position)
        if count <= 0:
            return 0
        view[:count] = self._source.read(self._position, count).data
        self._position += count
        return count


def as_stream(source: InputFile) -> io.BufferedReader:
    return io.BufferedReader(_RawStream(source))
