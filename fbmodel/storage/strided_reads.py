"""Read a strided part of an extent from a file that has no buffer, in few requests and few spare bytes."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.storage.extents import Extent

# Fetching a gap of this size takes less time than another request.
NEAR_BYTES = 64 << 10
# The most that one request brings if not all of it is wanted.
MERGED_BYTES = 8 << 20
REQUESTS_AT_ONCE = 8


class _Axis(NamedTuple):
    size: int
    stride: int


class _Request(NamedTuple):
    """The elements along `axes` from `offset` on, which go to `place` in the result."""

    offset: int
    axes: Sequence[_Axis]
    place: tuple[int | slice, ...]


def gather(
    extent: Extent, dtype: np.dtype[Any], strides: Sequence[int], wanted: Sequence[range]
) -> NDArray[Any]:
    """The elements at `wanted`, one range for each axis, of the array that has these strides in `extent`."""
    if not all(wanted):
        return np.empty(tuple(map(len, wanted)), dtype)
    ascending = [along if along.step > 0 else along[::-1] for along in wanted]
    offset = extent.offset + sum(along[0] * stride for along, stride in zip(ascending, strides, strict=True))
    axes = [_Axis(len(along), along.step * stride) for along, stride in zip(ascending, strides, strict=True)]
    order = sorted(range(len(axes)), key=lambda axis: -axes[axis].stride)
    axes = [axes[axis] for axis in order]

    def fetch(request: _Request) -> NDArray[Any]:
        data = extent.source.read(request.offset, _span(request.axes, dtype.itemsize))
        return np.ndarray([a.size for a in request.axes], dtype, data, 0, [a.stride for a in request.axes])

    def fill(request: _Request) -> None:
        result[request.place] = fetch(request)

    requests = list(_requests(_Request(offset, axes, ()), dtype.itemsize))
    if len(requests) == 1 and _is_solid(axes, dtype.itemsize):
        result = fetch(requests[0])
    else:
        result = np.empty([axis.size for axis in axes], dtype)
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            list(pool.map(fill, requests))
    descending = tuple(axis for axis, along in enumerate(wanted) if along.step < 0)
    result = result.transpose(np.argsort(order))
    return np.flip(result, descending) if descending else result


def _requests(whole: _Request, itemsize: int) -> Iterator[_Request]:
    offset, axes, place = whole
    is_near = _widest_gap(axes, itemsize) <= NEAR_BYTES
    if _is_solid(axes, itemsize) or (is_near and _span(axes, itemsize) <= MERGED_BYTES):
        yield whole
        return
    (size, stride), *inner = axes
    rows = MERGED_BYTES // stride if is_near and stride else 0
    if rows > 1:
        for row in range(0, size, rows):
            part = _Axis(min(rows, size - row), stride), *inner
            yield _Request(offset + row * stride, part, (*place, slice(row, row + rows)))
    else:
        for row in range(size):
            yield from _requests(_Request(offset + row * stride, inner, (*place, row)), itemsize)


def _span(axes: Sequence[_Axis], itemsize: int) -> int:
    return itemsize + sum((size - 1) * stride for size, stride in axes)


def _widest_gap(axes: Sequence[_Axis], itemsize: int) -> int:
    gaps = (a.stride - _span(axes[position + 1 :], itemsize) for position, a in enumerate(axes) if a.size > 1)
    return max(gaps, default=0)


def _is_solid(axes: Sequence[_Axis], itemsize: int) -> bool:
    return _widest_gap(axes, itemsize) <= 0
