"""Value types to and from ONNX's TypeProto."""

from typing import TYPE_CHECKING, Any

from fbmodel.errors import UnsupportedFormatError, ValidationError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.types import Dim, MapType, OpaqueType, OptionalType, SequenceType, TensorType, ValueType

if TYPE_CHECKING:
    import onnx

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


def dtype_to_onnx(dtype: DType | None) -> int:
    if dtype is not None and dtype.onnx is None:
        raise ValidationError(f"ONNX has no element type for {dtype}; unpack the tensor first")
    return 0 if dtype is None else dtype.value


def type_from_proto(proto: "onnx.TypeProto") -> ValueType | None:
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


def fill_type(proto: "onnx.TypeProto", of: ValueType | None) -> None:
    """A message that says the same already is left, since it may carry denotations too."""
    if type_from_proto(proto) == of:
        return
    proto.Clear()
    if isinstance(of, TensorType):
        tensor = proto.sparse_tensor_type if of.sparse else proto.tensor_type
        tensor.elem_type = dtype_to_onnx(of.dtype)
        if of.shape is not None:
            tensor.shape.SetInParent()
            for dim in of.shape:
                tensor.shape.dim.add(**{"dim_param" if isinstance(dim, str) else "dim_value": dim})
    elif isinstance(of, MapType):
        proto.map_type.key_type = dtype_to_onnx(of.key)
        fill_type(proto.map_type.value_type, of.element)
    elif isinstance(of, OpaqueType):
        proto.opaque_type.domain, proto.opaque_type.name = of.domain, of.name
    elif of is not None:
        wrapper = proto.sequence_type if isinstance(of, SequenceType) else proto.optional_type
        wrapper.SetInParent()
        fill_type(wrapper.elem_type, of.element)


def _optional_dtype(code: int) -> DType | None:
    return dtype_from_onnx(code) if code else None


def _dim(proto: Any) -> Dim:
    kind = proto.WhichOneof("value")
    return kind and (proto.dim_value if kind == "dim_value" else text(proto.dim_param))
