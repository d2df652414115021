"""Round sizes as Python does.

`int(n * 0.7)` can be off by one in the exporter's float32, and so can `-n // 3`, which it rounds toward 0.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from fbmodel.torch.assumptions import with_zero
from fbmodel.torch.onnx_ops import DOUBLE, INT64, op, scalar
from fbmodel.torch.size_ranges import always_holds

_OPERATORS = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.truediv: "Div",
    torch.sym_float: "Identity",
}


def translations() -> dict[Any, Callable[..., Any]]:
    return {
        math.trunc: lambda number: op.Cast(_in_float64(number), to=INT64),
        math.floor: lambda number: op.Cast(op.Floor(_in_float64(number)), to=INT64),
        math.ceil: lambda number: op.Cast(op.Ceil(_in_float64(number)), to=INT64),
        operator.floordiv: _floordiv,
    }


def _floordiv(top: Any, bottom: Any) -> Any:
    if _is_never_negative(top) and _is_never_negative(bottom):
        return op.Div(top, bottom)
    # Mod takes the sign of the divisor, as in Python, and what is left divides evenly.
    return op.Div(op.Sub(top, op.Mod(top, bottom)), bottom)


def _is_never_negative(number: Any) -> bool:
    if not isinstance(number, ir.Value):
        return bool(number >= 0)
    if (origin := _origin(number)) is None or not isinstance(size := origin.meta.get("val"), torch.SymInt):
        return False
    # PyTorch takes an argument that is a number to be a size, but a caller may give any.
    given = (argument.meta.get("val") for argument in origin.graph.find_nodes(op="placeholder"))
    if any(
        isinstance(n, torch.SymInt) and n.node.expr.free_symbols & size.node.expr.free_symbols for n in given
    ):
        return False
    return always_holds(with_zero(size.node.expr) >= 0, {})


def _in_float64(number: Any) -> Any:
    """Computed again from the trace, which has the constants in full."""
    origin = _origin(number)
    if origin is None or origin.target not in _OPERATORS or number.dtype == INT64:
        return scalar(number, DOUBLE)
    operands = dict(_operands(number, origin))
    parts = (operands[part.name] if isinstance(part, torch.fx.Node) else part for part in origin.args)
    return getattr(op, _OPERATORS[origin.target])(*map(_in_float64, parts))


def _operands(value: ir.Value, origin: torch.fx.Node) -> list[tuple[str | None, ir.Value]]:
    """What the translation of `origin` read, by name."""
    if (node := value.producer()) is None or _origin(value) is not origin:
        return [(value.name, value)]
    return [found for read in node.inputs if read is not None for found in _operands(read, origin)]


def _origin(number: Any) -> Any:
    """The node of PyTorch's trace that computed it, if there is one."""
    node = number.producer() if isinstance(number, ir.Value) else None
    return None if node is None else node.meta.get("node")
