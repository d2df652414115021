"""How far apart two tensors of one shape are, a chunk at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import MissingDependencyError, UnsupportedFormatError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import PackedTensor, Tensor, info_of, stored_bytes, to_array

# A multiple of every quantized block, and a whole number of bytes in every packed type.
_CHUNK_ELEMENTS = 1 << 18


class Distance(NamedTuple):
    """How many elements differ, and by how much at most. None stands for what cannot be measured."""

    differing: int | None
    largest: float | None


def distance(first: Tensor, second: Tensor, tolerance: float, advance: Callable[[int], None]) -> Distance:
    """NaN equals NaN, and is infinitely far from any number. `advance` is told the bytes of `first` done."""
    dtypes = info_of(first).dtype, info_of(second).dtype
    if DType.STRING in dtypes:
        advance(info_of(first).nbytes)
        if dtypes[0] is not dtypes[1]:
            return Distance(None, None)
        return Distance(int(np.count_nonzero(to_array(first) != to_array(second))), None)
    differing, largest = 0, 0.0
    for ours, theirs in zip(chunks(first), chunks(second), strict=True):
        advance(info_of(ours).nbytes)
        if dtypes[0] is dtypes[1] and np.array_equal(stored_bytes(ours), stored_bytes(theirs)):
            continue
        try:
            gaps = _gaps(to_array(ours), to_array(theirs))
        except (MissingDependencyError, UnsupportedFormatError):
            # Blocks that cannot be dequantized here are still known to differ.
            return Distance(None, None)
        differing += int(np.count_nonzero(gaps > tolerance))
        largest = max(largest, float(gaps.max()))
    return Distance(differing, largest)


def _gaps(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    kinds = {first.dtype.kind, second.dtype.kind}
    if kinds <= set("iu") and max(first.itemsize, second.itemsize) == 8:
        # float64 would round these, but their difference is exact modulo 2**64.
        ours, theirs = first.astype(np.uint64), second.astype(np.uint64)
        rough = np.abs(first.astype(np.float64) - second.astype(np.float64))
        return np.where(rough < 2.0**63, np.where(first > second, ours - theirs, theirs - ours), rough)
    wide = np.complex128 if "c" in kinds else np.float64
    with np.errstate(all="ignore"):
        first, second = first.astype(wide), second.astype(wide)
        gaps: NDArray[Any] = np.abs(first - second)
    gaps[np.isnan(gaps)] = np.inf
    gaps[(first == second) | (np.isnan(first) & np.isnan(second))] = 0
    return gaps


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    count = math.prod(tensor.shape)
    for start in range(0, count, _CHUNK_ELEMENTS):
        end = min(start + _CHUNK_ELEMENTS, count)
        if isinstance(tensor, PackedTensor):
            data = tensor.data[tensor.dtype.nbytes([start]) : tensor.dtype.nbytes([end])]
            yield PackedTensor(tensor.dtype, [end - start], data)
        else:
            yield (tensor.reshape(-1) if tensor.flags.c_contiguous else tensor.flat)[start:end]
