"""Which thread takes a model's steps."""

import threading
import weakref
from collections.abc import Callable

from fbmodel.storage.system import after_fork


class StepLock:
    """One thread works at a time. The others wait until it has done their work too, or it is their turn."""

    def __init__(self) -> None:
        self.reset()
        _locks.add(self)

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._holder: object = None

    def take_turn(self, work: Callable[[], None], is_done: Callable[[], object], *, waits: bool) -> bool:
        """Whether it did `work`, which it does not once `is_done`."""
        ticket = object()
        # An interrupt may come at any line, and must not leave the turn taken for good.
        try:
            with self._changed:
                self._changed.wait_for(lambda: is_done() or not waits or self._holder is None)
                if is_done() or self._holder is not None:
                    return False
                self._holder = ticket
            work()
            return True
        finally:
            if self._holder is ticket:
                self._holder = None
                with self._changed:
                    self._changed.notify_all()


_locks: weakref.WeakSet[StepLock] = weakref.WeakSet()


def _reset_locks() -> None:
    """A forked child lacks the thread whose turn it was."""
    for lock in _locks:
        lock.reset()


after_fork(_reset_locks)
