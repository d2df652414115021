"""Value types from ONNX's TypeProto."""

from typing import Any

import onnx

from fbmodel.errors import UnsupportedFormatError, ValidationError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.types import Dim, MapType, OpaqueType, OptionalType, SequenceType, TensorType, ValueType

_DTYPES = {dtype.onnx: dtype for dtype in DType if dtype.onnx}


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string field that is not UTF-8."""
    if isinstance(value, bytes):
        raise ValidationError(f"the name {value[:80]!r} is not UTF-8")
    return value


def dtype_from_onnx(code: int) -> DType:
    if code not in _DTYPES:
        raise UnsupportedFormatError(f"ONNX's element type {code} is unknown to this release")
    return _DTYPES[code]


def type_from_proto(proto: onnx.TypeProto) -> ValueType | None:
    kind = proto.WhichOneof("value")
    content: Any = kind and getattr(proto, kind)
    match kind:
        case "tensor_type" | "sparse_tensor_type":
            shape = tuple(map(_dim, content.shape.dim)) if content.HasField("shape") else None
            return TensorType(_optional_dtype(content.elem_type), shape, kind == "sparse_tensor_type")
        case "sequence_type":
            return SequenceType(type_from_proto(content.elem_type))
        case "optional_type":
            return OptionalType(type_from_proto(content.elem_type))
        case "map_type":
            return MapType(_optional_dtype(content.key_type), type_from_proto(content.value_type))
        case "opaque_type":
            return OpaqueType(text(content.domain), text(content.name))
    return None


def _optional_dtype(code: int) -> DType | None:
    return dtype_from_onnx(code) if code else None


def _dim(proto: Any) -> Dim:
    kind = proto.WhichOneof("value")
    return kind and (proto.dim_value if kind == "dim_value" else text(proto.dim_param))
