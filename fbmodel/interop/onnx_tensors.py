"""Tensors to and from ONNX's TensorProto."""

import math

import numpy as np
import onnx

from fbmodel.errors import ValidationError
from fbmodel.interop.onnx_types import dtype_from_onnx, dtype_to_onnx
from fbmodel.ir import packing
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import AnyTensor, Tensor, from_bytes, info_of, stored_bytes
from fbmodel.storage import Bytes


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


def describe_tensor(proto: onnx.TensorProto, tensor: AnyTensor) -> None:
    info = info_of(tensor)
    proto.data_type = dtype_to_onnx(info.dtype)
    proto.dims[:] = info.shape


def fill_tensor(proto: onnx.TensorProto, tensor: AnyTensor) -> None:
    describe_tensor(proto, tensor)
    if proto.data_type == onnx.TensorProto.STRING:
        proto.string_data[:] = packing.unpack_strings(stored_bytes(tensor), math.prod(proto.dims))
    else:
        proto.raw_data = stored_bytes(tensor).tobytes()


def mark_external(proto: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    proto.data_location = onnx.TensorProto.EXTERNAL
    del proto.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        proto.external_data.add(key=key, value=str(value))
