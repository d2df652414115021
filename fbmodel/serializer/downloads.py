"""Bring the files of a remote model into the cache, once, and read them from there."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from fbmodel.errors import SerializationError
from fbmodel.options import GraphDumpFormat
from fbmodel.runtime import cache
from fbmodel.runtime.cache import CacheError
from fbmodel.runtime.cache_entry import Key, creating, is_sound, reading
from fbmodel.serializer.origin import Origin, decoded
from fbmodel.storage import InputFile
from fbmodel.storage.mapping import map_file

if TYPE_CHECKING:
    from fbmodel.storage.remote import RemoteInputFile

_FETCH_BYTES = 64 << 20


def public_name(file: InputFile) -> str:
    """A file's name for logs and lists. A URL's query may be a credential."""
    return file.name if file.buffer is not None else file.name.partition("?")[0]


@contextlib.contextmanager
def keeping_ranges(origin: Origin) -> Iterator[None]:
    """What is fetched inside the block is not fetched again."""
    with contextlib.ExitStack() as stack:
        for file in _remote_files(origin):
            stack.enter_context(file.keeping())
        yield


def remote_state(file: InputFile, content_hash: str | None) -> str | None:
    """What tells this state of a remote file from others, if anything does."""
    version = getattr(file, "version", "")
    return (
        ascii((version, file.size, content_hash))
        if file.buffer is None and (version or content_hash)
        else None
    )


def download(origin: Origin) -> list[InputFile]:
    """Returns the new local copies. Where the cache cannot hold a file, it is still read range by range."""
    copies = []
    for file in _remote_files(origin):
        if file.has_copy or not file.size or not (state := remote_state(file, origin.content_hash())):
            continue
        key = Key(cache.path_for(cache.DOWNLOAD, file.name), state, {"source": public_name(file)})
        try:
            if not is_sound(key):
                _fetch(file, origin, key)
            with reading(key) as entry:
                copies.append(_mapped(entry.descriptor, file))
            file.read_from(copies[-1])
        except (CacheError, OSError) as error:
            cache.logger().warning("%s: is not kept in the cache, because %s", public_name(file), str(error))
    return copies


def _remote_files(origin: Origin) -> list["RemoteInputFile"]:
    # An ONNX file is read whole when it is loaded. Only its external data waits.
    files = origin.source.siblings if origin.format is GraphDumpFormat.ONNX else origin.files
    return [cast("RemoteInputFile", file) for file in files if file.buffer is None]


def _fetch(file: InputFile, origin: Origin, key: Key) -> None:
    cache.check_room(file.size)
    with cache.writing(key.path):
        if is_sound(key, log=True):
            return
        with creating(key) as entry:
            for start in range(0, file.size, _FETCH_BYTES):
                entry.write(file.read(start, min(_FETCH_BYTES, file.size - start)))
            entry.stream.flush()
            if file is origin.source:
                copy = origin._replace(source=_mapped(entry.stream.fileno(), file))
                if (expected := origin.content_hash()) and _content_hash(copy) != expected:
                    raise SerializationError(f"{file.name}: changed while it was being read; load it again")
                copy.verify()


def _content_hash(copy: Origin) -> str | None:
    return decoded(copy.source, copy.format, copy.config)[1].content_hash()


def _mapped(descriptor: int, file: InputFile) -> InputFile:
    """The copy of `file` with which an entry begins."""
    mapping = map_file(descriptor, file.size, None, writable=False)
    copy = InputFile(mapping)
    copy.name, copy.buffer = file.name, mapping
    return copy
