"""Find a mapped file again. On Linux, also hold its writers back, and notice that one has truncated it.

Linux grants a lease only to the file's owner or with CAP_LEASE, and ends it once a writer has waited 45 s.
Ours lasts for one use. A longer one would need a thread to give it up, and a writer in this process can
hold Python's lock against that thread.
"""

import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fbmodel.storage.system import c_function

if TYPE_CHECKING or sys.platform == "linux":
    import fcntl

# NFS, SMB and SMB2 refuse a lease that their server has not granted, just as if the file had a writer.
_NETWORK_FILE_SYSTEMS = (0x6969, 0xFF534D42, 0xFE534D42)
# Its default action is none. That of SIGIO, which a writer would otherwise cause, ends the process.
_SIGURG = 23
_PAGE = ctypes.c_size_t(mmap.PAGESIZE)


def descriptors_of(status: os.stat_result) -> Iterator[int]:
    """Those of this process that have the file open. A mapping keeps one, but does not say which."""
    try:
        names = os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")
    except OSError:
        return
    for descriptor in map(int, names):
        try:
            found = os.fstat(descriptor)
        except OSError:
            continue
        if os.path.samestat(found, status):
            yield descriptor


def take(descriptor: int, status: os.stat_result) -> int | None:
    """Whoever opens the file to write waits until `release`. None if this user or file system cannot.

    Raises `BlockingIOError` if the file has a writer already, and `FileNotFoundError` if `descriptor`
    has been closed, or is another file's now.
    """
    if sys.platform != "linux":
        return None
    try:
        # A lease belongs to an open file, so each thread and forked child needs one of its own.
        lease = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except PermissionError:
        return None
    if not os.path.samestat(os.fstat(lease), status):
        os.close(lease)
        raise FileNotFoundError
    try:
        fcntl.fcntl(lease, fcntl.F_SETSIG, _SIGURG)
        fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        has_writer = isinstance(error, BlockingIOError) and not _is_on_network(lease)
        os.close(lease)
        if has_writer:
            raise
        return None
    return lease


def release(lease: int) -> None:
    try:
        # Closing is not enough if a forked child has the descriptor too.
        if sys.platform == "linux":
            fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        pass  # Linux took it away, after a writer had waited too long.
    finally:
        os.close(lease)


def is_writable_here(status: os.stat_result) -> bool:
    """Whether this process itself has the file open for writing."""
    for descriptor in descriptors_of(status):
        with contextlib.suppress(OSError):
            if (
                sys.platform == "linux"
                and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            ):
                return True
    return False


def has_waiting_writer(status: os.stat_result) -> bool:
    """Whether one is held back by a lease, and so has yet to write."""
    with contextlib.suppress(OSError), open("/proc/locks") as locks:
        return any("BREAKING" in line and f":{status.st_ino} " in line for line in locks)
    return False


class TruncationMarker:
    """A mark on a private copy of the file's first page. Truncating the file discards such copies."""

    _address = -1
    _mark: bytes
    _page: ctypes.c_void_p
    _unmap: Any

    def __init__(self, descriptor: int) -> None:
        if sys.platform != "linux":
            return
        # Python's own mmap would keep another descriptor.
        (map_page := c_function("mmap")).restype = ctypes.c_ssize_t
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self._address = map_page(None, _PAGE, access, mmap.MAP_PRIVATE, descriptor, ctypes.c_long(0))
        self._mark, self._unmap = os.urandom(8), c_function("munmap")
        if self._address != -1:
            self._page = ctypes.c_void_p(self._address)
            ctypes.memmove(self._page, self._mark, len(self._mark))

    def was_truncated(self) -> bool | None:
        """None if it cannot tell. The file must not be empty now."""
        return None if self._address == -1 else ctypes.string_at(self._page, len(self._mark)) != self._mark

    def __del__(self, length: ctypes.c_size_t = _PAGE) -> None:  # At exit the globals may be gone.
        if self._address != -1:
            self._unmap(self._page, length)


def _is_on_network(descriptor: int) -> bool:
    facts = (ctypes.c_uint32 * 64)()  # A struct statfs, which starts with the type.
    return not c_function("fstatfs")(descriptor, facts) and facts[0] in _NETWORK_FILE_SYSTEMS
