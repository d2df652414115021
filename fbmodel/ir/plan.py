"""A plan: one method made ready for the engine. A file may keep some, and a `Model` has none."""

import enum
from typing import NamedTuple

from fbmodel.ir.graph import Value
from fbmodel.ir.tensors import AnyTensor
from fbmodel.storage.extents import Interleaving


class Use(enum.IntEnum):
    """What the engine does with a weight: reads all of it in place, or some rows, or makes its own copy."""

    STREAMED = 0
    LOOKED_UP = 1
    PACKED = 2


# What JSON reports call the fields of a `Platform`.
PLATFORM_KEYS = "engine_version", "machine", "block", "lowering", "kernel"


class Platform(NamedTuple):
    """What a plan is made for.

    `lanes` is how many floats its convolutions take at once, or 0 if it fits any processor of `machine`.
    `lowering` is the version of fbmodel's own part in it, and `kernel` whether our operators were at hand.
    """

    engine_version: str
    machine: str
    lanes: int
    lowering: int = 0
    kernel: bool = False

    def __str__(self) -> str:
        lanes = f" with {self.lanes} lanes" if self.lanes else ""
        lacking = "" if self.kernel or not self.lowering else " without the kernel"
        return (
            f"ONNX Runtime {self.engine_version} on {self.machine}{lanes}, lowering {self.lowering}{lacking}"
        )


class PlanWeight(NamedTuple):
    """`tensor` has its own shape and values. The engine gets them in `interleaving`, if there is one."""

    tensor: AnyTensor
    interleaving: Interleaving | None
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
        return all(weight.use is not Use.PACKED for weight in self.weights)
