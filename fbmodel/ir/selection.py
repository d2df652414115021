"""A numpy-style index as one range for each axis."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Selection(NamedTuple):
    """`finish` indexes what `ranges` select, to drop the axes that an integer chose and add those of None."""

    ranges: tuple[range, ...]
    finish: tuple[Any, ...]

    @classmethod
    def of(cls, index: Any, shape: tuple[int, ...]) -> "Selection":
        items = list(index) if isinstance(index, tuple) else [index]
        ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
        given = sum(item is not None and item is not Ellipsis for item in items)
        if len(ellipses) > 1 or given > len(shape):
            raise IndexError(f"too many indices for a tensor of shape {list(shape)}")
        position = ellipses[0] if ellipses else len(items)
        items[position : position + 1] = [slice(None)] * (len(shape) - given)
        ranges, finish = list[range](), list[Any]()
        for item in items:
            if item is not None:
                ranges.append(_along(item, shape[len(ranges)], len(ranges)))
            finish.append(None if item is None else slice(None) if isinstance(item, slice) else 0)
        # The ellipsis keeps a single element an array.
        return cls(tuple(ranges), (*finish, ...))

    def shape(self) -> tuple[int, ...]:
        return self.finished(np.broadcast_to(False, tuple(map(len, self.ranges)))).shape

    def finished(self, selected: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(selected[self.finish])


def cut(array: NDArray[Any], ranges: Iterable[range]) -> NDArray[Any]:
    """A view of `array` with these positions along each axis."""
    index: tuple[Any, ...] = *map(_as_slice, ranges), ...
    return np.asarray(array[index])


def _as_slice(along: range) -> slice:
    if not along:
        return slice(0, 0)
    return slice(along.start, along.stop if along.stop >= 0 else None, along.step)


def _along(item: Any, size: int, axis: int) -> range:
    if isinstance(item, slice):
        along = range(size)[item]
        return along if len(along) > 1 else range(along.start, along.start + len(along))
    if isinstance(item, bool | np.bool_) or not hasattr(item, "__index__") or np.ndim(item):
        raise TypeError(
            f"a slice takes integers, slices, None and ..., not {type(item).__name__}; "
            "index the whole tensor instead"
        )
    if not -size <= (position := operator.index(item)) < size:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {size}")
    return range(position % size, position % size + 1)
