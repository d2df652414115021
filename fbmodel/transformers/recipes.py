"""What to trace for a task, and what to hold the result against."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray
from torch import Tensor

from fbmodel.ir.model import Model


class Traced(NamedTuple):
    """A function that becomes a method of the network, and its entry in `capture`'s `methods`."""

    function: Callable[..., Any]
    example: Mapping[str, Any]


class Recipe(Protocol):
    """No trial has the shapes that are traced. The first is small, and uses every weight."""

    @property
    def trials(self) -> Sequence[Any]: ...

    def methods(self, fused: bool) -> dict[str, Traced]: ...

    def expected(self, trial: Any) -> Tensor:
        """What PyTorch gives, in rows."""

    def answers(self, model: Model, fused: bool) -> list[NDArray[Any]]:
        """What the built model gives for each trial."""
