"""All that differs between Linux, macOS and Windows, apart from leases, locks and permissions."""

import _thread
import contextlib
import ctypes
import errno
import functools
import io
import mmap
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

# Without this flag Linux refuses a private mapping that is larger than memory.
_MAP_NORESERVE = 0x4000
_WINDOWS_REFUSES = (
    r'(?i)[<>:"|?*\x00-\x1f]|[. ](/|$)|(^|/)(con(in\$|out\$)?|prn|aux|nul|(com|lpt)\d) *([./]|$)'
)

# As usually formatted.
IGNORES_CASE = sys.platform in ("darwin", "win32")
REMOVES_MAPPED_FILES = CAN_FORK = sys.platform != "win32"

if sys.platform == "win32":
    BINARY = os.O_BINARY
    _seeking = _thread.allocate_lock()

    def open_to_read(path: str) -> int:
        if os.path.isdir(path):  # Opening one would only say that access is denied.
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        return os.open(path, os.O_RDONLY | BINARY)

    def read_into(descriptor: int, buffer: memoryview, offset: int) -> int:
        with _seeking, io.FileIO(descriptor, closefd=False) as file:
            position = file.tell()
            file.seek(offset)
            try:
                return file.readinto(buffer) or 0
            finally:
                file.seek(position)

    def read_at(descriptor: int, length: int, offset: int) -> bytes:
        buffer = memoryview(bytearray(length))
        return buffer[: read_into(descriptor, buffer, offset)].tobytes()

    def changed_ns(status: os.stat_result) -> int:
        return status.st_mtime_ns  # Here st_ctime is when the file was made.

    def may_append(stream: IO[bytes]) -> bool:
        return "a" in stream.mode or not isinstance(stream.name, str)

    def sync_folder(folder: str) -> None:
        """Windows cannot, and NTFS has a journal for renames."""

    def is_own(path: str) -> bool:
        return True

    def is_held(path: str) -> bool:
        """Whether a program has the file open or mapped, so that it cannot be replaced."""
        try:
            os.rename(path, path)
        except FileNotFoundError:
            return False
        except PermissionError as error:
            return error.winerror == 32  # ERROR_SHARING_VIOLATION
        return False

    def machine() -> tuple[str, str]:
        import platform  # Only Windows needs it.

        # By its name on Linux, so that a prepared file fits on both.
        return platform.machine().replace("AMD64", "x86_64"), platform.node()

else:
    import fcntl

    BINARY = 0
    read_at = os.pread

    def open_to_read(path: str) -> int:
        return os.open(path, os.O_RDONLY)

    def read_into(descriptor: int, buffer: memoryview, offset: int) -> int:
        return os.preadv(descriptor, [buffer], offset)

    def changed_ns(status: os.stat_result) -> int:
        return status.st_ctime_ns

    def may_append(stream: IO[bytes]) -> bool:
        return bool(fcntl.fcntl(stream.fileno(), fcntl.F_GETFL) & os.O_APPEND)

    def sync_folder(folder: str) -> None:
        try:
            with _opened_folder(folder) as descriptor:
                sync(descriptor)
        except OSError as error:
            # We may be allowed to write to it but not to open it, and some file systems sync no folder.
            if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
                raise

    def is_own(path: str) -> bool:
        return os.lstat(path).st_uid == os.geteuid()

    def is_held(path: str) -> bool:
        return False

    def machine() -> tuple[str, str]:
        """The kind of processor, and the host's name."""
        system = os.uname()
        return system.machine, system.nodename


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        # There fsync stops at the drive's cache. Not every file system can do better.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def open_unnamed(folder: str) -> int | None:
    """A file without a name leaves nothing behind when the writer is killed. Only Linux has them."""
    if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


def name_file(descriptor: int, path: str) -> None:
    # Python calls linkat(), which can follow the /proc link, only when it is given a folder descriptor.
    with _opened_folder("/proc/self/fd") as descriptors:
        os.link(str(descriptor), path, src_dir_fd=descriptors, follow_symlinks=True)


@contextlib.contextmanager
def _opened_folder(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def reserve(descriptor: int, size: int) -> None:
    """Allocating a file's space at once makes writing it a fifth quicker on ext4.

    Not os.posix_fallocate, which writes the whole file out where the file system cannot do this. A failure
    needs no handling, since the writes that follow will meet it too if it matters.
    """
    if fallocate := c_function("fallocate64"):
        fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def map_whole(descriptor: int, size: int, *, writable: bool) -> mmap.mmap:
    """Writes to a writable mapping stay in this process."""
    if writable and sys.platform == "linux":
        return mmap.mmap(descriptor, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    access = mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
    if sys.platform != "win32":
        return mmap.mmap(descriptor, size, access=access)
    position = os.lseek(descriptor, 0, os.SEEK_CUR)  # Here mapping a file rewinds it.
    try:
        return mmap.mmap(descriptor, size, access=access)
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)


def advise(mapping: mmap.mmap, advice: str) -> None:
    """Advice, such as "MADV_DONTNEED", is optional. Windows takes none, and older systems reject some."""
    if sys.platform != "win32":
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(getattr(mmap, advice))


@functools.cache
def c_function(name: str) -> Any:
    """None if this system's C library lacks it."""
    return getattr(ctypes.CDLL("msvcrt" if sys.platform == "win32" else None), name, None)


def after_fork(in_child: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=in_child)


def descriptor_limit(raise_to: int = 0) -> int:
    """How many files this process may have open, after trying for `raise_to`. Negative for no limit."""
    if sys.platform == "win32":
        return -1
    import resource  # Windows lacks it.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := raise_to if hard < 0 else min(hard, raise_to)):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def allowed_cores() -> int:
    """Within the process's affinity, where the system has one."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def limit_memory(nbytes: int) -> None:
    """Bound this process's private memory for good. Only Linux leaves mapped files out of that count."""
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (nbytes if soft < 0 else min(soft, nbytes), hard))


def read_from_file(path: str, length: int, offset: int = 0) -> bytes:
    descriptor = open_to_read(path)
    try:
        return read_at(descriptor, length, offset)
    finally:
        os.close(descriptor)


def path_of_url(path: str) -> str:
    """From the decoded path of a file:// URL, where a slash comes before a drive."""
    return path[1:] if sys.platform == "win32" and path[2:3] == ":" else path


def can_name(path: str) -> bool:
    """Whether a relative path with slashes would name a plain file, and that very one."""
    return sys.platform != "win32" or not re.search(_WINDOWS_REFUSES, path)


def is_broken_pipe(error: BaseException) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.filename is None:
        return error.errno in (errno.EINVAL, errno.EPIPE)
    return isinstance(error, BrokenPipeError)
