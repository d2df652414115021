"""Round one group of each row of a slab at a time, with the best of several scales, and make blocks of them.

`groups` is [groups, 32, rows], since numpy is quick only along a long last axis.
"""

import itertools

import numpy as np

from fbmodel.ir import k_blocks, scaled_blocks
from fbmodel.ir.dtypes import DType
from fbmodel.ir.scaled_blocks import GROUP
from fbmodel.passes.chunks import Floats
from fbmodel.storage import Bytes

# The scales that are tried put a group's farthest number so many steps beyond the lowest code.
_OVERSHOOTS = np.linspace(-0.9, 1.0, 6, dtype=np.float32)[:, None, None]
# With a minimum, each end of the group has its own.
_BELOW, _ABOVE = np.array(list(itertools.product((-0.3, 0.1, 0.5), repeat=2)), np.float32).T[..., None, None]
# Where nearly all of a group's cost is in one code, the fit says little, and leans to the plain scale.
_RIDGE = 0.01
_LARGEST_SCALE, _LEAST_SCALE = float(np.finfo(np.float16).max), 2.0**-24


class ScaledGroups:
    """For the types in which each group is a block with a scale."""

    def __init__(self, groups: Floats, dtype: DType) -> None:
        self._dtype, (count, _, rows) = dtype, groups.shape
        self._codes = np.empty((rows, count, GROUP), np.int8)
        self._scales = np.empty((rows, count), np.float16)

    def round(self, group: int, numbers: Floats, costs: Floats) -> Floats:
        """What is stored for `numbers`. `costs` are those of an error in each of the group's columns."""
        middle = 1 << scaled_blocks.BITS[self._dtype] - 1
        highest, lowest = numbers.max(axis=0), numbers.min(axis=0)
        tried = _over(numbers, np.where(highest > -lowest, highest, lowest)) * (-middle - _OVERSHOOTS)
        np.rint(tried, out=tried).clip(-middle, middle - 1, out=tried)
        # Given its codes, a group's best scale is that of least squares.
        overlaps = np.einsum("tcr,cr->tr", tried, numbers * costs[:, None])
        scales = _over(overlaps, costs @ np.square(tried, out=tried))
        scale = _as_half(scales[(scales * overlaps).argmax(axis=0), np.arange(numbers.shape[1])])
        codes: Floats = np.rint(_over(numbers, scale)).clip(-middle, middle - 1)
        self._codes[:, group], self._scales[:, group] = codes.T, scale
        return codes * scale

    def blocks(self) -> Bytes:
        return scaled_blocks.joined(self._codes.reshape(-1, GROUP), self._scales.reshape(-1), self._dtype)


class GroupsWithMinimums:
    """For the K-quants. A block's two units are fixed first, by its widest and its lowest group."""

    def __init__(self, groups: Floats, dtype: DType) -> None:
        self._dtype, self._top, rows = dtype, (1 << k_blocks.BITS[dtype]) - 1, groups.shape[2]
        blocks = groups.reshape(-1, k_blocks.GROUPS, GROUP, rows)
        highest, lowest = blocks.max(axis=2, initial=0), blocks.min(axis=2, initial=0)
        largest = np.stack([(highest - lowest) / self._top, np.abs(lowest)], axis=1).max(axis=2)
        units = largest / k_blocks.LARGEST_MULTIPLE
        # The last few values of float16 lie so far apart that rounding down would cut much off.
        steps = np.ceil(units / _LEAST_SCALE)
        self._units = _as_half(np.where(steps <= 8, steps * _LEAST_SCALE, units))
        self._codes = np.empty((rows, len(blocks), k_blocks.GROUPS, GROUP), np.uint8)
        self._multiples = np.empty((rows, len(blocks), 2, k_blocks.GROUPS), np.uint8)

    def round(self, group: int, numbers: Floats, costs: Floats) -> Floats:
        block, place = divmod(group, k_blocks.GROUPS)
        lowest, units, costs = numbers.min(axis=0, initial=0), self._units[block], costs / costs.sum()
        width = numbers.max(axis=0, initial=0) - lowest
        tried = _over(numbers - lowest, width) * (self._top + _BELOW + _ABOVE)
        tried -= _BELOW
        np.rint(tried, out=tried).clip(0, self._top, out=tried)
        # Least squares again, from the means of numbers, codes, their products and the codes' squares.
        mean, code = costs @ numbers, costs @ tried
        product = np.einsum("tcr,cr->tr", tried, numbers * costs[:, None])
        square = costs @ np.square(tried, out=tried)
        slope = (product - code * mean + _RIDGE * width / self._top) / (square - code * code + _RIDGE)
        minimums = _multiples(slope * code - mean, units[1]) * units[1]
        scales = _multiples(_over(product + minimums * code, square), units[0]) * units[0]
        errors = scales * (scales * square - 2 * (product + minimums * code)) + minimums * (
            minimums + 2 * mean
        )
        best = errors.argmin(axis=0), np.arange(numbers.shape[1])
        factors = np.stack([scales[best], minimums[best]])
        if (lost := (factors == 0).any(axis=0)).any():
            factors[:, lost] = self._rescued(numbers[:, lost], costs, units[:, lost], factors[:, lost])
        scale, minimum = factors
        codes = self._codes_for(numbers, scale, minimum)
        self._codes[:, block, place] = codes.T
        self._multiples[:, block, :, place] = _multiples(factors, units).T
        return np.asarray(codes * scale - minimum)

    def _rescued(self, numbers: Floats, costs: Floats, units: Floats, factors: Floats) -> Floats:
        """Beside an outlier the units are so coarse that a factor rounds to zero. So try it rounded up."""
        lowest, highest = numbers.min(axis=0, initial=0), numbers.max(axis=0, initial=0)
        tried = [factors]
        for minimum in (np.zeros_like(lowest), _multiples(-lowest, units[1], np.ceil) * units[1]):
            scale = _multiples((highest + minimum) / self._top, units[0], np.ceil) * units[0]
            tried.append(np.stack([scale, minimum]))
        errors = [
            costs @ np.square(self._codes_for(numbers, scale, minimum) * scale - minimum - numbers)
            for scale, minimum in tried
        ]
        return np.asarray(np.choose(np.argmin(errors, axis=0), tried))

    def _codes_for(self, numbers: Floats, scale: Floats, minimum: Floats) -> Floats:
        return np.asarray(np.rint(_over(numbers + minimum, scale)).clip(0, self._top))

    def blocks(self) -> Bytes:
        return k_blocks.joined(
            self._codes.reshape(-1, k_blocks.GROUPS, GROUP),
            self._multiples.reshape(-1, 2, k_blocks.GROUPS),
            np.moveaxis(self._units, 2, 0).reshape(-1, 2).astype(np.float16),
            self._dtype,
        )


def _multiples(numbers: Floats, units: Floats, whole: np.ufunc = np.rint) -> Floats:
    return np.asarray(whole(_over(numbers, units)).clip(0, k_blocks.LARGEST_MULTIPLE))


def _as_half(numbers: Floats) -> Floats:
    return numbers.clip(-_LARGEST_SCALE, _LARGEST_SCALE).astype(np.float16).astype(np.float32)


def _over(numbers: Floats, divisors: Floats) -> Floats:
    """Zero where the divisor is."""
    return (numbers / np.where(divisors == 0, np.inf, divisors)).astype(np.float32, copy=False)
