"""Float32 weights in blocks: [outputs / block, inputs / block, other axes, input block, output block]."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.storage import Bytes
from fbmodel.storage.extents import Blocking


def padded_shape(shape: tuple[int, ...], blocking: Blocking) -> tuple[int, ...]:
    """With the outputs first. It is the shape under which the engine is given the blocks."""
    output_block, input_block, axis = blocking
    outputs, inputs = shape[axis], shape[1 - axis]
    return outputs + -outputs % output_block, inputs + -inputs % input_block, *shape[2:]


def blocked_nbytes(shape: tuple[int, ...], blocking: Blocking) -> int:
    return 4 * math.prod(padded_shape(shape, blocking))


def to_blocks(weight: NDArray[Any], blocking: Blocking) -> Bytes:
    weight, shape = weight.swapaxes(0, blocking.output_axis), padded_shape(weight.shape, blocking)
    if weight.shape != shape:
        weight = np.pad(
            weight, [(0, padded - size) for padded, size in zip(shape, weight.shape, strict=True)]
        )
    blocks = weight.reshape(_split(shape, blocking)).transpose(0, 2, 4, 3, 1)
    return np.ascontiguousarray(blocks, "<f4").reshape(-1).view(np.uint8)


def from_blocks(data: Bytes, shape: tuple[int, ...], blocking: Blocking) -> NDArray[Any]:
    """A new array in C order."""
    padded, axis = padded_shape(shape, blocking), blocking.output_axis
    output_blocks, output_block, input_blocks, input_block, rest = _split(padded, blocking)
    blocks = data.view("<f4").reshape(output_blocks, input_blocks, rest, input_block, output_block)
    ordered = np.array(blocks.transpose((1, 3, 0, 4, 2) if axis else (0, 4, 1, 3, 2)), order="C")
    whole = ordered.reshape(padded[axis], padded[1 - axis], *shape[2:])
    return np.ascontiguousarray(whole[: shape[0], : shape[1]])


def _split(padded: tuple[int, ...], blocking: Blocking) -> tuple[int, int, int, int, int]:
    outputs, inputs = blocking.output_block, blocking.input_block
    return padded[0] // outputs, outputs, padded[1] // inputs, inputs, math.prod(padded[2:])
