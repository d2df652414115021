"""Our types for those that ONNX Runtime reports. Imports neither it nor onnx."""

import functools
from typing import TYPE_CHECKING

from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensor_type import TensorType

if TYPE_CHECKING:
    from onnxruntime import NodeArg

    from fbmodel.ir.types import ValueType

# How our operators' names for an unknown size start.
_MADE_UP = "ai.fbmodel.kernels "
_ODD_NAMES = {
    "tensor(float)": DType.FLOAT32,
    "tensor(double)": DType.FLOAT64,
    "tensor(float4e2m1)": DType.FLOAT4_E2M1FN,
    "tensor(float8e8m0)": DType.FLOAT8_E8M0FNU,
    "tensor(float6e2m3)": DType.FLOAT6_E2M3FN,
    "tensor(float6e3m2)": DType.FLOAT6_E3M2FN,
}


@functools.cache
def _engine_names() -> dict[str, DType]:
    return {f"tensor({str(dtype).replace('_', '')})": dtype for dtype in DType} | _ODD_NAMES


def type_from_engine(argument: "NodeArg") -> TensorType | None:
    """For a session's input or output. None if it is no tensor."""
    dtype = _engine_names().get(argument.type.lower())
    # The engine reports a scalar and an unknown rank alike.
    shape = tuple(None if str(dim).startswith(_MADE_UP) else dim for dim in argument.shape)
    return dtype and TensorType(dtype, shape or None)


def is_numeric_tensor(of: "ValueType | None") -> bool:
    return isinstance(of, TensorType) and not of.sparse and of.dtype not in (None, DType.STRING)


def is_plain_tensor(of: "ValueType | None") -> bool:
    """Whether the engine exchanges this type with numpy as an ordinary array."""
    return is_numeric_tensor(of) and of.dtype.is_native  # type: ignore[union-attr]
