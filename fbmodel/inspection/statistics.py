"""The range and spread of a tensor's values, found a chunk at a time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import MissingDependencyError, UnsupportedFormatError
from fbmodel.inspection.distance import chunks
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import Tensor, info_of, to_array

_BINS = 24


class Statistics(NamedTuple):
    """Of the finite values, or None without any. A complex number counts by its magnitude."""

    nans: int
    infinities: int
    least: float | None = None
    greatest: float | None = None
    mean: float | None = None
    deviation: float | None = None
    histogram: tuple[int, ...] = ()


def statistics(tensor: Tensor) -> Statistics | str:
    """Or the reason why there are none."""
    if info_of(tensor).dtype is DType.STRING:
        return "text"
    nans, count, least, greatest = 0, 0, math.inf, -math.inf
    try:
        for values, chunk_nans in _finite(tensor):
            nans, count = nans + chunk_nans, count + values.size
            least, greatest = float(values.min(initial=least)), float(values.max(initial=greatest))
    except MissingDependencyError:
        return "needs the extra [gguf]"
    except UnsupportedFormatError:
        return "cannot be dequantized"
    infinities = math.prod(tensor.shape) - count - nans
    if not count:
        return Statistics(nans, infinities)
    # Scaled to lie between 0 and 1, so that no sum overflows or cancels.
    half_span = greatest / 2 - least / 2
    histogram, total, squares = np.zeros(_BINS + 1, np.int64), 0.0, 0.0
    for values, _ in _finite(tensor):
        scaled = (values / 2 - least / 2) / (half_span or 1)
        histogram += np.bincount((scaled * _BINS).astype(np.intp), minlength=_BINS + 1)
        total, squares = total + float(scaled.sum()), squares + float(np.square(scaled).sum())
    histogram[-2] += histogram[-1]
    share = total / count
    deviation = math.sqrt(max(squares / count - share * share, 0)) * 2 * half_span
    mean = least * (1 - share) + greatest * share
    return Statistics(nans, infinities, least, greatest, mean, deviation, tuple(histogram[:-1].tolist()))


def _finite(tensor: Tensor) -> Iterator[tuple[NDArray[Any], int]]:
    """The finite values of each chunk, and how many were NaN."""
    for chunk in chunks(tensor):
        array = to_array(chunk)
        with np.errstate(all="ignore"):
            values = (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64)
        is_finite = np.isfinite(values)
        yield (values, 0) if is_finite.all() else (values[is_finite], int(np.isnan(values).sum()))
