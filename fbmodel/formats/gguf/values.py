"""Encode metadata values with GGUF's types."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.formats.gguf.layout import ARRAY, NUMBER_TYPES, STRING
from fbmodel.ir.tensors import as_bytes

_NUMBER_CODES = {dtype.name: code for code, dtype in NUMBER_TYPES.items()}
_LENGTH = struct.Struct("<Q")


def encode_string(text: str | bytes) -> bytes:
    raw = text.encode() if isinstance(text, str) else text
    return _LENGTH.pack(len(raw)) + raw


def is_nested(kind: int, data: bytes) -> bool:
    return kind == ARRAY and data[0] == ARRAY


def encode_value(value: Any, *, rounds: bool = False) -> tuple[int, bytes] | None:
    """The type code and bytes of a value, or None if it would not read back equal.

    With `rounds`, for a key that llama.cpp reads, Python's floats become the float32 that it insists on.
    """
    if _is_string(value):
        return STRING, encode_string(value)
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "UT":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return _encode_sequence(value, rounds)
    if rounds and type(value) is float:
        value = _narrowed(np.array(value), rounds)
    # llama.cpp insists on uint32 for its counts and sizes.
    array = np.asarray(np.uint32(value) if type(value) is int and 0 <= value < 1 << 32 else value)
    code = _NUMBER_CODES.get(array.dtype.name)
    if code is None or array.ndim > 1:
        return None
    data = as_bytes(array).tobytes()
    return _array(code, array.size, data) if array.ndim else (code, data)


def _encode_sequence(items: list[Any] | tuple[Any, ...], rounds: bool) -> tuple[int, bytes] | None:
    if not items:
        return _array(STRING if isinstance(items, list) else ARRAY, 0, b"")
    if all(map(_is_string, items)):
        return _array(STRING, len(items), b"".join(map(encode_string, items)))
    if all(isinstance(item, list | tuple | np.ndarray) for item in items):
        nested = [found[1] for found in map(encode_value, items) if found and found[0] == ARRAY]
        return _array(ARRAY, len(items), b"".join(nested)) if len(nested) == len(items) else None
    if len(set(map(type, items))) > 1 or not isinstance(items[0], int | float | np.number | np.bool_):
        return None
    array = np.array(items)
    # numpy turns integers that fit no one type into floats.
    if isinstance(items[0], int) and array.dtype.kind == "f":
        return None
    return encode_value(_narrowed(array, rounds) if type(items[0]) in (int, float) else array)


def _narrowed(array: NDArray[Any], rounds: bool) -> NDArray[Any]:
    """llama.cpp reads a list's bytes as int32 or float32, whatever type the file states."""
    if array.dtype.kind not in "if":
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(f"{array.dtype.kind}4")
    is_close = rounds and array.dtype.kind == "f" and np.allclose(narrow, array, 1e-6, 0, equal_nan=True)
    return narrow if is_close or np.array_equal(narrow, array) else array


def _array(item_code: int, count: int, data: bytes) -> tuple[int, bytes]:
    return ARRAY, struct.pack("<IQ", item_code, count) + data


def _is_string(value: Any) -> bool:
    """Bytes count only if they are not UTF-8, for the others would read back as text."""
    if isinstance(value, bytes):
        return value.decode(errors="ignore").encode() != value
    return isinstance(value, str)
