"""One mapping, or one private copy, of a file that many models in a process use."""

import copy
import weakref
from typing import Any, cast

import numpy as np

from fbmodel.storage.checksum_state import ChecksumTable
from fbmodel.storage.input import FileIdentity, InputFile
from fbmodel.storage.mapping import Bytes
from fbmodel.storage.watch import buffer_behind

_buffers: weakref.WeakValueDictionary[tuple[FileIdentity, object], Bytes] = weakref.WeakValueDictionary()
_KNOWN_BY_BYTES = 64


def share_memory(file: InputFile) -> InputFile:
    """Give a newly opened file the buffer of an earlier one in the same state, if that still lives."""
    _share(file, file.mode)
    return file


def share_with_checksums(file: InputFile, table: ChecksumTable, digest: bytes) -> None:
    """Likewise, for a file whose views are to be held to checksums that another file has for it.

    Only those with the same `digest` of the table share a watch, and so what has passed.
    """
    if file.buffer is None:
        return
    if is_copy := file.watch.status is None and not file.watch.is_writable:
        _watch_anew(file)  # It may be shared already.
    file.watch.checksum_source = lambda name, data: table, file.head[:_KNOWN_BY_BYTES], digest
    _share(file, (is_copy, digest))


def apart_from(file: InputFile) -> InputFile:
    """The bytes of a caller's file, in one that can be given siblings and checksums of its own."""
    twin = copy.copy(file)
    twin.siblings = ()
    _watch_anew(twin)
    return twin


def _watch_anew(file: InputFile) -> None:
    if file.buffer is not None:
        # Without a memoryview in between, numpy would lead views to the old watch.
        file.own(np.frombuffer(file.buffer.data, np.uint8), file.watch.anew())


def _share(file: InputFile, kind: object) -> None:
    if file.identity is not None and file.buffer is not None and file.mode != "cow":
        file.buffer = _buffers.setdefault((file.identity, kind), file.buffer)
        file.watch = cast(Any, buffer_behind(file.buffer))[1]
