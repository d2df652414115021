"""Round a matrix to blocks so that its products change little, rather than so that its numbers do.

A few directions hold most of a layer's input, and an error along them costs far more than any other. So the
groups of a row are rounded in turn, and each first makes up for what the earlier ones got wrong along those
directions. This is GPTQ's error feedback, over a covariance that is a diagonal plus a matrix of low rank.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from fbmodel.ir import k_blocks
from fbmodel.ir.dtypes import DType
from fbmodel.ir.scaled_blocks import GROUP
from fbmodel.ir.tensors import StreamedTensor
from fbmodel.passes.chunks import Floats, Rows
from fbmodel.passes.scale_search import GroupsWithMinimums, ScaledGroups
from fbmodel.storage import Bytes
from fbmodel.storage.system import allowed_cores

_DIRECTIONS, _FEWEST_SAMPLES, _MOST_SAMPLES = 32, 32, 512
_ITERATIONS = 4
# A sample counts as at most so many usual ones for each column. To spare a token with huge numbers its error,
# the feedback would otherwise move the weights by any amount, and ruin the products of all other tokens.
_MOST_ENERGY_A_COLUMN = 4
# With more rows at a time the search leaves the cache, and with fewer it spends its time in Python.
_MOST_ROWS, _MOST_NUMBERS, _MOST_THREADS = 1024, 1 << 22, 4


class Covariance(NamedTuple):
    """The second moments of a product's input, as `diag(diagonal) + directions.T @ directions`."""

    diagonal: Floats
    directions: Floats


def covariance_of(samples: Floats) -> Covariance | None:
    """From one input in each row. None if they tell too little."""
    x = samples[:: -(-len(samples) // _MOST_SAMPLES) or 1].astype(np.float64)
    energies = np.square(x).sum(axis=1)
    if len(x) < _FEWEST_SAMPLES or not np.isfinite(energies).all() or not np.median(energies):
        return None
    most = _MOST_ENERGY_A_COLUMN * x.shape[1]
    squares = np.square(x := x / np.sqrt(np.maximum(np.median(energies), energies / most))[:, None])
    # A few rounds of subspace iteration come near enough to the leading eigenvectors, ten times as soon.
    basis = (gram := x @ x.T)[:, np.argsort(gram.diagonal())[-_DIRECTIONS:]]
    for _ in range(_ITERATIONS):
        basis = np.linalg.qr(gram @ basis)[0]
    directions = basis.T @ x
    rest = np.maximum(squares.sum(axis=0) - np.square(directions).sum(axis=0), 0)
    # Real inputs are not these, so each column also counts by itself. That leaves out the few tokens with
    # huge numbers, which the directions cover.
    usual = (2 / np.maximum(squares.sum(axis=1), 2)) @ squares
    own = rest + 2 * usual + 0.7 * max(float(np.median(usual)), usual.mean() / 20)
    return Covariance(own.astype(np.float32), directions.astype(np.float32))


def rounded_with_feedback(matrix: Rows, dtype: DType, covariance: Covariance | None) -> StreamedTensor:
    """Without a `covariance`, all columns count alike."""
    columns = matrix.columns

    def chunks() -> Iterator[Bytes]:
        steps = _steps(
            covariance or Covariance(np.ones(columns, np.float32), np.zeros((0, columns), np.float32))
        )
        slabs = matrix.slabs(min(_MOST_ROWS * columns, _MOST_NUMBERS))
        return _in_parallel(functools.partial(_blocks, steps, dtype), slabs)

    return StreamedTensor(dtype, matrix.shape, chunks)


class _Step(NamedTuple):
    """For one group of each row.

    `directions` gives the drift that its errors add, and `remedy` the change to it that best undoes a drift.
    `costs` are those of an error in each column, once the later groups have done what they can about it.
    """

    group: int
    directions: Floats
    remedy: Floats
    costs: Floats


def _steps(covariance: Covariance) -> list[_Step]:
    """The groups that matter most come first, since they leave the most others to make up for them."""
    own, directions = (part.astype(np.float64) for part in covariance)
    weights = (own + np.square(directions).sum(axis=0)).reshape(-1, GROUP).sum(axis=1)
    # From the last step backwards: a drift d that reaches the steps so far costs d @ price @ d.
    price, steps = np.eye(len(directions)), []
    for group in np.argsort(weights, kind="stable").tolist():
        part = directions[:, (columns := slice(group * GROUP, (group + 1) * GROUP))]
        priced = price @ part
        costs = np.diag(own[columns]) + part.T @ priced
        remedy = np.linalg.solve(costs, priced.T)
        price = price - priced @ remedy
        relative = costs.diagonal() / costs.diagonal().max()
        steps.append(_Step(group, *(array.astype(np.float32) for array in (part, remedy, relative))))
    return steps[::-1]


def _blocks(steps: list[_Step], dtype: DType, slab: Floats) -> Bytes:
    # In two copies, since gathering single numbers from rows that lie far apart is several times slower.
    groups = np.ascontiguousarray(slab.reshape(len(slab), -1, GROUP).swapaxes(0, 1))
    groups = np.ascontiguousarray(groups.swapaxes(1, 2))
    drift = np.zeros((len(steps[0].directions), len(slab)), np.float32)
    with np.errstate(all="ignore"):
        stored = (GroupsWithMinimums if dtype in k_blocks.BITS else ScaledGroups)(groups, dtype)
        for group, directions, remedy, costs in steps:
            drift += directions @ (stored.round(group, groups[group] - remedy @ drift, costs) - groups[group])
    return stored.blocks()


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
