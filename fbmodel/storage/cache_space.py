"""The space that the cache takes: its limit, room for a new entry, and evicting old ones."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from typing import NamedTuple

from fbmodel.storage import system
from fbmodel.storage.cache import DOWNLOAD, PREPARED, CacheError
from fbmodel.storage.cache_folder import folder
from fbmodel.storage.locks import locked
from fbmodel.wording import parse_size

_DEFAULT_LIMIT = 32 << 30
# The folder may be shared with other files, and only names of this form are ever removed.
_ENTRY_NAME = re.compile(rf"[0-9a-f]{{32}}\.(?:{PREPARED}|{DOWNLOAD})")


class CachedFile(NamedTuple):
    path: str
    kind: str
    nbytes: int
    last_used: float


def limit() -> int:
    """The most bytes that the cache may hold."""
    chosen = os.environ.get("FBMODEL_CACHE_LIMIT")
    try:
        return parse_size(chosen) if chosen else _DEFAULT_LIMIT
    except ValueError as error:
        raise CacheError(f"FBMODEL_CACHE_LIMIT: {error}") from None


def entries() -> list[CachedFile]:
    """The most recently used first."""
    found = []
    for path in _paths(""):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            found.append(CachedFile(path, path.rpartition(".")[2], status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: -entry.last_used)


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
    scratch = f"{path}.scratch"
    with locked(f"{path}.lock", wait=wait):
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
