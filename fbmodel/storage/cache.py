"""The cache folder: who may write to it, and how large it may grow.

Everything in it is disposable. A file that is removed stays readable to the processes that mapped it.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from fbmodel.errors import FbmodelError
from fbmodel.storage import system
from fbmodel.storage.cache_folder import folder

if TYPE_CHECKING:
    import logging

    from fbmodel.storage.input import InputFile

PREPARED = "prepared"
DOWNLOAD = "download"

_DEFAULT_LIMIT = 32 << 30
# The folder may be shared with other files, and only names of this form are ever removed.
_ENTRY_NAME = re.compile(rf"[0-9a-f]{{32}}\.(?:{PREPARED}|{DOWNLOAD})")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_MARK_PERIOD_NS, _MARK_NS = 100_000, 54_300


class CacheError(FbmodelError):
    """Why the cache cannot help. Callers log it and go on without the cache."""


class Key(NamedTuple):
    """A changed source keeps its `path`, and so replaces its old entry, but has another `state`."""

    path: str
    state: str
    description: dict[str, Any]


class CachedFile(NamedTuple):
    path: str
    kind: str
    nbytes: int
    last_used: float


def logger() -> "logging.Logger":
    import logging  # On need, like shutil below: a worker that finds its entry should start quickly.

    return logging.getLogger("fbmodel.cache")


def limit() -> int:
    """The most bytes that the cache may hold."""
    chosen = os.environ.get("FBMODEL_CACHE_LIMIT")
    try:
        return parse_size(chosen) if chosen else _DEFAULT_LIMIT
    except ValueError as error:
        raise CacheError(f"FBMODEL_CACHE_LIMIT: {error}") from None


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 500MB or 8GiB")
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    return int(float(number) * (1024 if binary else 1000) ** power)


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


def entries() -> list[CachedFile]:
    """The most recently used first."""
    found = []
    for path in _paths(""):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            found.append(CachedFile(path, path.rpartition(".")[2], status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: -entry.last_used)


def mark_used(path: str, descriptor: int | None = None) -> None:
    """For an entry that is known to be sound. Its time orders it, and the last digits of that are a mark."""
    now = time.time_ns() // _MARK_PERIOD_NS * _MARK_PERIOD_NS + _MARK_NS
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        os.utime(descriptor if descriptor is not None and os.utime in os.supports_fd else path, ns=(now, now))


def is_marked(status: os.stat_result) -> bool:
    """Any write replaces the mark. A file system with coarser times keeps none, which is safe."""
    return status.st_mtime_ns % _MARK_PERIOD_NS == _MARK_NS


def check_room(nbytes: int) -> None:
    if nbytes > limit():
        raise CacheError(f"it needs {nbytes:,} bytes and FBMODEL_CACHE_LIMIT allows {limit():,}")


def trim(nbytes: int | None) -> list[CachedFile]:
    """Remove the least recently used entries until `nbytes`, or none, are left. Returns those removed."""
    for lock in _paths(".lock"):
        # A lock that can be taken was left by a writer that was killed. Letting go of it tidies up.
        with contextlib.suppress(BlockingIOError), _locked(lock.removesuffix(".lock"), wait=False):
            pass
    kept, removed = entries(), []
    total = sum(entry.nbytes for entry in kept)
    while kept and (nbytes is None or total > nbytes):
        if system.is_held((entry := kept.pop()).path):
            continue
        removed.append(entry)
        total -= entry.nbytes
        with contextlib.suppress(FileNotFoundError):
            os.unlink(entry.path)
    return removed


@contextlib.contextmanager
def writing(path: str) -> Iterator[str]:
    """Be the only thread or process that works on an entry. Yields an empty scratch folder."""
    # Private, since it holds copies of weights that other users may have no right to read.
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with _locked(path, wait=True) as scratch:
        os.mkdir(scratch)
        yield scratch
    trim(limit())


@contextlib.contextmanager
def _locked(path: str, *, wait: bool) -> Iterator[str]:
    import shutil

    scratch = f"{path}.scratch"
    with system.locked(f"{path}.lock", wait=wait):
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _paths(suffix: str) -> list[str]:
    root = folder()
    try:
        names = os.listdir(root)
    except FileNotFoundError:
        return []
    ours = (name for name in names if name.endswith(suffix))
    return [os.path.join(root, name) for name in ours if _ENTRY_NAME.fullmatch(name.removesuffix(suffix))]
