"""`interpolate` as gathers, step for step as PyTorch computes it on a CPU, for where Resize will not do.

The exporter decomposes an operator everywhere or nowhere, so it cannot do this for just some of the calls.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from fbmodel.torch.onnx_ops import DOUBLE, FLOAT, INT64, op, scalar

# Up to this sum of a result's height and width, PyTorch has another routine for the nearest modes.
_SMALL_IMAGE = 128


class Axis(NamedTuple):
    """An axis to resize from `length` to `size`. Each is an int if it is fixed, and else a value."""

    number: int
    length: Any
    size: Any
    factor: float | None

    def is_kept(self) -> Any:
        return op.Equal(scalar(self.length, INT64), scalar(self.size, INT64))

    def positions(self, dtype: ir.DataType, offset: float = 0) -> Any:
        whole = op.Range(scalar(0, INT64), scalar(self.size, INT64), scalar(1, INT64))
        return op.Add(op.Cast(whole, to=dtype), scalar(offset, dtype))

    def step(self, dtype: ir.DataType, align_corners: bool = False) -> Any:
        """How far apart the result's samples lie in the input."""
        if self.factor and not align_corners:
            return scalar(1 / self.factor, dtype)
        length, size, one = scalar(self.length, dtype), scalar(self.size, dtype), scalar(1, dtype)
        if not align_corners:
            return op.Div(length, size)
        return op.Where(
            op.Greater(size, one), op.Div(op.Sub(length, one), op.Sub(size, one)), scalar(0, dtype)
        )

    def clamped(self, positions: Any) -> Any:
        last = op.Sub(scalar(self.length, INT64), scalar(1, INT64))
        return op.Clip(op.Cast(positions, to=INT64), scalar(0, INT64), last)


def axes_of(tensor: ir.Value, sizes: Sequence[Any] | None, factors: Sequence[float] | None) -> list[Axis]:
    assert tensor.shape is not None
    axes = []
    for number, fixed in enumerate(tensor.shape[2:], 2):
        length = (
            fixed if isinstance(fixed, int) else op.Squeeze(op.Shape(tensor, start=number, end=number + 1))
        )
        factor = float(factors[number - 2]) if factors else None
        if factor is None:
            assert sizes
            size = sizes[number - 2]
        elif isinstance(length, int):
            size = int(length * factor)
        else:
            size = op.Cast(op.Mul(scalar(length, DOUBLE), scalar(factor, DOUBLE)), to=INT64)
        axes.append(Axis(number, length, size, factor))
    return axes


def nearest_indices(tensor: ir.Value, axes: list[Axis], offset: float) -> list[Any]:
    """`offset` is where in a result's cell the mode looks for its sample."""
    found = []
    for axis in axes:
        source = op.Mul(axis.positions(FLOAT, offset), axis.step(FLOAT))
        if tensor.dtype == DOUBLE or offset:
            general = _general_source(axis, DOUBLE if tensor.dtype == DOUBLE else FLOAT, offset)
            source = op.Where(_is_small_image(axes), source, general) if len(axes) == 2 else general
        if len(axes) == 2 and axis.factor and not offset:
            # The routine for small images ignores the factor if the length stays or doubles.
            ratio = op.Div(scalar(axis.size, DOUBLE), scalar(axis.length, DOUBLE))
            is_plain = op.Or(axis.is_kept(), op.Equal(ratio, scalar(2, DOUBLE)))
            plain = op.Div(axis.positions(FLOAT), op.Cast(ratio, to=FLOAT))
            source = op.Where(op.And(_is_small_image(axes), is_plain), plain, source)
        found.append(axis.clamped(source))
    return found


def _general_source(axis: Axis, dtype: ir.DataType, offset: float) -> Any:
    """The general routine takes the offset off in a fused multiply-add, and then adds it again."""
    product = op.Mul(axis.positions(DOUBLE, offset), op.Cast(axis.step(dtype), to=DOUBLE))
    center = op.Cast(op.Sub(product, scalar(offset, DOUBLE)), to=dtype)
    return op.Cast(op.Add(center, scalar(offset, dtype)), to=FLOAT)


def _is_small_image(axes: list[Axis]) -> Any:
    return op.LessOrEqual(op.Add(*(scalar(axis.size, INT64) for axis in axes)), scalar(_SMALL_IMAGE, INT64))


def gathered(tensor: ir.Value, indices: list[Any]) -> Any:
    for number, index in enumerate(indices, 2):
        tensor = op.Gather(tensor, index, axis=number)
    return tensor


def filtered(tensor: ir.Value, axes: list[Axis], mode: str, align_corners: bool, antialias: bool) -> Any:
    """The linear and cubic modes: along each axis, a weighted sum of the samples around each position."""
    dtype = DOUBLE if tensor.dtype == DOUBLE else FLOAT
    result = op.Cast(tensor, to=dtype)
    for axis in reversed(axes):
        taps, weights = _taps(axis, dtype, mode == "bicubic", align_corners, antialias)
        if later := len(axes) + 1 - axis.number:
            weights = op.Unsqueeze(weights, list(range(2, 2 + later)))
        samples = op.Gather(result, axis.clamped(taps), axis=axis.number)
        result = op.ReduceSum(op.Mul(samples, weights), [axis.number], keepdims=0)
    return op.Cast(result, to=tensor.dtype)


def _taps(
    axis: Axis, dtype: ir.DataType, cubic: bool, align_corners: bool, antialias: bool
) -> tuple[Any, Any]:
    """The samples' positions and their weights, each with a column for every position of the result."""
    zero, one = scalar(0, dtype), scalar(1, dtype)
    step = axis.step(dtype, align_corners)
    if antialias or not cubic:
        step = op.Where(axis.is_kept(), one, step)
    # With antialiasing, `align_corners` changes only the step.
    offset = 0 if align_corners and not antialias else 0.5
    centers = op.Sub(op.Mul(axis.positions(dtype, offset), step), scalar(offset, dtype))
    width = op.Max(step, one) if antialias else one
    reach = op.Ceil(op.Mul(width, scalar(2 if cubic else 1, dtype)))
    around = op.Range(op.Sub(one, reach), op.Add(reach, one), one)
    taps = op.Add(op.Floor(centers), op.Unsqueeze(around, [1]))
    distance = op.Abs(op.Div(op.Sub(taps, centers), width))
    if cubic:
        weights = _cubic(distance, -0.5 if antialias else -0.75, dtype)
    else:
        weights = op.Max(op.Sub(one, distance), zero)
    if antialias:
        is_inside = op.And(op.GreaterOrEqual(taps, zero), op.Less(taps, scalar(axis.length, dtype)))
        weights = op.Where(is_inside, weights, zero)
        weights = op.Div(weights, op.ReduceSum(weights, [0]))
    return taps, weights


def _cubic(distance: Any, a: float, dtype: ir.DataType) -> Any:
    """Keys's cubic filter."""

    def polynomial(*coefficients: float) -> Any:
        total = scalar(coefficients[0], dtype)
        for coefficient in coefficients[1:]:
            total = op.Add(op.Mul(total, distance), scalar(coefficient, dtype))
        return total

    far = op.Where(
        op.Less(distance, scalar(2, dtype)), polynomial(a, -5 * a, 8 * a, -4 * a), scalar(0, dtype)
    )
    return op.Where(op.Less(distance, scalar(1, dtype)), polynomial(a + 2, -a - 3, 0, 1), far)
