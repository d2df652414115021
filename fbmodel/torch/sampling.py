"""`interpolate` as gathers, step for step as PyTorch decomposes it, for where Resize will not do.

The exporter decomposes an operator everywhere or nowhere, so it cannot do this for just some of the calls.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import opset18

# While the exporter translates, these operators take Python numbers and its values, and record nodes.
op: Any = opset18
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64

Length = int | ir.Value


def nearest_exact(tensor: ir.Value, sizes: Sequence[Length] | None, factors: Sequence[float] | None) -> Any:
    result = tensor
    for position in range(len(sizes or factors or ())):
        length = _length(tensor, 2 + position)
        if sizes:
            size, step = sizes[position], _ratio(length, sizes[position], _FLOAT)
        else:
            assert factors
            size = _scaled_length(length, factors[position])
            step = _ratio(length, _times(length, factors[position]), _FLOAT)
        centers = op.Add(_positions(size, _FLOAT), _constant(0.5, _FLOAT))
        result = op.Gather(result, op.Cast(op.Mul(centers, step), to=_INT64), axis=2 + position)
    return result


def linear(
    tensor: ir.Value, sizes: Sequence[Length] | None, factors: Sequence[float] | None, align_corners: bool
) -> Any:
    dtype = ir.DataType.DOUBLE if tensor.dtype == ir.DataType.DOUBLE else _FLOAT
    length = _length(tensor, 2)
    last = _less_one(length)
    if sizes:
        size, step = sizes[0], _ratio(length, sizes[0], dtype)
    else:
        assert factors
        size, step = _scaled_length(length, factors[0]), _constant(1 / factors[0], dtype)
    if align_corners:
        gaps = max(size - 1, 1) if isinstance(size, int) else op.Max(_less_one(size), 1)
        source = op.Mul(_positions(size, dtype), _ratio(last, gaps, dtype))
    else:
        half = _constant(0.5, dtype)
        source = op.Sub(op.Mul(op.Add(_positions(size, dtype), half), step), half)
        source = op.Max(source, _constant(0, dtype))
    index = op.Cast(source, to=_INT64)
    samples = op.Cast(tensor, to=dtype)
    left, right = (op.Gather(samples, at, axis=2) for at in (index, op.Min(op.Add(index, 1), last)))
    weight = op.Sub(source, op.Cast(index, to=dtype))
    return op.Cast(op.Add(left, op.Mul(op.Sub(right, left), weight)), to=tensor.dtype)


def _length(tensor: ir.Value, axis: int) -> Any:
    assert tensor.shape is not None
    length = tensor.shape[axis]
    return length if isinstance(length, int) else op.Squeeze(op.Shape(tensor, start=axis, end=axis + 1))


def _less_one(length: Length) -> Any:
    return length - 1 if isinstance(length, int) else op.Sub(length, 1)


def _times(length: Length, factor: float) -> Any:
    return length * factor if isinstance(length, int) else op.Mul(_float(length), _constant(factor, _FLOAT))


def _scaled_length(length: Length, factor: float) -> Any:
    scaled = _times(length, factor)
    return int(scaled) if isinstance(scaled, float | int) else op.Cast(scaled, to=_INT64)


def _ratio(top: float | ir.Value, bottom: float | ir.Value, dtype: ir.DataType) -> Any:
    if isinstance(top, ir.Value) or isinstance(bottom, ir.Value):
        return op.Cast(op.Div(_float(top), _float(bottom)), to=dtype)
    return _constant(top / bottom, dtype)


def _positions(size: Length, dtype: ir.DataType) -> Any:
    return op.Cast(op.Range(_constant(0, _INT64), size, 1), to=dtype)


def _float(number: float | ir.Value) -> Any:
    return op.Cast(number, to=_FLOAT) if isinstance(number, ir.Value) else _constant(number, _FLOAT)


def _constant(number: float, dtype: ir.DataType) -> Any:
    return op.Constant(value=ir.tensor(np.array(number, dtype.numpy())))
