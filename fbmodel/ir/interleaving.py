"""Interleaved float32 weights: [output groups, input groups, other axes, input lanes, output lanes]."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.storage import Bytes
from fbmodel.storage.extents import Interleaving


def padded_shape(shape: tuple[int, ...], interleaving: Interleaving) -> tuple[int, ...]:
    """With the outputs first. It is the shape under which the engine is given the weights."""
    output_lanes, input_lanes, axis = interleaving
    outputs, inputs = shape[axis], shape[1 - axis]
    return outputs + -outputs % output_lanes, inputs + -inputs % input_lanes, *shape[2:]


def interleaved_nbytes(shape: tuple[int, ...], interleaving: Interleaving) -> int:
    return 4 * math.prod(padded_shape(shape, interleaving))


def interleave(weight: NDArray[Any], interleaving: Interleaving) -> Bytes:
    weight, shape = weight.swapaxes(0, interleaving.output_axis), padded_shape(weight.shape, interleaving)
    if weight.shape != shape:
        weight = np.pad(
            weight, [(0, padded - size) for padded, size in zip(shape, weight.shape, strict=True)]
        )
    tiles = weight.reshape(_split(shape, interleaving)).transpose(0, 2, 4, 3, 1)
    return np.ascontiguousarray(tiles, "<f4").reshape(-1).view(np.uint8)


def deinterleave(data: Bytes, shape: tuple[int, ...], interleaving: Interleaving) -> NDArray[Any]:
    """A new array in C order."""
    padded, axis = padded_shape(shape, interleaving), interleaving.output_axis
    output_groups, output_lanes, input_groups, input_lanes, rest = _split(padded, interleaving)
    tiles = data.view("<f4").reshape(output_groups, input_groups, rest, input_lanes, output_lanes)
    ordered = np.array(tiles.transpose((1, 3, 0, 4, 2) if axis else (0, 4, 1, 3, 2)), order="C")
    whole = ordered.reshape(padded[axis], padded[1 - axis], *shape[2:])
    return np.ascontiguousarray(whole[: shape[0], : shape[1]])


def _split(padded: tuple[int, ...], interleaving: Interleaving) -> tuple[int, int, int, int, int]:
    outputs, inputs = interleaving.output_lanes, interleaving.input_lanes
    return padded[0] // outputs, outputs, padded[1] // inputs, inputs, math.prod(padded[2:])
