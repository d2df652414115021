"""Who may read a new file: those who could read the one that it replaces, and all that it is made from."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from contextvars import ContextVar

from fbmodel.storage.provenance import Sources

_ACL = "system.posix_acl_access"
_sources: ContextVar[tuple[tuple[str, os.stat_result], ...]] = ContextVar("sources", default=())


@contextlib.contextmanager
def deriving_from(sources: Sources) -> Iterator[None]:
    """No file or folder written meanwhile is open to a user who may not read all of `sources`."""
    token = _sources.set((*_sources.get(), *sources.items()))
    try:
        yield
    finally:
        _sources.reset(token)


def closed_bits(group: int | None = None) -> int:
    """The permissions that a new file of this group must not have. None stands for each source's own."""
    closed = 0
    for path, status in () if sys.platform == "win32" else _sources.get():
        by_group, by_others = status.st_mode & stat.S_IRGRP, status.st_mode & stat.S_IROTH
        if not (by_group and by_others):
            is_same_group = by_group and group in (None, status.st_gid) and not _has_acl(path)
            closed |= stat.S_IRWXO if is_same_group else stat.S_IRWXO | stat.S_IRWXG
    return closed


def restrict(file: int | str) -> None:
    """For a new file or folder, before anything is written to it."""
    if _sources.get():
        status = os.stat(file)
        if status.st_mode & (closed := closed_bits(status.st_gid)):
            os.chmod(file, stat.S_IMODE(status.st_mode) & ~closed)


def copy_access(path: str, descriptor: int) -> list[str]:
    """Give a new file the owner, group and permissions of `path`. Returns what it cannot keep.

    Access is never widened.
    """
    if sys.platform == "win32":
        return []  # There a new file takes the permissions of its folder.

    def is_given(owner: int, group: int) -> bool:
        try:
            os.fchown(descriptor, owner, group)
        except OSError:
            return False
        return True

    old, new = os.stat(path), os.fstat(descriptor)
    mode = stat.S_IMODE(old.st_mode)
    # Only root may give a file away, but anyone may choose among their own groups.
    keeps_owner = new.st_uid == old.st_uid or is_given(old.st_uid, -1)
    keeps_group = new.st_gid == old.st_gid or is_given(-1, old.st_gid)
    if not keeps_group:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    elif sys.platform == "linux":
        # With an ACL, the group's bits are only its mask.
        with contextlib.suppress(OSError):
            os.setxattr(descriptor, _ACL, os.getxattr(path, _ACL))
    os.fchmod(descriptor, mode)
    return ["owner"] * (not keeps_owner) + ["group"] * (not keeps_group)


def _has_acl(path: str) -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return bool(os.getxattr(path, _ACL))
    return False
