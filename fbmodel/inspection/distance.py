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
    """The figures of a `TensorChange`."""

    differing: int | None = None
    largest: float | None = None
    relative: float | None = None
    nans: tuple[int, int] = (0, 0)
    infinities: tuple[int, int] = (0, 0)


def distance(first: Tensor, second: Tensor, tolerance: float, advance: Callable[[int], None]) -> Distance:
    """NaN equals NaN, and is infinitely far from any number. `advance` is told the bytes of `first` done."""
    dtypes = info_of(first).dtype, info_of(second).dtype
    if DType.STRING in dtypes:
        advance(info_of(first).nbytes)
        is_text = dtypes[0] is dtypes[1]
        return Distance(int(np.count_nonzero(to_array(first) != to_array(second))) if is_text else None)
    pairs = zip(chunks(first), chunks(second), strict=True)
    if dtypes[0] is dtypes[1] and all(np.array_equal(stored_bytes(a), stored_bytes(b)) for a, b in pairs):
        advance(info_of(first).nbytes)
        return Distance(0, 0.0, 0.0)
    differing, largest, gap_norm, norm, counts = 0, 0.0, 0.0, 0.0, np.zeros((2, 2), int)
    for ours, theirs in zip(chunks(first), chunks(second), strict=True):
        advance(info_of(ours).nbytes)
        try:
            arrays = to_array(ours), to_array(theirs)
        except (MissingDependencyError, UnsupportedFormatError):
            # Blocks that cannot be dequantized here are still known to differ.
            return Distance()
        gaps, values = _gaps(*arrays), arrays[0]
        differing += int(np.count_nonzero(gaps > tolerance))
        largest = max(largest, float(gaps.max()))
        if not (are_finite := np.isfinite(values) & np.isfinite(arrays[1])).all():
            counts += [[np.count_nonzero(test(array)) for array in arrays] for test in (np.isnan, np.isinf)]
            gaps, values = gaps[are_finite], values[are_finite]
        gap_norm, norm = math.hypot(gap_norm, _norm(gaps)), math.hypot(norm, _norm(values))
    relative = gap_norm / norm if 0 < norm < math.inf else None
    return Distance(differing, largest, relative, *map(tuple, counts.tolist()))


def _norm(values: NDArray[Any]) -> float:
    with np.errstate(all="ignore"):
        return float(
            np.linalg.norm(values.astype(complex if values.dtype.kind == "c" else float, copy=False))
        )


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
