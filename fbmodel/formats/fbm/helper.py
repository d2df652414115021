"""A second thread for hashing, where one can be had."""

import contextlib
from collections.abc import Iterator
from concurrent import futures


@contextlib.contextmanager
def helper_thread() -> Iterator[futures.Executor | None]:
    """None while the interpreter exits, when a last checkpoint may be saved. `submit` can fail then too."""
    try:
        pool = futures.ThreadPoolExecutor(1)
    except RuntimeError:  # Its module cannot even be imported.
        pool = None
    with pool or contextlib.nullcontext():
        yield pool
