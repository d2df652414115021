"""A second thread for hashing, where one can be had."""

from collections.abc import Callable
from concurrent import futures

# Less is hashed sooner than it is handed over.
THREADED_BYTES = 512 << 10


class HashingThread:
    """No thread can start at the system's limit, nor at exit, when a last checkpoint may be saved."""

    def __init__(self) -> None:
        self._pool: futures.Executor | None
        try:
            self._pool = futures.ThreadPoolExecutor(1)
        except RuntimeError:  # Its module cannot even be imported.
            self._pool = None

    def start(self, size: int, work: Callable[..., None], *arguments: object) -> futures.Future[None] | None:
        """Begin work on `size` bytes in the other thread, or else do it here and return None."""
        if self._pool and size >= THREADED_BYTES:
            try:
                return self._pool.submit(work, *arguments)
            except RuntimeError:
                # The pool has queued the work already, and a later thread would do it a second time.
                self.close()
        work(*arguments)
        return None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None
