"""What to trace for a task, and what to hold the result against."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray
from torch import Tensor

from fbmodel.ir.model import Model
from fbmodel.options import DEFAULT_LIMITS
from fbmodel.runtime.compiling import compile_in_memory
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.request import CompileRequest


class MethodToTrace(NamedTuple):
    """A function that becomes a method of the network, and its entry in `capture`'s `methods`."""

    function: Callable[..., Any]
    example: Mapping[str, Any]


class Recipe(Protocol):
    """No trial has the shapes that are traced. The first is small, and uses every weight."""

    @property
    def trials(self) -> Sequence[Any]: ...

    def methods(self, fused: bool) -> dict[str, MethodToTrace]: ...

    def expected(self, trial: Any) -> Tensor:
        """What PyTorch gives, in rows."""

    def answers(self, model: Model, fused: bool) -> list[NDArray[Any]]:
        """What the built model gives for each trial."""


def compiled_for_check(
    model: Model, method: str = "forward", outputs: Sequence[str] | None = None
) -> Executable:
    """Products with GGUF's blocks keep their inputs in float32, as PyTorch's do."""
    request = CompileRequest.of(method=method, outputs=outputs)._replace(rounds=False)
    return compile_in_memory(model, request, DEFAULT_LIMITS)
