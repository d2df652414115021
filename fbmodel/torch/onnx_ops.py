"""Record ONNX nodes from inside a translation that the exporter calls."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import evaluator, opset18
from torch.onnx._internal.exporter._building import OpRecorder

# While the exporter translates, these operators take Python numbers and its values, and record nodes.
op: Any = opset18
FLOAT, DOUBLE, INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64


def scalar(number: float | ir.Value, dtype: ir.DataType) -> Any:
    if isinstance(number, ir.Value):
        return op.Cast(number, to=dtype)
    return op.Constant(value=ir.tensor(np.array(number, dtype.numpy())))


def vector(numbers: list[Any], dtype: ir.DataType) -> Any:
    """Resize with `axes` needs to know this vector's length when it is compiled."""
    if not any(isinstance(number, ir.Value) for number in numbers):
        return op.Constant(value=ir.tensor(np.array(numbers, dtype.numpy())))
    return op.Concat(*(op.Reshape(scalar(number, dtype), [1]) for number in numbers), axis=0)


def either(condition: ir.Value, like: ir.Value, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """An If, whose result has the type of `like`."""
    return op.If(
        condition, then_branch=_branch(then, like, "then"), else_branch=_branch(otherwise, like, "else")
    )


def _branch(record: Callable[[], Any], like: ir.Value, name: str) -> ir.Graph:
    recorder: Any = OpRecorder(op, {})  # type: ignore[abstract]
    with evaluator.default_as(recorder):
        result = record()
    result.dtype = like.dtype
    # Left to itself, a graph would number its values as the one around it does.
    for number, node in enumerate(recorder.nodes):
        node.name = node.outputs[0].name = f"{like.name}_{name}_{number}"
    return ir.Graph([], [result], nodes=recorder.nodes, name=name)
