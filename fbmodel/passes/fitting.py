"""Round a matrix to blocks so that its products change little, rather than so that its numbers do.

A few directions hold most of a layer's input, and an error along them costs far more than any other. So the
blocks of a row are rounded in turn, and each first makes up for what the earlier ones got wrong along those
directions. This is GPTQ's error feedback, over a covariance that is a diagonal plus a matrix of low rank.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from fbmodel.ir.dtypes import DType
from fbmodel.ir.scaled_blocks import BITS, joined
from fbmodel.ir.tensors import StreamedTensor
from fbmodel.passes.pieces import Floats, Rows
from fbmodel.passes.rounding import GROUP
from fbmodel.storage import Bytes
from fbmodel.storage.system import allowed_cores

_DIRECTIONS, _FEWEST_SAMPLES, _MOST_SAMPLES = 16, 32, 256
# A sample counts as at most so many usual ones for each column. To spare a token with huge numbers its error,
# the feedback would otherwise move the weights by any amount, and ruin the products of all other tokens.
_MOST_ENERGY_A_COLUMN = 4
# The scales that are tried put a block's farthest number so many steps beyond the lowest code.
_OVERSHOOTS = np.linspace(-0.9, 1.0, 6, dtype=np.float32)[:, None, None]
# With more rows at a time the search leaves the cache, and with fewer it spends its time in Python.
_MOST_ROWS, _MOST_NUMBERS, _MOST_THREADS = 512, 1 << 22, 4
_LARGEST_SCALE = float(np.finfo(np.float16).max)


class Spread(NamedTuple):
    """The second moments of a product's input, as `diag(own) + directions.T @ directions`."""

    own: Floats
    directions: Floats


def spread_of(samples: Floats) -> Spread | None:
    """From one input in each row. None if they tell too little."""
    x = samples[:: -(-len(samples) // _MOST_SAMPLES) or 1].astype(np.float64)
    energies = np.square(x).sum(axis=1)
    if len(x) < _FEWEST_SAMPLES or not np.isfinite(energies).all() or not np.median(energies):
        return None
    most = _MOST_ENERGY_A_COLUMN * x.shape[1]
    squares = np.square(x := x / np.sqrt(np.maximum(np.median(energies), energies / most))[:, None])
    directions = np.linalg.eigh(x @ x.T)[1][:, -_DIRECTIONS:].T @ x
    rest = np.maximum(squares.sum(axis=0) - np.square(directions).sum(axis=0), 0)
    # Real inputs are not these, so each column also counts by itself. That leaves out the few tokens with
    # huge numbers, which the directions cover.
    usual = (2 / np.maximum(squares.sum(axis=1), 2)) @ squares
    own = rest + 2 * usual + 0.7 * max(float(np.median(usual)), usual.mean() / 20)
    return Spread(own.astype(np.float32), directions.astype(np.float32))


def fitted(matrix: Rows, dtype: DType, spread: Spread | None) -> StreamedTensor:
    """Without a `spread`, all columns count alike."""
    columns = matrix.columns

    def pieces() -> Iterator[Bytes]:
        steps = _steps(spread or Spread(np.ones(columns, np.float32), np.zeros((0, columns), np.float32)))
        slabs = matrix.slabs(min(_MOST_ROWS * columns, _MOST_NUMBERS))
        return _in_parallel(functools.partial(_blocks, steps, dtype), slabs)

    return StreamedTensor(dtype, matrix.shape, pieces)


class _Step(NamedTuple):
    """For one block of each row.

    `directions` gives the drift that its errors add, and `remedy` the change to it that best undoes a drift.
    `costs` are those of an error in each column, once the later blocks have done what they can about it.
    """

    block: int
    directions: Floats
    remedy: Floats
    costs: Floats


def _steps(spread: Spread) -> list[_Step]:
    """The blocks that matter most come first, since they leave the most others to make up for them."""
    own, directions = (part.astype(np.float64) for part in spread)
    weights = (own + np.square(directions).sum(axis=0)).reshape(-1, GROUP).sum(axis=1)
    # From the last step backwards: a drift d that reaches the steps so far costs d @ price @ d.
    price, steps = np.eye(len(directions)), []
    for block in np.argsort(weights, kind="stable").tolist():
        part = directions[:, (columns := slice(block * GROUP, (block + 1) * GROUP))]
        priced = price @ part
        costs = np.diag(own[columns]) + part.T @ priced
        remedy = np.linalg.solve(costs, priced.T)
        price = price - priced @ remedy
        relative = costs.diagonal() / costs.diagonal().max()
        steps.append(_Step(block, *(array.astype(np.float32) for array in (part, remedy, relative))))
    return steps[::-1]


def _blocks(steps: list[_Step], dtype: DType, slab: Floats) -> Bytes:
    codes = np.empty((len(slab), len(steps), GROUP), np.int8)
    scales = np.empty((len(slab), len(steps)), np.float16)
    drift = np.zeros((len(steps[0].directions), len(slab)), np.float32)
    with np.errstate(all="ignore"):
        for block, directions, remedy, costs in steps:
            # numpy is quick only along a long last axis.
            numbers = np.ascontiguousarray(slab[:, block * GROUP : (block + 1) * GROUP].T)
            whole, scale = _searched(numbers - remedy @ drift, costs, 1 << BITS[dtype] - 1)
            drift += directions @ (whole * scale - numbers)
            codes[:, block], scales[:, block] = whole.T, scale
    return joined(codes.reshape(-1, GROUP), scales.reshape(-1), dtype)


def _searched(numbers: Floats, costs: Floats, middle: int) -> tuple[Floats, Floats]:
    """For each column of `numbers`, the codes and the scale whose errors cost least among those tried."""
    highest, lowest = numbers.max(axis=0), numbers.min(axis=0)
    tried = _over(numbers, np.where(highest > -lowest, highest, lowest)) * (-middle - _OVERSHOOTS)
    np.rint(tried, out=tried).clip(-middle, middle - 1, out=tried)
    # Given its codes, a block's best scale is that of least squares.
    overlaps = np.einsum("tcr,cr->tr", tried, numbers * costs[:, None])
    scales = _over(overlaps, costs @ np.square(tried, out=tried))
    best = scales[(scales * overlaps).argmax(axis=0), np.arange(numbers.shape[1])]
    scale = best.clip(-_LARGEST_SCALE, _LARGEST_SCALE).astype(np.float16).astype(np.float32)
    return np.rint(_over(numbers, scale)).clip(-middle, middle - 1), scale


def _over(numbers: Floats, divisors: Floats) -> Floats:
    """Zero where the divisor is."""
    return (numbers / np.where(divisors == 0, np.inf, divisors)).astype(np.float32, copy=False)


def _in_parallel(work: Callable[[Floats], Bytes], slabs: Iterator[Floats]) -> Iterator[Bytes]:
    """In order. The slabs are read in the caller's thread, which holds their files, and only a few ahead."""
    threads, under_way = min(allowed_cores(), _MOST_THREADS), deque[Future[Bytes]]()
    with ThreadPoolExecutor(threads) as pool:
        for slab in slabs:
            under_way.append(pool.submit(work, slab))
            if len(under_way) > threads:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
