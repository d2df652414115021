"""Replace a file so that a reader, or a crash, finds the old one or the whole new one."""

import contextlib
import errno
import functools
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from typing import IO, NamedTuple, ParamSpec, TypeVar

from fbmodel.errors import warn
from fbmodel.storage import permissions, system
from fbmodel.storage.locks import locked_if_possible
from fbmodel.storage.paths import is_blob, written_place
from fbmodel.storage.scratch import remove_abandoned, temporary_name

_P = ParamSpec("_P")
_T = TypeVar("_T")

# Entered around the rename, while no other writer can replace that file. It may refuse by raising.
Guard = Callable[[], AbstractContextManager[object]]


class _Finished(NamedTuple):
    temporary: str
    target: str
    guard: Guard


class _Postponed(list[_Finished]):
    """Once one target is held, all wait, as they may belong together. `names` keeps their temporary files."""

    has_held = False
    names: ExitStack


_postponed: ContextVar[_Postponed | None] = ContextVar("postponed", default=None)

# Listing a large folder for every file that goes into it would take quadratic time.
_tidy_once = functools.lru_cache(maxsize=256)(remove_abandoned)


@contextlib.contextmanager
def replacing(
    path: str, *, durable: bool = False, access_from: str | None = None, guard: Guard = nullcontext
) -> Iterator[IO[bytes]]:
    """Yield a seekable stream that becomes `path` unless the `with` statement fails.

    It keeps the owner and permissions of the file that it replaces, or else takes those of `access_from`.
    """
    target, postponed = written_place(path), _postponed.get()
    folder, name = os.path.split(target)
    if is_blob(target) and os.path.exists(target):
        raise PermissionError(
            errno.EACCES, "Is a cache's blob, which is named by its content; save under another name", path
        )
    if postponed is None:
        check_not_held(target)
    else:
        postponed.has_held |= system.is_held(target)
    with ExitStack() as names:

        def new_name() -> str:
            _tidy_once(folder)
            return names.enter_context(temporary_name(folder, name))

        temporary = None
        if (descriptor := system.open_unnamed(folder)) is None:
            descriptor = _create(temporary := new_name(), path)
        with open(descriptor, "r+b") as stream:
            if not _took_access(target, descriptor) and access_from is not None:
                _took_access(access_from, descriptor)
            permissions.restrict(descriptor)
            yield stream
            stream.flush()
            # Unsynced, a power cut could keep the rename and lose both the old and the new data.
            if (exists := os.path.exists(target)) or durable:
                system.sync(descriptor)
            waits = postponed is not None and postponed.has_held
            if temporary is None and (exists or waits or not _named_anew(descriptor, target, guard)):
                system.name_file(descriptor, temporary := new_name())
        if temporary is not None and postponed is not None and waits:
            postponed.append(_Finished(temporary, target, guard))
            postponed.names.push(names.pop_all())
        elif temporary is not None:
            _replace_all([_Finished(temporary, target, guard)])
    if durable:
        system.sync_folder(folder)


def replacing_afterwards(rewrite: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a function that maps a file and may replace it. On Windows that waits until it has let go."""

    @functools.wraps(rewrite)
    def call(*args: _P.args, **options: _P.kwargs) -> _T:
        token = _postponed.set(postponed := _Postponed())
        try:
            with ExitStack() as postponed.names:
                result = rewrite(*args, **options)
                _replace_all(postponed)
        finally:
            _postponed.reset(token)
        return result

    return call


@contextlib.contextmanager
def new_folder(path: str) -> Iterator[str]:
    """Yield a folder that becomes `path`, which must be new, unless the `with` statement fails."""
    target = os.path.realpath(path)
    parent, name = os.path.split(target)
    remove_abandoned(parent)
    make_folders(parent)
    with temporary_name(parent, name) as temporary:
        os.mkdir(temporary)
        permissions.restrict(temporary)
        yield temporary
        os.rename(temporary, target)


def make_folders(path: str) -> None:
    """Like `os.makedirs`, and their names outlast a power cut."""
    if path and not os.path.isdir(path):
        make_folders(parent := os.path.dirname(path))
        os.makedirs(path, 0o777 & ~permissions.closed_bits(), exist_ok=True)
        system.sync_folder(parent or os.curdir)


def sync_tree(path: str) -> None:
    """Make the names in a new folder, and its own name, last. Its files are synced as they are written."""
    for folder, _, _ in os.walk(path):
        system.sync_folder(folder)
    system.sync_folder(os.path.dirname(os.path.realpath(path)))


def _create(temporary: str, path: str) -> int:
    try:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | system.BINARY
        return os.open(temporary, flags, 0o666 & ~permissions.closed_bits())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _named_anew(descriptor: int, target: str, guard: Guard) -> bool:
    """A new file needs no temporary name. False if another writer has just made one."""
    try:
        with guard():
            system.name_file(descriptor, target)
    except FileExistsError:
        return False
    except OSError as error:
        raise OSError(error.errno, error.strerror, target) from None
    return True


def _took_access(path: str, descriptor: int) -> bool:
    """False if there is no file at `path`."""
    try:
        lost = permissions.copy_access(path, descriptor)
    except FileNotFoundError:
        return False
    if lost:
        warn("%s: you may not keep its %s, so it gets yours", path, " and ".join(lost))
    return True


def _replace_all(files: list[_Finished]) -> None:
    for file in files:
        check_not_held(file.temporary)
        check_not_held(file.target)
    for temporary, target, guard in files:
        folder, name = os.path.split(target)
        with locked_if_possible(os.path.join(folder, f".{name[:40]}.fbmodel.lock")), guard():
            try:
                os.replace(temporary, target)
            except OSError as error:
                raise OSError(error.errno, error.strerror, target) from None


def is_held(path: str) -> bool:
    """Whether Windows would refuse to replace the file, even after a garbage collection."""
    if not system.is_held(path):
        return False
    gc.collect()  # What maps it may be garbage of our own.
    return system.is_held(path)


def check_not_held(path: str) -> None:
    if is_held(path):
        raise PermissionError(
            errno.EACCES,
            "Is mapped or open, so Windows cannot replace it, and it is unchanged; close the model and drop "
            "its tensors in every program, load it with mode='read', or save under another name",
            path,
        )
