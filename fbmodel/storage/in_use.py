"""Whatever computes from a loaded file's bytes checks them first, and sees that they stay as they are.

A view says nothing of where it came from, and may have been through the user's hands. So the few functions
that read a tensor's values call `checked`, which finds the file by the view's memory.
"""

import functools
from _thread import get_ident
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from fbmodel.storage import leases
from fbmodel.storage.mapping import Bytes
from fbmodel.storage.watch import FileChangedError, Watch, buffer_behind

_P = ParamSpec("_P")
_T = TypeVar("_T")
# Hashing so much takes about as long as finding out which of it is needed.
_CHECKED_AT_ONCE_BYTES = 4 << 20

_current: ContextVar["FilesInUse | None"] = ContextVar("current_use", default=None)


class FilesInUse:
    """A `with` statement that holds the files of `watches` and each whose tensors it reads.

    One inside another shares its files and options. `strictly` is as for `Watch.hold`, and also holds
    each file from the moment that it is opened. With `trusting`, a file that an earlier process checked is
    not hashed again. Work that gives new checksums never trusts.
    """

    __slots__ = ("_held", "_outer", "_thread", "_token", "_watches", "strictly", "trusting")

    def __init__(
        self, watches: Iterable[Watch] = (), *, strictly: bool = False, trusting: bool | None = None
    ) -> None:
        self._watches = watches
        outer = self._outer = use_under_way()
        self._thread: int | None = get_ident()
        self._held: dict[Watch, int | None] = outer._held if outer else {}
        self.strictly: bool = strictly or bool(outer and outer.strictly)
        self.trusting: bool = bool(outer and outer.trusting) if trusting is None else trusting

    def hold(self, watch: Watch) -> None:
        if watch not in self._held:
            self._held[watch] = watch.hold(strictly=self.strictly)

    def confirm(self) -> None:
        """Not every file can be leased, and a lease holds a writer back only for so long."""
        for watch in self._held:
            watch.confirm()

    def let_go(self, watch: Watch) -> None:
        """For a file that may be unmapped and removed before the end, since another may get its inode."""
        if (lease := self._held.pop(watch, None)) is not None:
            leases.release(lease)

    def __enter__(self) -> "FilesInUse":
        self._token = _current.set(self)
        try:
            for watch in self._watches:
                self.hold(watch)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        _current.reset(self._token)
        self._thread = None
        if self._outer:
            return
        try:
            # A write may well be the cause of an error.
            if isinstance(error, Exception | None) and not isinstance(error, FileChangedError):
                self.confirm()
        finally:
            for lease in self._held.values():
                if lease is not None:
                    leases.release(lease)
            self._held.clear()


def use_under_way() -> FilesInUse | None:
    """A copy of the context can outlive a `FilesInUse`, or go to another thread."""
    use = _current.get()
    return use if use is not None and use._thread == get_ident() else None


def using_files(work: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a function that is one `FilesInUse`, and takes no earlier process's check on trust."""

    @functools.wraps(work)
    def call(*args: _P.args, **options: _P.kwargs) -> _T:
        with FilesInUse(trusting=False):
            return work(*args, **options)

    return call


def checked(array: NDArray[Any]) -> NDArray[Any]:
    """The same array. If it is a view of a loaded file, the tensors that it touches match their checksums."""
    if array.base is not None and (found := buffer_behind(array.base)):
        if use := use_under_way():
            _check(array, *found, use)
        else:
            with FilesInUse() as use:
                _check(array, *found, use)
    return array


def _check(array: NDArray[Any], buffer: Bytes, watch: Watch, use: FilesInUse) -> None:
    use.hold(watch)
    if (checksums := watch.unchecked(trusting=use.trusting)) is None:
        return
    table = checksums.table(data := watch.as_loaded(buffer))
    if not checksums.passed and data.size <= _CHECKED_AT_ONCE_BYTES:
        all(checksums.passes(data, position) for position in range(len(table.starts)))
    require_passing(watch, data, table.covering(*span_in(buffer, array)))


def span_in(buffer: Bytes, array: NDArray[Any]) -> tuple[int, int]:
    """Where a view starts and ends."""
    if not array.size:
        return 0, 0
    (start, end), address = byte_bounds(array), buffer.ctypes.data
    return start - address, end - address


def require_passing(watch: Watch, data: Bytes, positions: Iterable[int]) -> None:
    checksums = watch.checksums
    assert checksums is not None
    for position in positions:
        if not checksums.passes(data, position):
            watch.confirm()
            watch.forget_check()
            raise checksums.mismatch(data, position)
