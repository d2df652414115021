"""Check many views at once, on every core, while the caller gets on with other work."""

import _thread
import contextlib
import os
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fbmodel.errors import FbmodelError
from fbmodel.storage.checksum_state import ChecksumState
from fbmodel.storage.in_use import FilesInUse, require_passing, span_in
from fbmodel.storage.mapping import Bytes
from fbmodel.storage.system import allowed_cores
from fbmodel.storage.watch import Watch, buffer_behind

_BYTES_FOR_A_THREAD = 4 << 20
_MOST_THREADS = 8
# Whoever needs this share of a file checks the rest too, since only a whole file is remembered.
_SHARE_FOR_WHOLE = 0.25


class _File(NamedTuple):
    watch: Watch
    data: Bytes
    checksums: ChecksumState
    needed: list[int]


class Check:
    """Begins at once. Use nothing that was computed from `arrays` until `finish` has returned.

    `watches` are those of the mapped files among them.
    """

    def __init__(self, arrays: Iterable[NDArray[Any]]) -> None:
        views: dict[Watch, tuple[Bytes, list[NDArray[Any]]]] = {}
        for array in arrays:
            if found := buffer_behind(array):
                views.setdefault(found[1], (found[0], []))[1].append(array)
        self.watches = tuple(watch for watch in views if watch.status)
        self._files: list[_File] = []
        self._queue: deque[tuple[_File, int]] = deque()
        self._threads: list[_thread.LockType] = []
        self._queued_bytes = 0
        self._process = os.getpid()
        with FilesInUse(views) as use:
            for watch, (buffer, own) in views.items():
                watch.watch_for_truncation()
                if checksums := watch.unchecked(trusting=use.trusting):
                    self._add(watch, checksums, buffer, own)
        wanted = self._queued_bytes // _BYTES_FOR_A_THREAD
        if not wanted:
            self.finish()
        for _ in range(wanted and min(wanted, allowed_cores(), _MOST_THREADS)):
            self._start_thread()

    @property
    def is_under_way(self) -> bool:
        return bool(self._files)

    def finish(self) -> None:
        """Raises `ChecksumError` if one of the arrays is damaged. Any thread may call it, and again."""
        if not (files := self._files):
            return
        with FilesInUse(file.watch for file in files):
            # A forked child has none of the threads, and what they were hashing is still to do.
            for thread in self._threads if self._process == os.getpid() else ():
                with thread:
                    pass
            self._work()
            for file in files:
                require_passing(file.watch, file.data, file.needed)
                file.watch.confirm()
                file.watch.remember_check()
        self._files = []

    def _add(self, watch: Watch, checksums: ChecksumState, buffer: Bytes, arrays: list[NDArray[Any]]) -> None:
        table = checksums.table(data := watch.as_loaded(buffer))
        needed = sorted(
            {position for array in arrays for position in table.covering(*span_in(buffer, array))}
        )
        self._files.append(file := _File(watch, data, checksums, needed))
        is_most = sum(map(table.size, needed)) >= _SHARE_FOR_WHOLE * data.size
        left = [p for p in (range(len(table.starts)) if is_most else needed) if p not in checksums.passed]
        self._queue.extend((file, position) for position in left)
        self._queued_bytes += sum(map(table.size, left))

    def _start_thread(self) -> None:
        (running := _thread.allocate_lock()).acquire()
        with contextlib.suppress(RuntimeError):  # None can start at the system's limit, or at exit.
            # Importing `threading` takes a millisecond.
            _thread.start_new_thread(self._in_thread, (running,))
            self._threads.append(running)

    def _in_thread(self, running: _thread.LockType) -> None:
        try:
            # `finish` meets the same error.
            with contextlib.suppress(FbmodelError), FilesInUse(file.watch for file in self._files):
                self._work()
        finally:
            running.release()

    def _work(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                file, position = self._queue.popleft()
                file.checksums.passes(file.data, position)
