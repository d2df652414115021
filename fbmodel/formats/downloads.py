"""Bring a remote file into the cache, once. Its entry is an .fbm file whose one tensor is those bytes."""

import contextlib
import mmap
import os
from collections.abc import Callable
from typing import IO

from fbmodel.errors import SerializationError
from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.literal_reader import read_metadata
from fbmodel.formats.fbm.name_table import NameTable
from fbmodel.formats.fbm.verifier import verify_file
from fbmodel.formats.fbm.writer import FileWriter
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import StreamedTensor
from fbmodel.options import DEFAULT_LIMITS, GraphDumpConfig
from fbmodel.storage import InputFile, OutputFile, cache, cache_space
from fbmodel.storage.cache import CacheError, Key, remote_state
from fbmodel.storage.input import named_buffer
from fbmodel.storage.mapping import map_file
from fbmodel.storage.remote.input import RemoteInputFile

Check = Callable[[InputFile], None]


def download(file: RemoteInputFile, content_hash: str | None, check: Check | None) -> InputFile | None:
    """The new local copy, kept only if it passes `check`. Without one, the file is still read by ranges."""
    if file.has_copy or not file.size or not (state := remote_state(file, content_hash)):
        return None
    key = Key(cache.path_for(cache.DOWNLOAD, file.place), state, {"source": file.name})
    copy = None
    # The error must go before a fetch, since it keeps the old entry mapped, and Windows could not remove it.
    with contextlib.suppress(CacheError, OSError):
        copy = _open_entry(key, file)
    try:
        copy = copy or _fetch(key, file, check)
    except (CacheError, OSError) as error:
        cache.logger().warning("%s: is not kept in the cache, because %s", file.name, str(error))
        return None
    file.read_from(copy)
    return copy


def _fetch(key: Key, file: RemoteInputFile, check: Check | None) -> InputFile:
    data = StreamedTensor("uint8", [file.size], lambda: file.chunks(0, file.size))
    entry = Model({"data": data}, metadata={"state": key.state, "description": key.description})
    # The copy starts on a page, so that its tensors are aligned as in a mapping of the file itself.
    writer, target = FileWriter(entry, GraphDumpConfig(alignment=mmap.PAGESIZE)), OutputFile(key.path)
    cache_space.check_room(writer.size)
    if check is not None:
        target.review = lambda stream: check(_copy_in(stream, key, file, verify=False))
    with cache_space.writing(key.path), file.expecting([(0, file.size)]):
        with contextlib.suppress(FileNotFoundError):
            try:
                return _open_entry(key, file)  # Another process was first.
            except (CacheError, PermissionError) as error:
                cache.logger().info("%s: making a new entry, because %s", file.name, str(error))
            os.unlink(key.path)  # Replacing it would sync the new one, whose checksums cover a crash.
        writer.write(target)
        return _open_entry(key, file, verify=False)


def _open_entry(key: Key, file: InputFile, *, verify: bool = True) -> InputFile:
    with open(key.path, "rb", buffering=0) as stream:
        copy = _copy_in(stream, key, file, verify=verify)
        cache.mark_used(key.path, stream.fileno())
    return copy


def _copy_in(stream: IO[bytes], key: Key, file: InputFile, *, verify: bool) -> InputFile:
    try:
        stream.flush()
        mapping = map_file(stream.fileno(), os.fstat(stream.fileno()).st_size, None, writable=False)
        tensors = NameTable(Index(named_buffer(key.path, mapping), DEFAULT_LIMITS), verify=False)
        if read_metadata(tensors.store).get("state") != key.state:
            raise CacheError("the cache entry is stale: the model's file has changed")
        if verify:
            verify_file(tensors)
    except (SerializationError, ValueError) as error:  # An empty file cannot be mapped.
        raise CacheError(f"the cache entry is damaged: {error}") from error
    start = tensors.store.extent(0).offset
    copy = named_buffer(file.name, data := mapping[start : start + file.size])
    copy.buffer = data  # As a memmap, whose pages `release_pages` can give back.
    return copy
