"""Compute lazy tensors once, into a file, so that they can be read again without taking private memory."""

import contextlib
import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from fbmodel.errors import SerializationError
from fbmodel.ir.editor import map_initializers
from fbmodel.ir.graph import Initializer
from fbmodel.ir.model import Model, map_graphs, top_graphs
from fbmodel.ir.stored import StoredTensor
from fbmodel.ir.tensors import (
    AnyTensor,
    LazyTensor,
    StreamedTensor,
    Tensor,
    from_bytes,
    identity_of,
    stored_chunks,
)
from fbmodel.options import Progress
from fbmodel.passes.chunks import origin_of, with_origin
from fbmodel.passes.weights import with_tensors
from fbmodel.storage import cache_folder, system
from fbmodel.storage.in_use import using_files

# Up to so much in all is kept in memory instead.
_IN_MEMORY_BYTES = 64 << 20
_ALIGNMENT = 64
# Linux's numbers for tmpfs and ramfs.
_MEMORY_FILE_SYSTEMS = (0x01021994, 0x858458F6)


@using_files
def spilled(model: Model, progress: Progress | None = None) -> Model:
    """The same model over tensors that are computed already. `progress` gets the bytes done and their total.

    A large model's are views of a file without a name, whose room is free again once they are gone.
    """
    named = [tensor for _, tensor in model.tensors.entries()]
    inline = [b.tensor for top in top_graphs(model) for graph in top.walk() for b in graph.initializers]
    lazy = {identity_of(t): t for t in (*named, *inline) if isinstance(t, LazyTensor) and _is_costly(t)}
    if not lazy:
        return model
    computed = _computed(lazy, progress)

    def replaced(bound: Initializer) -> Initializer:
        return bound._replace(tensor=computed.get(id(bound.tensor), bound.tensor))

    result = with_tensors(model, {key: {"": tensor} for key, tensor in computed.items()})
    if any(id(tensor) in computed for tensor in inline):
        result = map_graphs(result, lambda graph, _: map_initializers(graph, replaced))
    return result.replace(metadata=model.metadata)


def fetched_once(tensors: Mapping[object, AnyTensor]) -> dict[object, AnyTensor]:
    """For a pass that reads them more than once, and must not fetch them each time."""
    origins = {key: origin_of(tensor) for key, tensor in tensors.items()}
    lazy = {
        key: origin
        for key, origin in origins.items()
        if isinstance(origin, LazyTensor) and _is_costly(origin) and not isinstance(origin, StreamedTensor)
    }
    return {**tensors, **{key: with_origin(tensors[key], t) for key, t in _computed(lazy, None).items()}}


def _is_costly(tensor: LazyTensor) -> bool:
    return not isinstance(tensor, StoredTensor) or tensor.extent.source.buffer is None


def _computed(lazy: Mapping[object, LazyTensor], progress: Progress | None) -> dict[object, Tensor]:
    total, done, tell = sum(t.nbytes for t in lazy.values()), 0, progress or (lambda done, total: None)
    if total <= _IN_MEMORY_BYTES:
        tensors = {}
        for key, tensor in lazy.items():
            tensors[key] = tensor.read()
            tell(done := done + tensor.nbytes, total)
        return tensors
    folder, file = _scratch_file()
    starts = {}
    # It is mapped only afterwards, since a full disk would kill a process that wrote to a mapping.
    with file:
        for key, tensor in lazy.items():
            starts[key] = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            for chunk in stored_chunks(tensor):
                with _naming_the_remedy(folder, total):
                    rest = chunk.data
                    while rest:
                        rest = rest[file.write(rest) :]
                tell(done := done + chunk.size, total)
        size = os.fstat(file.fileno()).st_size
        data = np.frombuffer(system.map_whole(file.fileno(), size, writable=False), np.uint8)
    return {key: from_bytes(t.dtype, t.shape, data[starts[key] :][: t.nbytes]) for key, t in lazy.items()}


def _scratch_file() -> tuple[str, IO[bytes]]:
    """On a disk if one can be written to. The system's temporary files are often in memory."""
    with contextlib.suppress(OSError):
        os.makedirs(cache_folder.folder(), 0o700, exist_ok=True)
    for folder in (cache_folder.folder(), tempfile.gettempdir(), "/var/tmp"):
        with contextlib.suppress(OSError):
            if not _is_in_memory(folder):
                return folder, tempfile.TemporaryFile(buffering=0, dir=folder)
    return tempfile.gettempdir(), tempfile.TemporaryFile(buffering=0)


def _is_in_memory(folder: str) -> bool:
    if sys.platform != "linux":
        return False
    facts = (ctypes.c_uint32 * 64)()  # A struct statfs, which starts with the type.
    return not system.c_function("statfs")(os.fsencode(folder), facts) and facts[0] in _MEMORY_FILE_SYSTEMS


@contextlib.contextmanager
def _naming_the_remedy(folder: str, total: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SerializationError(
            f"{folder}: cannot hold {total:,} bytes of weights while they are worked on ({error.strerror}); "
            "make room, or set FBMODEL_CACHE_DIR to a folder on another disk"
        ) from error
