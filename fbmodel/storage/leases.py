"""Find a mapped file again, and hold its writers back. Only Linux can do the second."""

import contextlib
import ctypes
import os
import sys

from fbmodel.storage.system import c_function

# NFS, SMB and SMB2 refuse a lease that their server has not granted, just as if the file had a writer.
_NETWORK_FILE_SYSTEMS = (0x6969, 0xFF534D42, 0xFE534D42)
# Its default action is none. That of SIGIO, which a writer would otherwise cause, ends the process.
_SIGURG = 23


def find_descriptor(status: os.stat_result) -> int | None:
    """One of this process's that has the file open. A mapping keeps one, but does not say which."""
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")):
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), status):
                    return descriptor
    return None


if sys.platform == "linux":
    import fcntl

    def take(descriptor: int, status: os.stat_result) -> int | None:
        """Whoever opens the file to write waits until `release`. None if this user or file system cannot.

        Raises `BlockingIOError` if the file has a writer already, and `FileNotFoundError` if `descriptor`
        has been closed, or is another file's now.
        """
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
            fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError:
            pass  # The kernel took it away, after a writer had waited too long.
        finally:
            os.close(lease)

    def _is_on_network(descriptor: int) -> bool:
        facts = (ctypes.c_uint32 * 64)()  # A struct statfs, which starts with the type.
        return not c_function("fstatfs")(descriptor, facts) and facts[0] in _NETWORK_FILE_SYSTEMS

else:

    def take(descriptor: int, status: os.stat_result) -> int | None:
        return None

    def release(lease: int) -> None:
        pass
