"""A weight under the shape by which a plan's graph knows it."""

import numpy as np

from fbmodel.ir.plan import PlanWeight
from fbmodel.ir.stored import bytes_in_layout
from fbmodel.ir.tensors import LazyTensor


class Blocks(LazyTensor):
    """The blocks of `weight`, as floats of any `shape` that has room for them."""

    __slots__ = ("weight",)

    def __init__(self, weight: PlanWeight, shape: tuple[int, ...]) -> None:
        super().__init__(np.float32, shape, lambda: bytes_in_layout(*weight[:2]).view("<f4").reshape(shape))
        self.weight = weight
