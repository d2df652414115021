"""Give a new file the owner, group and permissions of the one whose place it takes."""

import contextlib
import os
import stat

_ACL = "system.posix_acl_access"


def copy_access(path: str, descriptor: int) -> bool:
    """False if there is no file at `path`. What cannot be kept is logged, and never widens access."""
    try:
        old = os.stat(path)
    except FileNotFoundError:
        return False
    new, mode = os.fstat(descriptor), stat.S_IMODE(old.st_mode)
    # Only root may give a file away, but anyone may choose among their own groups.
    keeps_owner = new.st_uid == old.st_uid or _changed(descriptor, old.st_uid, -1)
    keeps_group = new.st_gid == old.st_gid or _changed(descriptor, -1, old.st_gid)
    if not keeps_group:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    elif hasattr(os, "getxattr"):
        # With a list, the group's bits are only its mask.
        with contextlib.suppress(OSError):
            os.setxattr(descriptor, _ACL, os.getxattr(path, _ACL))
    os.fchmod(descriptor, mode)
    if not (keeps_owner and keeps_group):
        import logging

        lost = " and ".join(["owner"] * (not keeps_owner) + ["group"] * (not keeps_group))
        logging.getLogger("fbmodel").warning("%s: you may not keep its %s, so it gets yours", path, lost)
    return True


def _changed(descriptor: int, owner: int, group: int) -> bool:
    try:
        os.fchown(descriptor, owner, group)
    except OSError:
        return False
    return True
