"""Replace a file so that a reader, or a crash, finds the old one or the whole new one."""

import contextlib
import errno
import functools
import gc
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import IO, ParamSpec, TypeVar

from fbmodel.storage import system

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Postponed(list[tuple[str, str]]):
    """Finished files and their targets. Once one target is held, all wait, as they may belong together."""

    has_held = False


_postponed: ContextVar[_Postponed | None] = ContextVar("postponed", default=None)


@contextlib.contextmanager
def replacing(path: str, *, durable: bool = False, access_from: str | None = None) -> Iterator[IO[bytes]]:
    """Yield a seekable stream that becomes `path` if the block ends without an error.

    It keeps the owner and permissions of the file that it replaces, or else takes those of `access_from`.
    """
    # Follow a symlink, as open() would, rather than replace it.
    target, postponed = os.path.realpath(path), _postponed.get()
    if postponed is None:
        _check_free(target)
    else:
        postponed.has_held |= system.is_held(target)
    temporary = _temporary_beside(target)
    descriptor = system.open_unnamed(os.path.dirname(target))
    unnamed = descriptor is not None
    if descriptor is None:
        try:
            descriptor = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL | system.BINARY, 0o666)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
    try:
        with open(descriptor, "r+b") as stream:
            if not _took_access(target, descriptor) and access_from is not None:
                _took_access(access_from, descriptor)
            yield stream
            stream.flush()
            # Unsynced, a power cut could keep the rename and lose both the old and the new data.
            if durable or os.path.exists(target):
                system.sync(descriptor)
            if unnamed:
                system.name_file(descriptor, temporary)
        if postponed is not None and postponed.has_held:
            postponed.append((temporary, target))
        else:
            _replace_all([(temporary, target)])
    except BaseException:
        _discard(temporary)
        raise
    if durable:
        system.sync_folder(os.path.dirname(target))


def replacing_afterwards(rewrite: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a function that maps a file and may replace it. On Windows that waits until it has let go."""

    @functools.wraps(rewrite)
    def call(*args: _P.args, **options: _P.kwargs) -> _T:
        token = _postponed.set(postponed := _Postponed())
        try:
            result = rewrite(*args, **options)
            _replace_all(postponed)
        except BaseException:
            for temporary, _ in postponed:
                _discard(temporary)
            raise
        finally:
            _postponed.reset(token)
        return result

    return call


@contextlib.contextmanager
def new_folder(path: str) -> Iterator[str]:
    """Yield a folder that becomes `path`, which must be new or empty, if the block ends without an error."""
    import shutil

    target = os.path.realpath(path)
    exists = os.path.exists(target)
    if exists and os.listdir(target):
        raise IsADirectoryError(
            errno.EISDIR, "Is a directory with files in it; name a new or empty one", path
        )
    # One that exists stays, since it may be a mount point or someone's working folder.
    os.makedirs(temporary := _temporary_beside(os.path.join(target, "new") if exists else target))
    try:
        yield temporary
        if exists:
            for name in os.listdir(temporary):
                os.rename(os.path.join(temporary, name), os.path.join(target, name))
            os.rmdir(temporary)
        else:
            os.rename(temporary, target)
    except BaseException:
        shutil.rmtree(temporary, ignore_errors=True)
        raise


def _temporary_beside(target: str) -> str:
    folder, name = os.path.split(target)
    return os.path.join(folder, f".{name[:40]}.{os.urandom(8).hex()}.tmp")


def _took_access(path: str, descriptor: int) -> bool:
    """False if there is no file at `path`."""
    try:
        lost = system.copy_access(path, descriptor)
    except FileNotFoundError:
        return False
    if lost:
        import logging

        logging.getLogger("fbmodel").warning(
            "%s: you may not keep its %s, so it gets yours", path, " and ".join(lost)
        )
    return True


def _replace_all(pairs: list[tuple[str, str]]) -> None:
    for pair in pairs:
        for path in pair:
            _check_free(path)
    for temporary, target in pairs:
        try:
            os.replace(temporary, target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, target) from None


def _check_free(path: str) -> None:
    if not system.is_held(path):
        return
    gc.collect()  # What maps it may be garbage of our own.
    if system.is_held(path):
        raise PermissionError(
            errno.EACCES,
            "Is mapped or open, so Windows cannot replace it, and it is unchanged; close the model and drop "
            "its tensors in every program, load it with mode='read', or save under another name",
            path,
        )


def _discard(temporary: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(temporary)
