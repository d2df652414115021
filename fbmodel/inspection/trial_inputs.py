"""The inputs of a run: read from files, or made up to fit the graph."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.api import load
from fbmodel.errors import ExecutionError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Value
from fbmodel.ir.tensors import to_array
from fbmodel.ir.types import Dim, TensorType
from fbmodel.options import Limits

Arrays = dict[str, NDArray[Any]]


def read_inputs(arguments: Sequence[str], required: Sequence[Value], limits: Limits) -> Arrays:
    """Each argument is NAME=FILE, a file of named arrays, or a file of one array for the next open input."""
    arrays: Arrays = {}
    unnamed: list[NDArray[Any]] = []
    for argument in arguments:
        name, path = _split(argument)
        with load(path, verify=True, limits=limits) as file:
            found = {key: to_array(file.tensors[key]) for key in file.tensors}
        if name in found or (name and len(found) == 1):
            arrays[name] = found.get(name, next(iter(found.values())))
        elif name:
            raise ExecutionError(f"{path}: holds {list(found)[:10]}, and no array named {name!r}")
        elif len(found) == 1 and path.endswith(".npy") and found.keys().isdisjoint(v.name for v in required):
            unnamed += found.values()
        else:
            arrays |= found
    open_names = [value.name for value in required if value.name not in arrays]
    if len(unnamed) > len(open_names):
        raise ExecutionError(
            f"more .npy files than inputs; the model takes {[value.name for value in required]}"
        )
    return arrays | dict(zip(open_names, unnamed, strict=False))


def _split(argument: str) -> tuple[str, str]:
    name, equals, path = argument.partition("=")
    is_all_path = not equals or "://" in name or os.path.exists(argument)
    return ("", argument) if is_all_path else (name, path)


def generate_inputs(required: Sequence[Value], given: Arrays, sizes: Mapping[str, int], seed: int) -> Arrays:
    """Arrays for the inputs not given. A symbolic size comes from `sizes`, or a given array, or else is 1."""
    symbols = {
        term for value in required for dim in _shape(value) if isinstance(dim, str) for term in _terms(dim)
    }
    symbols |= {dim for value in required for dim in _shape(value) if isinstance(dim, str)}
    if unknown := sizes.keys() - symbols:
        known = sorted(symbol for symbol in symbols if not symbol.isdecimal())
        raise ExecutionError(f"no input has the symbolic size {min(unknown)!r}; there are {known}")
    seen = {
        dim: length
        for value in required
        if value.name in given
        for dim, length in zip(_shape(value), given[value.name].shape, strict=False)
        if isinstance(dim, str)
    }
    random, chosen = np.random.default_rng(seed), seen | dict(sizes)
    return {v.name: _generated(v, chosen, random) for v in required if v.name not in given}


def _shape(value: Value) -> tuple[Dim, ...]:
    return (value.type.shape or ()) if isinstance(value.type, TensorType) else ()


def _terms(symbol: str) -> list[str]:
    """Exporters name a size such as an attention mask's "past_length + length"."""
    return [term.strip() for term in symbol.split("+")]


def _length(dim: Dim, sizes: Mapping[str, int]) -> int:
    if not isinstance(dim, str):
        return 1 if dim is None or dim < 0 else dim
    return sizes.get(dim, sum(int(term) if term.isdecimal() else sizes.get(term, 1) for term in _terms(dim)))


def _generated(value: Value, sizes: Mapping[str, int], random: np.random.Generator) -> NDArray[Any]:
    declared = value.type
    if not isinstance(declared, TensorType) or declared.dtype is None or declared.shape is None:
        raise ExecutionError(
            f"cannot make up the input {value.name!r} of type {declared or 'unknown'}; "
            f"give it with --input {value.name}=FILE"
        )
    shape = [_length(dim, sizes) for dim in declared.shape]
    try:
        return np.asarray(_values(value.name.lower(), declared.dtype, shape, random)).astype(
            declared.dtype.numpy
        )
    except (ValueError, MemoryError) as error:
        raise ExecutionError(f"cannot make up the input {value.name!r} of shape {shape}: {error}") from error


def _values(name: str, dtype: DType, shape: list[int], random: np.random.Generator) -> NDArray[Any]:
    if dtype is DType.STRING:
        return np.full(shape, "text")
    if dtype is DType.BOOL or "mask" in name:
        return np.ones(shape, np.uint8)
    if "int" not in str(dtype):
        return random.standard_normal(shape, np.float32)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).copy()
    if "type" in name or "segment" in name:
        return np.zeros(shape, np.uint8)
    # The only ids that are in every vocabulary.
    return random.integers(0, 2, shape)
