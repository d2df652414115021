"""Find the arguments for which ONNX's Resize does what PyTorch's `interpolate` does.

PyTorch multiplies a length by a float64 factor. Resize has a float32 one, which the engine multiplies in
float32 and shape inference in float64. The two also round a tie between samples differently, and the engine
copies a tensor whose shape stays, whatever the factors.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fbmodel.torch.interpolate_gathers import Axis
from fbmodel.torch.onnx_ops import DOUBLE, FLOAT, INT64, op, scalar

# A coordinate this close to the border between two samples may be taken to lie on it.
_TIE_MARGIN = 1e-5
# The first whole number that gives less than 1 when it is multiplied by its inverse in float32.
_FIRST_INEXACT_FACTOR = 41


class Target(NamedTuple):
    """What to give Resize, by spatial axis. One of the two is None. An entry is a number, or else a value."""

    sizes: list[Any] | None
    factors: list[Any] | None


def fitted(axes: list[Axis], copies_kept_axes: bool = True) -> Target:
    """A target that gives PyTorch's lengths."""
    sizes = [axis.size for axis in axes]
    given = [axis.factor for axis in axes if axis.factor]
    if not given:
        return Target(sizes, None)
    factors = [_factor(axis, copies_kept_axes) for axis in axes]
    is_whole = all(map(is_fixed, axes)) and all(axis.length * axis.factor == axis.size for axis in axes)
    if is_whole and factors != [float(np.float32(factor)) for factor in given]:
        # Whole sizes mean just what the factors do.
        return Target(sizes, None)
    return Target(None, factors)


def is_fixed(axis: Axis) -> bool:
    return isinstance(axis.length, int) and isinstance(axis.size, int)


def _factor(axis: Axis, copies_kept_axes: bool) -> Any:
    assert axis.factor
    if is_fixed(axis):
        return 1.0 if copies_kept_axes and axis.size == axis.length else _nudged(axis.length, axis.factor)
    if axis.factor.is_integer() or _is_power_of_two(axis.factor):
        return axis.factor
    near = np.float32(axis.factor)
    lower, higher = (scalar(float(near + steps * np.spacing(near)), FLOAT) for steps in (-2, 1))
    most, least = (
        op.Cast(op.Mul(scalar(axis.length, dtype), scalar(float(near), dtype)), to=INT64)
        for dtype in (FLOAT, DOUBLE)
    )
    factor = op.Where(op.Less(least, axis.size), higher, scalar(axis.factor, FLOAT))
    factor = op.Where(op.Greater(most, axis.size), lower, factor)
    return op.Where(axis.is_kept(), scalar(1, FLOAT), factor) if copies_kept_axes else factor


def _is_power_of_two(factor: float) -> bool:
    return math.frexp(factor)[0] == 0.5


def _nudged(length: int, factor: float) -> float:
    """The float32 closest to `factor` that gives PyTorch's output length in both precisions."""
    wanted, scale = int(length * factor), np.float32(factor)
    while int(np.float32(length) * scale) > wanted:
        scale = np.nextafter(scale, np.float32(0))
    while int(length * float(scale)) < wanted:
        scale = np.nextafter(scale, np.float32(np.inf))
    return float(scale)


def may_be_wrongly_copied(axes: list[Axis]) -> bool:
    """Whether the shape can stay although a factor moves the samples."""
    factors = [axis.factor or 0 for axis in axes]
    may_stay = (a.size == a.length if is_fixed(a) else 1 <= f < 2 for a, f in zip(axes, factors, strict=True))
    # From 1.5 on only a length of 1 stays, and that has nowhere to move.
    return all(may_stay) and any(1 < factor < 1.5 for factor in factors)


def changes_shape(axes: list[Axis]) -> Any:
    return op.Not(functools.reduce(op.And, (axis.is_kept() for axis in axes)))


def always_picks_same_samples(axes: list[Axis], target: Target, offset: float) -> bool:
    """For the nearest modes. `offset` is where in a result's cell the mode looks for its sample."""
    scales = target.factors or [None] * len(axes)
    return all(_picks_same_samples(axis, scale, offset) for axis, scale in zip(axes, scales, strict=True))


def _picks_same_samples(axis: Axis, scale: Any, offset: float) -> bool:
    _, length, size, factor = axis
    if not is_fixed(axis):
        if factor is None:
            return False
        # From the middle of a cell a whole factor meets no tie, and a power of two needs no rounding.
        is_whole = factor.is_integer() and (offset > 0 or factor < _FIRST_INEXACT_FACTOR)
        return is_whole or _is_power_of_two(factor)
    step = np.float32(1 / factor if factor else length / size)
    positions = np.arange(size, dtype=np.float32) + np.float32(offset)
    in_resize = positions / np.float32(scale or size / length)
    others = [in_resize, in_resize.astype(np.float64) + _TIE_MARGIN]
    if offset:
        # As PyTorch has it with a fused multiply-add.
        others.append((positions.astype(np.float64) * step - offset).astype(np.float32) + np.float32(offset))
    if size == 2 * length:
        others.append(positions / 2)  # As PyTorch has it for a small image.
    return all(np.array_equal(np.floor(found), np.floor(positions * step)) for found in others)


def picks(axes: list[Axis], target: Target, indices: list[Any]) -> Any:
    """Whether "nearest" finds these samples in Resize, as a value that each run computes."""
    misses = []
    for axis, factor, wanted in zip(axes, target.factors or [None] * len(axes), indices, strict=True):
        scale = op.Div(scalar(axis.size, FLOAT), scalar(axis.length, FLOAT)) if factor is None else factor
        found = axis.clamped(op.Div(axis.positions(FLOAT), scalar(scale, FLOAT)))
        misses.append(op.Abs(op.Sub(found, wanted)))
    return op.Equal(op.ReduceSum(op.Concat(*misses, axis=0), keepdims=0), scalar(0, INT64))
