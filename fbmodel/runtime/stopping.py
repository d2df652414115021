"""Stop a run inside the engine, from another thread."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from fbmodel.errors import ExecutionError
from fbmodel.interop.engine import engine

if TYPE_CHECKING:
    from onnxruntime import RunOptions

T = TypeVar("T")

run_options: "ContextVar[RunOptions | None]" = ContextVar("run_options", default=None)


def raise_if_stopped() -> None:
    """For long work outside the engine."""
    if (options := run_options.get()) and options.terminate:
        raise ExecutionError("the run was stopped")


class Stopper:
    """The engine looks before each node, inside loops too. A node that has begun runs to its end."""

    def __init__(self) -> None:
        self._options = engine().RunOptions()

    def call(self, function: Callable[[], T]) -> T:
        """From `stop` on, every run that `function` makes raises `ExecutionError`."""
        token = run_options.set(self._options)
        try:
            return function()
        finally:
            run_options.reset(token)

    def stop(self) -> None:
        self._options.terminate = True

    @property
    def is_stopped(self) -> bool:
        return bool(self._options.terminate)
