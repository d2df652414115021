"""A file's bytes where nobody else can change them."""

import numpy as np

from fbmodel.options import Mode
from fbmodel.storage.input import InputFile
from fbmodel.storage.sharing import share_memory


class Snapshot(InputFile):
    """A private copy of `original`, and of each file that it refers to.

    A mapping would show whatever is written to the file later, and a server may answer twice in two ways.
    """

    def __init__(self, original: InputFile, mode: Mode) -> None:
        self._original = original
        self.name, self.mode, self.path = original.name, mode, original.path
        if original.path is None:
            self.size, buffer, filled = original.size, np.empty(original.size, np.uint8), 0
            for chunk in original.chunks(0, original.size):
                buffer[filled : (filled := filled + chunk.size)] = chunk
            buffer.flags.writeable = mode == "cow"
        else:
            copy = share_memory(InputFile(original.path, "read"))
            assert copy.buffer is not None
            self.size, self.identity, self._status = copy.size, copy.identity, copy._status
            buffer = copy.buffer.copy() if mode == "cow" else copy.buffer
        self.buffer = buffer

    def _open_sibling(self, location: str) -> InputFile:
        return self._original._open_sibling(location)

    def with_sibling(self, opened: InputFile) -> InputFile:
        return super().with_sibling(Snapshot(opened, self.mode))
