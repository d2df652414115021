"""A plan: one method made ready for the engine. It belongs to a file, and a `Model` has none."""

import enum
from typing import NamedTuple

from fbmodel.ir.graph import Value
from fbmodel.ir.tensors import AnyTensor
from fbmodel.storage.extents import Blocking


class Use(enum.IntEnum):
    """What the engine does with a weight: reads all of it in place, or some rows, or makes its own copy."""

    STREAMED = 0
    LOOKED_UP = 1
    PACKED = 2


class Platform(NamedTuple):
    """What a plan is made for. `block` is how many floats the blocked kernels take at once, or 0."""

    engine_version: str
    machine: str
    block: int

    def __str__(self) -> str:
        blocks = f"blocks of {self.block}" if self.block else "no blocks"
        return f"ONNX Runtime {self.engine_version} on {self.machine} with {blocks}"


class PlanWeight(NamedTuple):
    """`tensor` has its own shape and values. The engine gets them in `blocking`, if there is one."""

    tensor: AnyTensor
    blocking: Blocking | None
    use: Use


class Plan(NamedTuple):
    """`graph` holds a serialized ONNX model, whose external locations are positions in `weights`.

    Unless it is `finished`, the engine still has to optimize it.
    """

    method: str
    platform: Platform
    graph: AnyTensor
    weights: tuple[PlanWeight, ...]
    finished: bool
    inputs: tuple[Value, ...]
    optional: tuple[Value, ...]
    ignored: tuple[Value, ...]
    outputs: tuple[Value, ...]
    state: tuple[tuple[str, str], ...] = ()

    @property
    def runs_in_place(self) -> bool:
        return self.finished and all(weight.use is not Use.PACKED for weight in self.weights)
