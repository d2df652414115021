"""Locks between threads and processes, each a file that is removed after use.

Not the filelock package: it takes 20 ms to import, and would leave its files beside the user's models.
"""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator

if sys.platform == "win32":
    import msvcrt

    _POLL_SECONDS = 0.05

    @contextlib.contextmanager
    def locked(path: str, *, wait: bool) -> Iterator[None]:
        try:
            with open(path, "ab") as lock:
                while True:
                    with contextlib.suppress(PermissionError):
                        msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)
                        break
                    if not wait:
                        raise BlockingIOError
                    time.sleep(_POLL_SECONDS)
                try:
                    yield
                finally:
                    msvcrt.locking(lock.fileno(), msvcrt.LK_UNLCK, 1)
        finally:
            with contextlib.suppress(OSError):  # It stays for as long as another has it open.
                os.unlink(path)

else:
    import fcntl

    @contextlib.contextmanager
    def locked(path: str, *, wait: bool) -> Iterator[None]:
        """Hold a lock file against other threads and processes. Not to `wait` raises `BlockingIOError`."""
        while True:
            with open(_open_lock(path), "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                if not _still_names(path, lock.fileno()):
                    continue  # The last holder removed the file while we waited for it.
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        os.unlink(path)
                    # Closing is not enough if a forked child has the descriptor too.
                    fcntl.flock(lock, fcntl.LOCK_UN)
                return

    def _open_lock(path: str) -> int:
        try:
            return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except PermissionError:  # Another user made it. Only NFS needs it open for writing.
            return os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)

    def _still_names(path: str, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), os.stat(path))
        except FileNotFoundError:
            return False


@contextlib.contextmanager
def locked_if_possible(path: str, required_for: str | None = None) -> Iterator[None]:
    """Some network file systems have no locks, and a save must work there too.

    With `required_for`, any other failure to lock is raised, as an error of that file.
    """
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(path, wait=True))
        except OSError as error:
            if required_for and error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise OSError(error.errno, error.strerror, required_for) from None
            with contextlib.suppress(OSError):
                os.unlink(path)
        yield
