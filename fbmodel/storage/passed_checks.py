"""Which files this machine has checked, remembered in the cache folder.

They lie in one file of fixed slots, so it never needs trimming. A digest that is torn or displaced matches
nothing, which only costs a check.
"""

import contextlib
import os

import xxhash

from fbmodel.storage import system
from fbmodel.storage.cache_folder import folder

_NAME = "checked"
_SLOTS, _SLOT_BYTES = 1 << 16, 16
# A smaller file is hashed in about the time that it takes to look it up.
_LEAST_BYTES = 1 << 20
# A later write must get a later change time. Some file systems count only every other second.
_TICK_NS, _COARSE_TICK_NS = 100_000_000, 3_000_000_000


def has_passed(status: os.stat_result, head: bytes) -> bool:
    if status.st_size < _LEAST_BYTES:
        return False
    digest, offset = _slot(status, head)
    try:
        return system.read_from_file(_path(), _SLOT_BYTES, offset) == digest
    except OSError:
        return False


def remember(status: os.stat_result, head: bytes, began_ns: int) -> None:
    """For a file that had this status from `began_ns` until all of it was checked."""
    changed = system.changed_ns(status)
    tick = _TICK_NS if changed % 10_000_000 else _COARSE_TICK_NS
    if status.st_size >= _LEAST_BYTES and began_ns - changed > tick and not has_passed(status, head):
        _write(*_slot(status, head))


def forget(status: os.stat_result, head: bytes) -> None:
    """For a file that the disk has damaged since."""
    if has_passed(status, head):
        _write(bytes(_SLOT_BYTES), _slot(status, head)[1])


def forget_all() -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_path())


def _slot(status: os.stat_result, head: bytes) -> tuple[bytes, int]:
    state = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, system.changed_ns(status)
    digest = xxhash.xxh3_128_digest(ascii(state).encode() + head)
    return digest, int.from_bytes(digest[:4]) % _SLOTS * _SLOT_BYTES


def _write(digest: bytes, offset: int) -> None:
    with contextlib.suppress(OSError):  # Without a cache folder, each process checks for itself.
        os.makedirs(os.path.dirname(path := _path()), 0o700, exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT | system.BINARY, 0o600), "r+b", buffering=0) as slots:
            slots.seek(offset)
            slots.write(digest)


def _path() -> str:
    return os.path.join(folder(), _NAME)
