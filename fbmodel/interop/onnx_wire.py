"""Tensors and value types in the wire format of ONNX's messages. Needs no onnx."""

import functools
import math

from fbmodel.errors import ValidationError
from fbmodel.interop.onnx_fields import TENSOR
from fbmodel.interop.protobuf import integer_field, integers_field, sized_field, text_field
from fbmodel.ir import packing
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import AnyTensor, TensorInfo, copy_stored_bytes, info_of, stored_bytes
from fbmodel.ir.types import Dim, MapType, OpaqueType, SequenceType, TensorType, ValueType

_FIELDS = TENSOR.numbers
# The choices of a TypeProto.
_TENSOR, _SEQUENCE, _MAP, _OPAQUE, _SPARSE_TENSOR, _OPTIONAL = 1, 4, 5, 7, 8, 9
_EXTERNAL = 1


def inline_tensor(tensor: AnyTensor) -> bytes:
    info = info_of(tensor)
    description = tensor_description(info)
    if info.dtype is not DType.STRING:
        return description + sized_field(_FIELDS["raw_data"], copy_stored_bytes(tensor))
    strings = packing.unpack_strings(stored_bytes(tensor), math.prod(info.shape))
    return description + b"".join([sized_field(_FIELDS["string_data"], string) for string in strings])


def external_tensor(info: TensorInfo, location: str) -> bytes:
    """A tensor that is all of the data at `location`."""
    entries = (
        external_entry("location", location) + _AT_THE_START + external_entry("length", str(info.nbytes))
    )
    return tensor_description(info) + entries + _IS_EXTERNAL


def encoded_type(of: ValueType | None) -> bytes:
    """A TypeProto. The message of each choice has two fields at most, numbered 1 and 2."""
    if of is None:
        return b""
    if isinstance(of, TensorType):
        content = integer_field(1, _dtype_code(of.dtype))
        if of.shape is not None:
            content += sized_field(2, b"".join([sized_field(1, _dimension(dim)) for dim in of.shape]))
        return sized_field(_SPARSE_TENSOR if of.sparse else _TENSOR, content)
    if isinstance(of, MapType):
        return sized_field(_MAP, integer_field(1, _dtype_code(of.key)) + type_field(2, of.element))
    if isinstance(of, OpaqueType):
        return sized_field(_OPAQUE, text_field(1, of.domain) + text_field(2, of.name))
    return sized_field(_SEQUENCE if isinstance(of, SequenceType) else _OPTIONAL, type_field(1, of.element))


def type_field(number: int, of: ValueType | None) -> bytes:
    """An unknown type is an absent field."""
    return b"" if of is None else sized_field(number, encoded_type(of))


def _dtype_code(dtype: DType | None) -> int:
    if dtype is not None and dtype.onnx is None:
        raise ValidationError(f"ONNX has no element type for {dtype}; unpack the tensor first")
    return 0 if dtype is None else dtype.value


def _dimension(dim: Dim) -> bytes:
    if dim is None:
        return b""
    return text_field(2, dim) if isinstance(dim, str) else integer_field(1, dim)


@functools.lru_cache(maxsize=1024)  # A model repeats a few shapes many times.
def tensor_description(info: TensorInfo) -> bytes:
    dims = integers_field(_FIELDS["dims"], info.shape)
    return dims + integer_field(_FIELDS["data_type"], _dtype_code(info.dtype))


def external_entry(key: str, value: str) -> bytes:
    return sized_field(_FIELDS["external_data"], text_field(1, key) + text_field(2, value))


_AT_THE_START = external_entry("offset", "0")
_IS_EXTERNAL = integer_field(_FIELDS["data_location"], _EXTERNAL)
