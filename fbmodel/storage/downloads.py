"""Bring a remote file into the cache, once, and read it from there."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from fbmodel.storage import cache
from fbmodel.storage.cache import CacheError
from fbmodel.storage.cache_entry import Key, creating, is_sound, reading
from fbmodel.storage.input import InputFile
from fbmodel.storage.mapping import map_file

if TYPE_CHECKING:
    from fbmodel.storage.remote import RemoteInputFile


def public_name(file: InputFile) -> str:
    """A file's name for logs and lists. A URL's query may be a credential."""
    return file.name if file.buffer is not None else file.name.partition("?")[0]


def remote_state(file: InputFile, content_hash: str | None) -> str | None:
    """What tells this state of a remote file from others, if anything does."""
    version = getattr(file, "version", "")
    return (
        ascii((version, file.size, content_hash))
        if file.buffer is None and (version or content_hash)
        else None
    )


def download(
    file: "RemoteInputFile", content_hash: str | None, check: Callable[[InputFile], None] | None
) -> InputFile | None:
    """The new local copy, kept only if it passes `check`. Without one, the file is still read by ranges."""
    if file.has_copy or not file.size or not (state := remote_state(file, content_hash)):
        return None
    key = Key(cache.path_for(cache.DOWNLOAD, file.name), state, {"source": public_name(file)})
    try:
        if not is_sound(key):
            _fetch(file, key, check)
        with reading(key) as entry:
            copy = _mapped(entry.descriptor, file)
    except (CacheError, OSError) as error:
        cache.logger().warning("%s: is not kept in the cache, because %s", public_name(file), str(error))
        return None
    file.read_from(copy)
    return copy


def _fetch(file: InputFile, key: Key, check: Callable[[InputFile], None] | None) -> None:
    cache.check_room(file.size)
    with cache.writing(key.path):
        if is_sound(key, log=True):
            return
        with creating(key) as entry:
            for chunk in file.chunks(0, file.size):
                entry.write(chunk)
            entry.stream.flush()
            if check is not None:
                check(_mapped(entry.stream.fileno(), file))
        cache.mark_used(key.path)


def _mapped(descriptor: int, file: InputFile) -> InputFile:
    """The copy of `file` with which an entry begins."""
    mapping = map_file(descriptor, file.size, None, writable=False)
    copy = InputFile(mapping)
    copy.name, copy.buffer = file.name, mapping
    return copy
