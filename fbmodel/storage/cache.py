"""How the entries of the cache are named, and marked as sound.

Everything in it is disposable. A file that is removed stays readable to the processes that mapped it.
"""

import contextlib
import os
import time
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from fbmodel.errors import FbmodelError
from fbmodel.storage.cache_folder import folder

if TYPE_CHECKING:
    import logging

    from fbmodel.storage.input import InputFile

PREPARED = "prepared"
DOWNLOAD = "download"
_MARK_PERIOD_NS, _MARK_NS = 100_000, 54_300


class CacheError(FbmodelError):
    """Why the cache cannot help. Callers log it and go on without the cache."""


class Key(NamedTuple):
    """A changed source keeps its `path`, and so replaces its old entry, but has another `state`."""

    path: str
    state: str
    description: dict[str, Any]


def logger() -> "logging.Logger":
    import logging  # On first use: a worker that finds its entry should start quickly.

    return logging.getLogger("fbmodel.cache")


def path_for(kind: str, *key: object) -> str:
    return os.path.join(folder(), f"{xxhash.xxh3_128_hexdigest(ascii(key).encode())}.{kind}")


def remote_state(file: "InputFile", content_hash: str | None) -> str | None:
    """What tells this state of a remote file from others, if anything does."""
    version = getattr(file, "version", "")
    return (
        ascii((version, file.size, content_hash))
        if file.buffer is None and (version or content_hash)
        else None
    )


def mark_used(path: str, descriptor: int | None = None) -> None:
    """For an entry that is known to be sound. Its time orders it, and the last digits of that are a mark."""
    now = time.time_ns() // _MARK_PERIOD_NS * _MARK_PERIOD_NS + _MARK_NS
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        os.utime(descriptor if descriptor is not None and os.utime in os.supports_fd else path, ns=(now, now))


def is_marked(status: os.stat_result) -> bool:
    """Any write replaces the mark. A file system with coarser times keeps none, which is safe."""
    return status.st_mtime_ns % _MARK_PERIOD_NS == _MARK_NS
