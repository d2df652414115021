"""The protocol's tensors, to and from numpy."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Value
from fbmodel.ir.tensors import as_bytes, dtype_of
from fbmodel.ir.types import MapType, OptionalType, SequenceType, TensorType
from fbmodel.serving.batching import is_list_of_maps
from fbmodel.serving.server.errors import BadRequest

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
# Python objects take many times the memory of an array, and hold up the event loop while they are made.
VALUES_AT_ONCE = 1 << 16
_LENGTH = struct.Struct("<I")

# Gives an input's values, flat, for its type and shape. It raises `ValueError` if they are not that many.
Reader = Callable[[DType, Sequence[int]], NDArray[Any]]


def describe(value: Value) -> dict[str, Any]:
    """A model's input or output as metadata. One that the protocol cannot carry has the type's own name."""
    kind = value.type.element if isinstance(value.type, OptionalType) else value.type
    match kind:
        case SequenceType(element=MapType(element=TensorType(dtype=DType.FLOAT32))):
            return {"name": value.name, "datatype": "FP32", "shape": [-1, -1]}
    if not isinstance(kind, TensorType):
        return {"name": value.name, "datatype": str(kind or "unknown"), "shape": [-1]}
    shape = [-1] if kind.shape is None else [dim if isinstance(dim, int) else -1 for dim in kind.shape]
    datatype = _DATATYPES.get(kind.dtype, str(kind.dtype)) if kind.dtype else "unknown"
    return {"name": value.name, "datatype": datatype, "shape": shape}


def decode(name: str, datatype: str, shape: Sequence[int], read: Reader) -> NDArray[Any]:
    try:
        if datatype not in DTYPES:
            raise ValueError(f"the datatype {datatype!r} is not one of {', '.join(DTYPES)}")
        if len(shape) > 64 or min(shape, default=0) < 0:
            raise ValueError(f"{list(shape[:65])} is not a possible shape")
        return read(DTYPES[datatype], shape).reshape(shape)
    except (ValueError, OverflowError) as error:
        raise BadRequest(f"input {name!r}: {error}") from error


def check_count(shape: Sequence[int], count: int) -> None:
    if count != math.prod(shape):
        raise ValueError(
            f"the shape {list(shape)} needs {math.prod(shape):,} values, and {count:,} were sent"
        )


def wrong_type(dtype: DType, kinds: str) -> ValueError:
    return ValueError(f"{_DATATYPES[dtype]} data cannot hold a value of type {kinds}")


def as_array(dtype: DType, values: Sequence[Any]) -> NDArray[Any]:
    """numpy alone would make 1.5 an integer, and 70000 a half-precision infinity."""
    if wrong := set(map(type, values)) - _ELEMENT_TYPES.get(dtype.numpy.kind, {float, int}):
        raise wrong_type(dtype, " or ".join(sorted("null" if k is type(None) else k.__name__ for k in wrong)))
    if dtype is DType.STRING:
        return np.array([text if isinstance(text, str) else text.decode() for text in values], object)
    if dtype.numpy.kind in "biu":
        return np.array(values, dtype.numpy)
    with np.errstate(over="ignore", invalid="ignore"):
        array = (
            np.array(values, dtype.numpy) if dtype.is_native else np.array(values, float).astype(dtype.numpy)
        )
    for position in np.isinf(array).nonzero()[0]:
        if not math.isinf(values[position]):
            raise ValueError(f"{values[position]:g} is out of bounds for {_DATATYPES[dtype]}")
    return array


def from_values(values: Sequence[Any], dtype: DType, shape: Sequence[int]) -> NDArray[Any]:
    check_count(shape, len(values))
    if len(values) <= VALUES_AT_ONCE:
        return as_array(dtype, values[:])
    flat = np.empty(len(values), object if dtype is DType.STRING else dtype.numpy)
    for start in range(0, flat.size, VALUES_AT_ONCE):
        flat[start : start + VALUES_AT_ONCE] = as_array(dtype, values[start : start + VALUES_AT_ONCE])
    return flat


def from_raw(raw: bytes | memoryview, dtype: DType, shape: Sequence[int]) -> NDArray[Any]:
    if dtype is DType.STRING:
        return from_values(_split_strings(raw, math.prod(shape)), dtype, shape)
    if len(raw) % dtype.numpy.itemsize:
        raise ValueError(f"{len(raw):,} bytes are not a whole number of {_DATATYPES[dtype]} values")
    check_count(shape, len(raw) // dtype.numpy.itemsize)
    if dtype is DType.BOOL and (largest := np.frombuffer(raw, np.uint8).max(initial=0)) > 1:
        raise ValueError(f"{largest} is out of bounds for BOOL, whose bytes are 0 or 1")
    # The data follows a header of any length, and the engine's operators need it aligned.
    return np.require(np.frombuffer(raw, dtype.numpy), requirements="A")


def _split_strings(raw: bytes | memoryview, count: int) -> list[bytes]:
    if count * _LENGTH.size > len(raw):
        raise ValueError(f"a list of {count:,} strings runs past the end of the data")
    strings: list[bytes] = []
    end = 0
    while end < len(raw):
        if len(strings) == count:
            raise ValueError(f"its shape needs {count:,} values, and more were sent")
        start = end + _LENGTH.size
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise ValueError(f"string {len(strings)} runs past the end of the data")
        strings.append(bytes(raw[start:end]))
    return strings


def as_tensor(name: str, result: Any) -> NDArray[Any]:
    """The scores of a `ZipMap` become a matrix, with the labels in ascending order."""
    if is_list_of_maps(result) and all(type(score) is float for row in result[:1] for score in row.values()):
        labels = sorted(result[0]) if result else []
        if all(row.keys() == result[0].keys() for row in result):
            scores = [[row[label] for label in labels] for row in result]
            return np.array(scores, np.float32).reshape(len(result), len(labels))
    if isinstance(result, np.ndarray) and _dtype(result) in _DATATYPES:
        return result
    what = getattr(result, "dtype", type(result).__name__)
    raise BadRequest(f"output {name!r} is of type {what}, which the protocol lacks; ask only for others")


def describe_result(name: str, array: NDArray[Any]) -> dict[str, Any]:
    return {"name": name, "datatype": _DATATYPES[_dtype(array)], "shape": list(array.shape)}


def _dtype(array: NDArray[Any]) -> DType:
    return DType.STRING if array.dtype == object else dtype_of(array)


def to_raw(array: NDArray[Any]) -> bytes | memoryview:
    if array.dtype.kind not in "OTU":
        return as_bytes(array).data
    strings = (text.encode() if isinstance(text, str) else text for text in array.reshape(-1).tolist())
    return b"".join(_LENGTH.pack(len(text)) + text for text in strings)
