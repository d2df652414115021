"""What a path really names."""

import os

from fbmodel.storage.urls import is_url, local_path

_MOST_LINKS = 40


def is_same_place(first: str, second: str) -> bool:
    """For paths and URLs. Two hard links are two places, since replacing one leaves the other as it was."""
    if is_url(first) or is_url(second):
        return first == second
    first, second = local_path(first), local_path(second)
    try:
        status = os.stat(first)
        if not os.path.samestat(status, os.stat(second)):
            return False
    except OSError:
        return False
    return status.st_nlink == 1 or os.path.realpath(first) == os.path.realpath(second)


def named_descriptor(path: str) -> int | None:
    """This process's descriptor that a path such as /dev/stdout or /dev/fd/3 stands for."""
    for _ in range(_MOST_LINKS):
        folder, name = os.path.split(path)
        if name.isdecimal() and os.path.realpath(folder) in ("/dev/fd", f"/proc/{os.getpid()}/fd"):
            return int(name)
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return None
