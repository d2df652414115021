"""Notice that a mapped file was written to, and keep writers away while its bytes are in use."""

import contextlib
import math
import os
from collections.abc import Callable
from time import monotonic, sleep
from typing import Any

import numpy as np

from fbmodel.errors import SerializationError
from fbmodel.storage import leases, passed_checks
from fbmodel.storage.checksum_state import ChecksumLister, ChecksumState
from fbmodel.storage.mapping import Bytes, map_file
from fbmodel.storage.system import changed_ns, open_to_read

# Less than a write takes, and yet enough that a loop over tensors does not ask the system for each.
_CONFIRM_INTERVAL_SECONDS = 100e-6
# A writer that a lease holds back goes on when the runs under way have ended, and then writes at once.
_WAIT_FOR_WRITER_SECONDS, _IDLE_WRITER_SECONDS, _POLL_SECONDS = 1.0, 0.1, 0.001


class FileChangedError(SerializationError):
    """A file was written to while it was mapped, or is being written to."""


class Watch:
    """What is known of the file behind a buffer. It never refers to that buffer, which would form a cycle.

    `status` is that of a mapped file, and None for bytes in private memory.
    """

    # Set by the reader of a format that has checksums: the arguments of its `ChecksumState`.
    checksum_source: tuple[ChecksumLister, bytes] | tuple[ChecksumLister, bytes, bytes] | None = None
    # Where the buffer starts in the file.
    start = 0
    # A writable buffer is checked by the bytes that it began with: those of the file, or `original`.
    is_writable = False
    original: Bytes | None = None
    _has_had_writer = False
    _checksums: ChecksumState | None = None
    _refused: object = None
    _marker: leases.TruncationMarker | None = None
    _is_vouched_for: Callable[[os.stat_result], bool] | None = None
    _can_lease, _was_leased = True, False

    def __init__(
        self, name: str, status: os.stat_result | None = None, path: str | None = None, descriptor: int = -1
    ) -> None:
        """`descriptor` is a guess at the one that the mapping keeps."""
        self.name, self.status, self.path, self._descriptor = name, status, path, descriptor
        self._quiet_until = monotonic() + _CONFIRM_INTERVAL_SECONDS if status else math.inf

    def anew(self) -> "Watch":
        """Of the same state of the same file, and knowing nothing of checksums."""
        watch = Watch(self.name, self.status, self.path, self._descriptor)
        watch.start, watch.is_writable, watch.original = self.start, self.is_writable, self.original
        return watch

    def confirm_if_due(self) -> None:
        """`confirm`, unless that was done a moment ago."""
        if monotonic() > self._quiet_until:
            self.confirm()

    def confirm(self) -> None:
        """Raises `FileChangedError` unless the file still has the bytes that it was loaded with."""
        if (known := self.status) is None:
            return
        now = self._status_now(known)
        if (state := _state(now)) != _state(known):
            if state == self._refused or not self._has_same_bytes(known, now):
                self._refused, self._quiet_until = state, 0
                raise FileChangedError(
                    f"{self.name}: was written to while it was open, so it no longer holds the model that "
                    "was loaded; load it again. To replace a model in use, copy to another name and rename"
                )
            self.status = now
        self._quiet_until = monotonic() + _CONFIRM_INTERVAL_SECONDS

    def hold(self, *, strictly: bool = False) -> int | None:
        """`confirm`, and a lease for `leases.release` if one can be had.

        A program may keep a file open for writing long after it has written it. So a writer that was there
        from the start, and writes nothing, counts only `strictly`.
        """
        lease = self._lease(strictly) if self.status and self._can_lease else None
        try:
            self.confirm()
        except BaseException:
            if lease is not None:
                leases.release(lease)
            raise
        return lease

    @property
    def checksums(self) -> ChecksumState | None:
        """None if the format has no checksums."""
        if self._checksums is None and self.checksum_source is not None and self is not UNWATCHED:
            self._checksums = ChecksumState(self.name, *self.checksum_source)
        return self._checksums

    def unchecked(self, *, trusting: bool) -> ChecksumState | None:
        """The checksums, if anything is left to check. With `trusting`, an earlier process's check counts."""
        if (checksums := self.checksums) is None or checksums.is_complete:
            return None
        if not trusting or self.status is None or self.start:
            return checksums
        if checksums.is_trusted is None:
            checksums.is_trusted = passed_checks.has_passed(self.status, checksums.key)
        return None if checksums.is_trusted else checksums

    def as_loaded(self, buffer: Bytes) -> Bytes:
        if not self.is_writable:
            return buffer
        return self._mapped_anew() if self.original is None else self.original

    def watch_for_truncation(self) -> None:
        """For a long use, while the file is held. It tells `cp -p` from `chmod`, which the times cannot."""
        if self.status and self._marker is None and self._descriptor >= 0:
            self._marker = leases.TruncationMarker(self._descriptor)

    def trust(self, is_vouched_for: Callable[[os.stat_result], bool]) -> None:
        """For a file that the caller knows to be sound, now and whenever its status passes that test."""
        self.status, self._is_vouched_for = self.status and self._status_now(self.status), is_vouched_for
        if self.checksums:
            self.checksums.is_trusted = True

    def remember_check(self) -> None:
        """Spare later processes the check, if all of the file has passed it."""
        # One that writes through a mapping of its own does not change the file's times at each write.
        if self._has_had_writer or self.start:
            return
        if self.status and self.checksums and self.checksums.is_complete:
            passed_checks.remember(self.status, self.checksums.key, self.checksums.began_ns)

    def forget_check(self) -> None:
        """For a file that was found to be damaged."""
        if self.status and self.checksums:
            self.checksums.is_trusted = False
            passed_checks.forget(self.status, self.checksums.key)

    def _lease(self, strictly: bool) -> int | None:
        assert self.status is not None
        if not self._was_leased:
            self._status_now(self.status)
        began = last_held_back = monotonic()
        while True:
            descriptor = self._descriptor
            try:
                lease = leases.take(descriptor, self.status) if descriptor >= 0 else None
            except BlockingIOError:
                pass
            except OSError:  # The descriptor was one that has been closed since, or none is free.
                self._status_now(self.status)
                if self._descriptor == descriptor:
                    return None
                continue
            else:
                self._can_lease = self._was_leased = lease is not None
                return lease
            # The writer may be about to truncate the file, or only to touch it.
            is_held_back = leases.has_waiting_writer(self.status)
            last_held_back = monotonic() if is_held_back else last_held_back
            is_idle = monotonic() > last_held_back + _IDLE_WRITER_SECONDS
            may_stay = not (strictly or self._was_leased or is_held_back)
            if may_stay and (is_idle or self._has_had_writer or leases.is_writable_here(self.status)):
                self._has_had_writer = True
                return None
            if self._status_now(self.status).st_size < self.status.st_size:
                self.confirm()
            if is_idle or monotonic() > began + _WAIT_FOR_WRITER_SECONDS:
                raise FileChangedError(
                    f"{self.name}: a program has it open for writing; try again afterwards"
                )
            sleep(_POLL_SECONDS)

    def _status_now(self, known: os.stat_result) -> os.stat_result:
        """By descriptor where that can be done, since the file may have been moved or replaced."""
        try:
            now = os.fstat(self._descriptor)
            if now.st_ino == known.st_ino and now.st_dev == known.st_dev:
                return now
        except OSError:
            pass
        if (found := next(leases.descriptors_of(known), None)) is not None:
            self._descriptor = found
            return self._status_now(known)
        self._descriptor = -1
        with contextlib.suppress(OSError):
            if self.path and os.path.samestat(now := os.stat(self.path), known):
                return now
        return known

    def _has_same_bytes(self, known: os.stat_result, now: os.stat_result) -> bool:
        """Moving, linking and touching a file change its times too, and `cp -p` restores one of them."""
        if now.st_size < known.st_size:
            return False
        was_truncated = self._marker.was_truncated() if self._marker else None
        is_unmodified = (now.st_size, now.st_mtime_ns) == (known.st_size, known.st_mtime_ns)
        if was_truncated is False and (is_unmodified or (self._is_vouched_for and self._is_vouched_for(now))):
            return True
        if not self.checksum_source or not self.checksum_source[1]:
            return is_unmodified and not was_truncated
        # Truncating also discards what was written to a private mapping, which no checksum shows.
        if self.is_writable and (was_truncated or (was_truncated is None and not is_unmodified)):
            return False
        if self.checksums is None or not self.checksums.still_holds(self._mapped_anew()):
            return False
        if was_truncated:
            self._marker = leases.TruncationMarker(self._descriptor)
        return True

    def _mapped_anew(self) -> Bytes:
        assert self.status is not None
        self._status_now(self.status)
        descriptor = (
            os.dup(self._descriptor) if self._descriptor >= 0 else open_to_read(self.path or self.name)
        )
        try:
            return np.asarray(map_file(descriptor, self.status.st_size, None, writable=False))[self.start :]
        finally:
            os.close(descriptor)


# For what has no buffer of its own.
UNWATCHED = Watch("")


def _state(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, changed_ns(status)


class _Watched(np.ndarray[Any, Any]):
    _watch: Watch | None = None


def watched(buffer: Bytes, watch: Watch) -> Bytes:
    """The same memory, from whose views `buffer_behind` leads to `watch`."""
    inner = buffer.view(_Watched)
    inner._watch = watch
    # numpy shortens a view's chain of bases until the next one is of another class.
    return inner.view()


def buffer_behind(array: Any) -> tuple[Bytes, Watch] | None:
    """The whole buffer of the loaded file of which `array` is a view, if it is one."""
    while array is not None:
        if type(array) is not np.ndarray and (watch := getattr(array, "_watch", None)):
            return array, watch
        array = array.obj if type(array) is memoryview else getattr(array, "base", None)
    return None
