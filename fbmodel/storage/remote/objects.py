"""Look for, copy and remove the files of a store, where they lie."""

from fbmodel.errors import SerializationError
from fbmodel.storage.remote.filesystems import resolve
from fbmodel.storage.remote.transport import translated_errors
from fbmodel.storage.urls import is_http


def size(url: str) -> int | None:
    """None without a file, if the store lets us write but not look, and for HTTP, which is not written to."""
    if is_http(url):
        return None
    try:
        with translated_errors(url, "read"):
            filesystem, path = resolve(url)
            filesystem.invalidate_cache(path)
            info = filesystem.info(path)
    except (OSError, SerializationError):
        return None
    return int(info["size"] or 0) if info["type"] == "file" else None


def copy(source: str, target: str) -> None:
    with translated_errors(target, "write"):
        filesystem, path = resolve(target)
        filesystem.cp_file(resolve(source)[1], path)


def remove(url: str) -> None:
    with translated_errors(url, "remove"):
        filesystem, path = resolve(url)
        filesystem.rm_file(path)
