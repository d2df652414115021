"""Make up inputs that fit a graph."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ExecutionError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Value
from fbmodel.ir.types import Dim, TensorType

Arrays = dict[str, NDArray[Any]]


def generate_inputs(
    required: Sequence[Value], given: Arrays, sizes: Mapping[str, int], seed: int, vocabulary: int = 2
) -> Arrays:
    """Arrays for the inputs not given. A symbolic size comes from `sizes`, or a given array, or else is 1.

    Ids are below `vocabulary`. Only 0 and 1 are in every one.
    """
    if unknown := sizes.keys() - (symbols := symbols_of(required)):
        known = sorted(symbols)
        raise ExecutionError(f"no input has the symbolic size {min(unknown)!r}; there are {known}")
    seen = {
        dim: length
        for value in required
        if value.name in given
        for dim, length in zip(_shape(value), given[value.name].shape, strict=False)
        if isinstance(dim, str)
    }
    random, chosen = np.random.default_rng(seed), seen | dict(sizes)
    return {v.name: _generated(v, chosen, random, vocabulary) for v in required if v.name not in given}


def symbols_of(values: Iterable[Value]) -> set[str]:
    """Their symbolic sizes, and the terms of those that are sums."""
    dims = {dim for value in values for dim in _shape(value) if isinstance(dim, str)}
    return dims | {term for dim in dims for term in _terms(dim) if not term.isdecimal()}


def _shape(value: Value) -> tuple[Dim, ...]:
    return (value.type.shape or ()) if isinstance(value.type, TensorType) else ()


def _terms(symbol: str) -> list[str]:
    """Exporters name a size such as an attention mask's "past_length + length"."""
    return [term.strip() for term in symbol.split("+")]


def length_of(dim: Dim, sizes: Mapping[str, int]) -> int:
    if not isinstance(dim, str):
        return 1 if dim is None or dim < 0 else dim
    return sizes.get(dim, sum(int(term) if term.isdecimal() else sizes.get(term, 1) for term in _terms(dim)))


def _generated(
    value: Value, sizes: Mapping[str, int], random: np.random.Generator, vocabulary: int
) -> NDArray[Any]:
    declared = value.type
    if not isinstance(declared, TensorType) or declared.dtype is None or declared.shape is None:
        raise ExecutionError(
            f"cannot make up the input {value.name!r} of type {declared or 'unknown'}; "
            f"give it with --input {value.name}=FILE"
        )
    shape = [length_of(dim, sizes) for dim in declared.shape]
    try:
        return np.asarray(_values(value.name.lower(), declared.dtype, shape, random, vocabulary)).astype(
            declared.dtype.numpy
        )
    except (ValueError, MemoryError) as error:
        raise ExecutionError(f"cannot make up the input {value.name!r} of shape {shape}: {error}") from error


def _values(
    name: str, dtype: DType, shape: list[int], random: np.random.Generator, vocabulary: int
) -> NDArray[Any]:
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
    return random.integers(0, vocabulary, shape)
