"""Metadata and attribute values as JSON that keeps their types.

Whatever JSON has no word for is an object with one key, the tag.
"""

import binascii
import math
from typing import Any

import numpy as np

from fbmodel.errors import ValidationError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import PackedTensor, as_tensor, from_bytes, info_of, stored_bytes, to_array
from fbmodel.options import NO_LIMITS, Limits

_PLAIN = frozenset({str, int, bool, type(None)})


def encode_literal(value: Any, limits: Limits = NO_LIMITS) -> bytes:
    import json  # A tenth of the time to import fbmodel, and of no use to a reader of tensors.

    try:
        return json.dumps(_tagged(value, 0, limits), ensure_ascii=False, separators=(",", ":")).encode()
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"the value cannot be stored: {error}") from error


def decode_literal(text: bytes, limits: Limits) -> Any:
    """Raises `ValidationError` for text that `encode_literal` could not have made."""
    import json

    try:
        return _untagged(json.loads(text.decode()), 0, limits)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValidationError(f"not a valid value ({type(error).__name__}: {error})") from error


def _tagged(value: Any, depth: int, limits: Limits) -> Any:
    limits.check("max_depth", depth, "the nesting of a value")
    if isinstance(value, np.ndarray | np.generic):
        tensor = as_tensor(value)
        info = info_of(tensor)
        limits.check("max_rank", len(info.shape), "the rank of an array")
        fields = [str(info.dtype), info.shape, _base64(stored_bytes(tensor))]
        return {"array" if isinstance(value, np.ndarray) else "scalar": fields}
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, bytes):
        return {"bytes": _base64(value)}
    if isinstance(value, list | tuple):
        items = [item if type(item) in _PLAIN else _tagged(item, depth + 1, limits) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise ValidationError("a stored dict needs string keys")
        return {"dict": {key: _tagged(item, depth + 1, limits) for key, item in value.items()}}
    raise ValidationError(
        f"a {type(value).__name__} cannot be stored; use str, bytes, numbers, None, arrays, lists or dicts"
    )


def _untagged(value: Any, depth: int, limits: Limits) -> Any:
    limits.check("max_depth", depth, "the nesting of a value")
    if isinstance(value, list):
        return [item if type(item) in _PLAIN else _untagged(item, depth + 1, limits) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    match tag, content:
        case "dict", dict():
            return {key: _untagged(item, depth + 1, limits) for key, item in content.items()}
        case "tuple", list():
            return tuple(_untagged(content, depth, limits))
        case "bytes", str():
            return binascii.a2b_base64(content, strict_mode=True)
        case "float", "nan" | "inf" | "-inf":
            return float(content)
        case "array" | "scalar", [str(name), list(shape), str(encoded)]:
            limits.check("max_rank", len(shape), "the rank of an array")
            data = np.frombuffer(binascii.a2b_base64(encoded, strict_mode=True), np.uint8)
            tensor = from_bytes(DType[name.upper()], shape, data.copy())
            if isinstance(tensor, PackedTensor) and tensor.dtype.block_size > 1:
                raise ValueError("a value cannot be block-quantized")
            array = to_array(tensor)
            return array if tag == "array" else array.reshape(())[()]
    raise ValueError(f"unknown or malformed tag {tag!r}")


def _base64(data: Any) -> str:
    return binascii.b2a_base64(data, newline=False).decode()
