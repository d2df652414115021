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
        self.name, self.mode, self.path, self._url = original.name, mode, original.path, original._url
        if original.path is None:
            buffer, filled = np.empty(original.size, np.uint8), 0
            for chunk in original.chunks(0, original.size):
                buffer[filled : (filled := filled + chunk.size)] = chunk
            copy = InputFile(buffer)
        else:
            copy = share_memory(InputFile(original.path, "read"))
        self.size, self.buffer, self.watch = copy.size, copy.buffer, copy.watch
        self._status, self.watch.name = copy._status, self.name
        if mode == "cow":
            self._adopt(copy.buffer)

    def _open_sibling(self, location: str) -> InputFile:
        return self._original._open_sibling(location)

    def with_sibling(self, opened: InputFile) -> InputFile:
        return super().with_sibling(Snapshot(opened, self.mode))
