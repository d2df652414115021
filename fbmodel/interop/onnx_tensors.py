"""Tensors to and from ONNX's TensorProto."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from fbmodel.errors import ValidationError
from fbmodel.interop.onnx_types import dtype_from_onnx
from fbmodel.ir import packing
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import AnyTensor, Tensor, copy_stored_bytes, from_bytes
from fbmodel.storage import Bytes

_LEADS_TO_TENSORS = {
    f"{name}Proto"
    for name in ("Graph", "Node", "Attribute", "Function", "TrainingInfo", "SparseTensor", "Tensor")
}


def tensor_from_proto(proto: onnx.TensorProto) -> Tensor:
    """For a tensor whose data is inside the message."""
    dtype = dtype_from_onnx(proto.data_type)
    if dtype is DType.STRING and len(proto.string_data) != math.prod(proto.dims):
        raise ValidationError(f"{len(proto.string_data)} strings do not fill the shape {list(proto.dims)}")
    data = _inline_bytes(proto, dtype)
    data.flags.writeable = False
    return from_bytes(dtype, proto.dims, data)


def _inline_bytes(proto: onnx.TensorProto, dtype: DType) -> Bytes:
    if dtype is DType.STRING:
        return packing.pack_strings(proto.string_data)
    if proto.HasField("raw_data"):
        return np.frombuffer(proto.raw_data, np.uint8)
    field = onnx.helper.tensor_dtype_to_field(proto.data_type)
    if field in ("float_data", "double_data"):
        return np.array(getattr(proto, field), "<f4" if field == "float_data" else "<f8").view(np.uint8)
    # Integer fields hold each element's bits. 2- and 4-bit elements come packed in bytes, and 6-bit ones not.
    values = np.array(getattr(proto, field), np.uint64 if field == "uint64_data" else np.int64)
    data = values.astype(f"<u{dtype._word_bytes}").view(np.uint8)
    return packing.pack_bits(data, 6) if dtype.block_bits == 6 else data


def fill_tensor(proto: onnx.TensorProto, tensor: AnyTensor) -> None:
    """The message describes it already, and it holds no strings."""
    proto.raw_data = copy_stored_bytes(tensor)


def mark_external(proto: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    proto.data_location = onnx.TensorProto.EXTERNAL
    del proto.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        proto.external_data.add(key=key, value=str(value))


def tensors_in(message: Any) -> Iterator[onnx.TensorProto]:
    """At any depth, in the order of the fields."""
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name in _LEADS_TO_TENSORS:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from [inner] if isinstance(inner, onnx.TensorProto) else tensors_in(inner)
