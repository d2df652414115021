"""Replace a file so that a reader, or a crash, finds the old one or the whole new one."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import IO

from fbmodel.storage.access import copy_access


@contextlib.contextmanager
def replacing(path: str, *, durable: bool = False, access_from: str | None = None) -> Iterator[IO[bytes]]:
    """Yield a seekable stream that becomes `path` if the block ends without an error.

    It keeps the owner and permissions of the file that it replaces, or else takes those of `access_from`.
    """
    # Follow a symlink, as open() would, rather than replace it.
    folder, name = os.path.split(os.path.realpath(path))
    target = os.path.join(folder, name)
    temporary = os.path.join(folder, f".{name[:40]}.{os.urandom(8).hex()}.tmp")
    descriptor = _open_unnamed(folder)
    unnamed = descriptor is not None
    if descriptor is None:
        try:
            descriptor = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
    try:
        with open(descriptor, "r+b") as stream:
            if not copy_access(target, descriptor) and access_from is not None:
                copy_access(access_from, descriptor)
            yield stream
            stream.flush()
            # Unsynced, a power cut could keep the rename and lose both the old and the new data.
            if durable or os.path.exists(target):
                os.fsync(descriptor)
            if unnamed:
                _name_file(descriptor, temporary)
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
        raise
    if durable:
        with _opened_folder(folder) as folder_descriptor:
            os.fsync(folder_descriptor)


@contextlib.contextmanager
def new_folder(path: str) -> Iterator[str]:
    """Yield a folder that becomes `path` if the block ends without an error. None with files is replaced."""
    import shutil

    parent, name = os.path.split(target := os.path.realpath(path))
    if os.path.exists(target) and os.listdir(target):
        raise IsADirectoryError(
            errno.EISDIR, "Is a directory with files in it; name a new or empty one", path
        )
    os.makedirs(temporary := os.path.join(parent, f".{name[:40]}.{os.urandom(8).hex()}.tmp"))
    try:
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, temporary)
        yield temporary
        os.replace(temporary, target)
    except BaseException:
        shutil.rmtree(temporary, ignore_errors=True)
        raise


def _open_unnamed(folder: str) -> int | None:
    """A file without a name leaves nothing behind when the writer is killed. Only Linux has them."""
    if not hasattr(os, "O_TMPFILE") or not os.path.isdir("/proc/self/fd"):
        return None
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    except OSError:
        return None


def _name_file(descriptor: int, path: str) -> None:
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
