"""Bring a remote file into the cache, once, and read it from there."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from fbmodel.storage import cache
from fbmodel.storage.cache import CacheError, Key, remote_state
from fbmodel.storage.download_entry import creating, is_sound, reading
from fbmodel.storage.input import InputFile
from fbmodel.storage.mapping import map_file

if TYPE_CHECKING:
    from fbmodel.storage.remote import RemoteInputFile


def download(
    file: "RemoteInputFile", content_hash: str | None, check: Callable[[InputFile], None] | None
) -> InputFile | None:
    """The new local copy, kept only if it passes `check`. Without one, the file is still read by ranges."""
    if file.has_copy or not file.size or not (state := remote_state(file, content_hash)):
        return None
    key = Key(cache.path_for(cache.DOWNLOAD, file.place), state, {"source": file.name})
    try:
        if not is_sound(key):
            _fetch(file, key, check)
        with reading(key) as entry:
            copy = _mapped(entry.descriptor, file)
    except (CacheError, OSError) as error:
        cache.logger().warning("%s: is not kept in the cache, because %s", file.name, str(error))
        return None
    file.read_from(copy)
    return copy


def _fetch(file: "RemoteInputFile", key: Key, check: Callable[[InputFile], None] | None) -> None:
    cache.check_room(file.size)
    with cache.writing(key.path):
        if is_sound(key, log=True):
            return
        with creating(key) as entry, file.expecting([(0, file.size)]):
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
