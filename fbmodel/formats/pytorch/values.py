"""The calls that stand for plain values: bytes, sets, sizes, devices, and numpy's scalars and arrays."""

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from fbmodel.formats.pytorch.unpickling import PERSISTENT, Call, Members, Name, Pairs

_DICTS = {f"collections.{name}" for name in ("OrderedDict", "defaultdict", "Counter")}
_NUMPY = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(scalar|_reconstruct|_frombuffer)")
_NUMPY_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")
_TORCH_CONSTANT = re.compile(r"torch\.(?:(?:q?u?int|b?float|complex|bits)\d\w*|bool|per_\w+)")
_MOST_AXES, _BYTES_PER_PAIR = 32, 16

Spend = Callable[[int], None]


def is_constant(name: Name) -> bool:
    """A dtype or a scheme of quantization."""
    return bool(_TORCH_CONSTANT.fullmatch(name))


def plain(value: Any, spend: Spend) -> Any:
    """What a call stands for, or the value itself. `spend` is told the size of each copy beforehand."""
    if type(value) is not Call or type(value.function) is not Name or type(value.arguments) is not tuple:
        return value
    function, arguments = value.function, value.arguments
    if function in _DICTS:
        return _dict(value, spend)
    match function, arguments:
        case "builtins.set" | "builtins.frozenset", [list(items)] if type(items) is list:
            spend(len(items))
            return Members(items)
        case "torch.Size", [tuple(sizes)]:
            return sizes
        case "builtins.complex", [float(real), float(imaginary)]:
            return np.complex128(complex(real, imaginary))
        case "torch.device", [str(kind)]:
            return str(kind)
        case "torch.device", [str(kind), int(index)] if len(kind) < 64 and 0 <= index < 1 << 16:
            return f"{kind}:{index}"
        case "torch.serialization._get_layout", [str(layout)]:
            return str(layout)
        case _, ["module", Name() as name, *_] if function is PERSISTENT:
            return name
    found = _numpy(match[1], value, spend) if (match := _NUMPY.fullmatch(function)) else _bytes(value, spend)
    return value if found is None else found


def _dict(call: Call, spend: Spend) -> Any:
    match call.arguments:
        case [Pairs() as pairs] if not call.pairs:
            return pairs
        case [list(items)] if not call.pairs and type(items) is list:  # As Python 2 wrote it.
            spend(_BYTES_PER_PAIR * len(items))
            if all(type(item) in (list, tuple) and len(item) == 2 for item in items):
                return Pairs(part for item in items for part in item)
            return call
    return call.pairs or Pairs()


def _bytes(value: Any, spend: Spend, *, may_be_wrapped: bool = True) -> bytes | None:
    """Before protocol 3 there was no opcode for them, and Python 2 wrote them as it wrote text."""
    if type(value) in (bytes, str):
        spend(len(value))
        return value if isinstance(value, bytes) else str.encode(value, "utf-8", "surrogatepass")
    if type(value) is not Call or type(value.function) is not Name or type(value.arguments) is not tuple:
        return None
    match value.function, value.arguments:
        case "builtins.bytes" | "builtins.bytearray", []:
            return b""
        case "_codecs.encode" | "builtins.bytearray", [str(text), "latin1" | "latin-1"]:
            spend(len(text))
            with contextlib.suppress(UnicodeEncodeError):
                return text.encode("latin-1")
        case "builtins.bytearray", [inner] if may_be_wrapped:
            return _bytes(inner, spend, may_be_wrapped=False)
    return None


def _numpy(kind: str, call: Call, spend: Spend) -> Any:
    match kind, call.arguments, call.state if type(call.state) is tuple else None:
        case "scalar", [dtype, data], _:
            array = _array(dtype, raw := _bytes(data, spend), (), "C")
            return _text(dtype, raw) if array is None else array[()]
        case "_frombuffer", [data, dtype, shape, "C" | "F" as order], _:
            return _array(dtype, _bytes(data, spend), shape, order)
        case "_reconstruct", _, [_, shape, dtype, bool(is_fortran), data]:
            return _array(dtype, _bytes(data, spend), shape, "F" if is_fortran else "C")
    return None


def _text(dtype: Any, raw: bytes | None) -> str | bytes | None:
    """A string of numpy's, as `np.unique` makes of labels."""
    if raw is None or type(dtype) is not Call or dtype.function != "numpy.dtype":
        return None
    match dtype.arguments, dtype.state:
        case [str(code), *_], [_, "|", *_] if code.startswith("S"):
            return raw
        case [str(code), *_], [_, "<" | ">" as ends, *_] if code.startswith("U"):
            with contextlib.suppress(UnicodeDecodeError):
                return raw.decode("utf-32-le" if ends == "<" else "utf-32-be")
    return None


def _array(dtype: Any, raw: bytes | None, shape: Any, order: Any) -> Any:
    """Only of numbers. An array of objects is a list in the pickle, and is read as that."""
    if type(dtype) is not Call or dtype.function != "numpy.dtype" or type(shape) is not tuple:
        return None
    if len(shape) > _MOST_AXES or not all(type(size) is int and 0 <= size < 1 << 40 for size in shape):
        return None
    match dtype.arguments, dtype.state:
        case [str(code), *_], [_, "<" | ">" | "|" as ends, *_] if _NUMPY_CODE.fullmatch(code):
            element = np.dtype(ends + code)
            if raw is not None and len(raw) == math.prod(shape) * element.itemsize:
                with contextlib.suppress(ValueError):
                    array = np.frombuffer(raw, element).reshape(shape, order=order)
                    return array.astype(element.newbyteorder("="), copy=False)
    return None
