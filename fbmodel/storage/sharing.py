"""One mapping, or one private copy, of a file that many models in a process use."""

import weakref
from typing import Any, cast

from fbmodel.storage.input import FileIdentity, InputFile
from fbmodel.storage.mapping import Bytes
from fbmodel.storage.watch import buffer_behind

_buffers: weakref.WeakValueDictionary[tuple[FileIdentity, str], Bytes] = weakref.WeakValueDictionary()


def share_memory(file: InputFile) -> InputFile:
    """Give a newly opened file the buffer of an earlier one in the same state, if that still lives."""
    if file.identity is not None and file.buffer is not None and file.mode != "cow":
        file.buffer = _buffers.setdefault((file.identity, file.mode), file.buffer)
        file.watch = cast(Any, buffer_behind(file.buffer))[1]
    return file
