"""Bring a remote file into the cache, once, and read it from there."""

from collections.abc import Callable

from fbmodel.storage import cache, cache_space
from fbmodel.storage.cache import CacheError, Key, remote_state
from fbmodel.storage.download_entry import is_sound, reading, write_entry
from fbmodel.storage.input import InputFile
from fbmodel.storage.mapping import map_file
from fbmodel.storage.remote.input import RemoteInputFile


def download(
    file: RemoteInputFile, content_hash: str | None, check: Callable[[InputFile], None]
) -> InputFile | None:
    """The new local copy, kept only if it passes `check`. Without one, reads still go by ranges."""
    if file.has_copy or not file.size or not (state := remote_state(file, content_hash)):
        return None
    key = Key(cache.path_for(cache.DOWNLOAD, file.place), state, {"source": file.name})
    try:
        if not is_sound(key):
            cache_space.check_room(file.size)
            with cache_space.writing(key.path), file.expecting([(0, file.size)]):
                if not is_sound(key, log=True):  # Another process may have fetched it meanwhile.
                    write_entry(key, file.chunks(0, file.size), lambda data: check(_mapped(data, file)))
        with reading(key) as entry:
            copy = _mapped(entry.descriptor, file)
    except (CacheError, OSError) as error:
        cache.logger().warning("%s: is not kept in the cache, because %s", file.name, str(error))
        return None
    file.read_from(copy)
    return copy


def _mapped(descriptor: int, file: InputFile) -> InputFile:
    """The copy of `file` with which an entry begins."""
    mapping = map_file(descriptor, file.size, None, writable=False)
    copy = InputFile(mapping)
    copy.name, copy.buffer = file.name, mapping
    return copy
