"""The protocol's tensors, to and from numpy.

kserve's own conversions send binary data through Python lists, lack BF16, and turn 1.5 into an integer.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from kserve.errors import InvalidInput
from numpy.typing import NDArray

from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Value
from fbmodel.ir.tensors import as_bytes
from fbmodel.ir.types import OptionalType, TensorType

DTYPES = {
    "BOOL": DType.BOOL,
    "UINT8": DType.UINT8,
    "UINT16": DType.UINT16,
    "UINT32": DType.UINT32,
    "UINT64": DType.UINT64,
    "INT8": DType.INT8,
    "INT16": DType.INT16,
    "INT32": DType.INT32,
    "INT64": DType.INT64,
    "FP16": DType.FLOAT16,
    "BF16": DType.BFLOAT16,
    "FP32": DType.FLOAT32,
    "FP64": DType.FLOAT64,
    "BYTES": DType.STRING,
}
_DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
_ELEMENT_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "T": {str, bytes}}
_LENGTH = struct.Struct("<I")

Data = list[Any] | bytes | memoryview


def describe(value: Value) -> dict[str, Any]:
    """A model's input or output as metadata. One that the protocol cannot carry has the type's own name."""
    kind = value.type.element if isinstance(value.type, OptionalType) else value.type
    if not isinstance(kind, TensorType):
        return {"name": value.name, "datatype": str(kind or "unknown"), "shape": [-1]}
    shape = [-1] if kind.shape is None else [dim if isinstance(dim, int) else -1 for dim in kind.shape]
    datatype = _DATATYPES.get(kind.dtype, str(kind.dtype)) if kind.dtype else "unknown"
    return {"name": value.name, "datatype": datatype, "shape": shape}


def decode(name: str, datatype: str, shape: Sequence[int], data: Data) -> NDArray[Any]:
    """An input from a flat or nested list of values, or from raw bytes."""
    try:
        if datatype not in DTYPES:
            raise ValueError(f"the datatype {datatype!r} is not one of {', '.join(DTYPES)}")
        if len(shape) > 64 or min(shape, default=0) < 0:
            raise ValueError(f"{list(shape[:65])} is not a possible shape")
        dtype = DTYPES[datatype]
        flat = _from_values(dtype, data) if isinstance(data, list) else _from_raw(dtype, data)
        if flat.size != math.prod(shape):
            raise ValueError(
                f"the shape {list(shape)} needs {math.prod(shape):,} values, and {flat.size:,} were sent"
            )
        return flat.reshape(shape)
    except (ValueError, OverflowError) as error:
        raise InvalidInput(f"input {name!r}: {error}") from error


def _from_values(dtype: DType, values: list[Any]) -> NDArray[Any]:
    while (found := set(map(type, values))) == {list}:
        values = [value for row in values for value in row]
    if wrong := found - _ELEMENT_TYPES.get(dtype.numpy.kind, {float, int}):
        kinds = " or ".join(sorted("null" if kind is type(None) else kind.__name__ for kind in wrong))
        raise ValueError(f"{_DATATYPES[dtype]} data cannot hold a value of type {kinds}")
    if dtype is DType.STRING:
        return np.array([text if isinstance(text, str) else text.decode() for text in values], object)
    return np.array(values, dtype.numpy) if dtype.is_native else np.array(values, float).astype(dtype.numpy)


def _from_raw(dtype: DType, raw: bytes | memoryview) -> NDArray[Any]:
    if dtype is DType.STRING:
        return _from_values(dtype, _split_strings(raw))
    if len(raw) % dtype.numpy.itemsize:
        raise ValueError(f"{len(raw):,} bytes are not a whole number of {_DATATYPES[dtype]} values")
    if dtype is DType.BOOL:
        return np.frombuffer(raw, np.uint8).astype(bool)
    # The data follows a header of any length, and the engine's kernels need it aligned.
    return np.require(np.frombuffer(raw, dtype.numpy), requirements="A")


def _split_strings(raw: bytes | memoryview) -> list[bytes]:
    strings: list[bytes] = []
    end = 0
    while end < len(raw):
        start = end + _LENGTH.size
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise ValueError(f"string {len(strings)} runs past the end of the data")
        strings.append(bytes(raw[start:end]))
    return strings


def describe_result(name: str, result: object) -> dict[str, Any]:
    if isinstance(result, np.ndarray):
        dtype = DType.STRING if result.dtype == object else DType.of(result.dtype)
        if dtype in _DATATYPES:
            return {"name": name, "datatype": _DATATYPES[dtype], "shape": list(result.shape)}
    what = getattr(result, "dtype", type(result).__name__)
    raise InvalidInput(f"output {name!r} is of type {what}, which the protocol lacks; ask only for others")


def to_raw(array: NDArray[Any]) -> bytes:
    if array.dtype.kind not in "OTU":
        return as_bytes(array).tobytes()
    strings = (text.encode() if isinstance(text, str) else text for text in array.reshape(-1).tolist())
    return b"".join(_LENGTH.pack(len(text)) + text for text in strings)
