"""Seeded matrices and products, and what numpy makes of them in float64."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from fbmodel import DType
from fbmodel.ir.scaled_blocks import GROUP
from fbmodel.runtime.kernels.operators import Encoding
from tests.support import optional

FLOATS = {Encoding.FLOAT32: np.float32, Encoding.FLOAT16: np.float16, Encoding.BFLOAT16: ml_dtypes.bfloat16}
INTEGERS = [encoding for encoding in Encoding if encoding not in FLOATS]
OUR_INTEGERS = Encoding.INT8, Encoding.INT4
GGUF_TYPES = [encoding for encoding in INTEGERS if encoding not in OUR_INTEGERS]
# The most that a block's scale multiplies, and the most that its second float16 does if it has one.
RANGES = {
    Encoding.INT8: (128, 0),
    Encoding.INT4: (8, 0),
    Encoding.Q8_0: (128, 0),
    Encoding.Q4_0: (8, 0),
    Encoding.Q4_1: (15, 1),
    Encoding.Q5_0: (16, 0),
    Encoding.Q5_1: (31, 1),
    Encoding.Q4_K: (63 * 15, 63),
    Encoding.Q5_K: (63 * 31, 63),
    Encoding.Q6_K: (128 * 32, 0),
}
NO_BYTES, NO_BIAS = np.empty(0, np.uint8), np.empty(0, np.float32)
# Around every size at which a tile, a panel or a task is likely to end, however they are tuned.
EDGES = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
SIZES = sorted({1, 2, 6, 1057, 2051} | {edge + step for edge in EDGES for step in (-1, 0, 1)})


class Matrix(NamedTuple):
    """`magnitudes` is what errors are relative to: for integers, the most that their block could hold."""

    encoding: Encoding
    data: np.ndarray
    scales: np.ndarray
    values: np.ndarray
    magnitudes: np.ndarray


class Kind(NamedTuple):
    encoding: Encoding
    transposed: bool
    rounded: bool = False

    def __str__(self):
        return self.encoding.name.lower() + "-transposed" * self.transposed + "-rounded" * self.rounded


ROUNDED = [Kind(encoding, True, True) for encoding in INTEGERS]
KINDS = [Kind(encoding, transposed) for encoding in Encoding for transposed in (False, True)] + ROUNDED
# For slow tests. Unless they are rounded, the encodings after Q4_0 share all their code but the widening.
SWEPT = [kind for kind in KINDS if kind.rounded or kind.encoding <= Encoding.Q4_0]
SWEPT += [Kind(Encoding.Q5_1, True), Kind(Encoding.Q6_K, False)]


class Product(NamedTuple):
    """The weight's bytes and its scales are to start `offsets` bytes after an aligned address."""

    kind: Kind
    x: np.ndarray
    weight: Matrix
    bias: np.ndarray = NO_BIAS
    offsets: tuple[int, int] = (0, 0)

    def __str__(self):
        return f"{self.kind} {self.x.shape} @ {self.weight.values.shape}, {self.bias.size=}, {self.offsets=}"


def as_bytes(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def bits_of(encoding):
    return {Encoding.INT8: 8, Encoding.INT4: 4}[encoding]


def block_size(encoding):
    return DType[encoding.name].block_size if encoding in GGUF_TYPES else GROUP


def of_floats(encoding, numbers):
    stored = numbers.astype(FLOATS[encoding])
    with np.errstate(invalid="ignore"):
        values = stored.astype("f8")
    return Matrix(encoding, as_bytes(stored), NO_BYTES, values, abs(values))


@np.errstate(invalid="ignore")
def of_codes(encoding, codes, scales, columns):
    """`scales` is [rows, blocks]. `codes` is uint8 [rows, blocks, n]: a block without its float16s."""
    rows, (most, most_of_second) = len(codes), RANGES[encoding]
    magnitudes = abs(scales) * most
    if encoding in OUR_INTEGERS:
        scales = scales.astype("f4")
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(rows, -1, GROUP)
        values = ((codes if encoding is Encoding.INT8 else nibbles).astype("f4") - most) * scales[..., None]
        data, apart = codes, as_bytes(scales)
    else:
        gguf, halves = optional("gguf"), [scales]
        if most_of_second:
            halves.append(scales * (codes[..., -1] / 128 - 1))
            magnitudes += abs(halves[1]) * most_of_second
        parts = [np.stack(halves, -1).astype("f2").view("u1"), codes]
        data, apart = np.concatenate(parts[:: -1 if encoding is Encoding.Q6_K else 1], -1), NO_BYTES
        values = gguf.dequantize(data.reshape(rows, -1), gguf.GGMLQuantizationType[encoding.name])
    values, magnitudes = values.reshape(rows, -1).astype("f8"), magnitudes.repeat(block_size(encoding), 1)
    return Matrix(encoding, as_bytes(data), apart, values[:, :columns], magnitudes[:, :columns])


def random_codes(rng, encoding, rows, columns):
    """Those that fill up a row's last block are random too, and must count for nothing."""
    shape, (most, most_of_second) = (rows, -(-columns // block_size(encoding))), RANGES[encoding]
    scales = rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape) / most
    if encoding in OUR_INTEGERS:
        size = GROUP * bits_of(encoding) // 8
    else:
        size = DType[encoding.name].block_bits // 8 - (4 if most_of_second else 2)
    return rng.integers(0, 256, (*shape, size), np.uint8), scales


def random_matrix(rng, encoding, rows, columns):
    if encoding in FLOATS:
        return of_floats(encoding, rng.random((rows, columns), "f4") * 2 - 1)
    return of_codes(encoding, *random_codes(rng, encoding, rows, columns), columns)


def _in_steps(x):
    """Each number as a multiple of its group's scale, and that scale."""
    starts = np.arange(0, x.shape[-1], GROUP)
    largest = np.maximum.reduceat(abs(x.astype("f8")), starts, -1)
    scales = largest.repeat(GROUP, -1)[..., : x.shape[-1]] / 127
    return x / np.where(scales, scales, 1), scales


def rounded(x):
    steps, scales = _in_steps(x)
    return np.rint(steps) * scales


def random_input(rng, *shape):
    """None is so near a tie that float32 could round it otherwise than float64."""
    x = (rng.standard_normal(shape) * 10 ** rng.uniform(-1, 1, (*shape[:-1], 1))).astype("f4")
    x[abs(_in_steps(x)[0] % 1 - 0.5) < 0.001] = 0
    return x


def random_product(rng, kind, rows, depth, width):
    weight = random_matrix(rng, kind.encoding, *((width, depth) if kind.transposed else (depth, width)))
    bias = rng.standard_normal(width, "f4") if rng.integers(2) else NO_BIAS
    return Product(kind, random_input(rng, rows, depth), weight, bias, tuple(rng.integers(0, 64, 2).tolist()))


def generator(kind, seed=0):
    return np.random.default_rng([*kind, seed])


def random_products(kind, count, seed):
    """Each axis in turn goes through SIZES, and the others are as large as a quick product allows."""
    rng = generator(kind, seed)
    orders = [rng.permutation(SIZES) for _ in range(3)]
    for index in range(count):
        turn, axis = divmod(index, 3)
        while True:
            sizes = rng.choice(SIZES, 3)
            # Generating text takes few rows, and those have code of their own.
            sizes[0] = rng.integers(1, 7) if rng.integers(2) else sizes[0]
            sizes[axis] = orders[axis][turn % len(SIZES)]
            if sizes.prod() <= 1 << 20 and sizes[1:].prod() <= 1 << 17:
                break
        yield random_product(rng, kind, *sizes.tolist())


@np.errstate(invalid="ignore")
def check(product, y):
    """It is as close as sums in float32 come, and is not finite exactly where numpy's is not."""
    kind, x, weight, bias, _ = product
    x, bias = rounded(x) if kind.rounded else x.astype("f8"), bias if bias.size else 0
    values, magnitudes = (m.T if kind.transposed else m for m in (weight.values, weight.magnitudes))
    expected, tolerance = x @ values + bias, 2e-6 * (abs(x) @ magnitudes + abs(bias))
    assert (y.dtype, y.shape) == (np.float32, expected.shape), str(product)
    is_right = np.where(np.isfinite(expected), abs(y - expected) <= tolerance, ~np.isfinite(y))
    wrong = np.argwhere(~is_right)[:5].tolist()
    assert not wrong, f"{product}: at {wrong}, {y[~is_right][:5]} for {expected[~is_right][:5]}"
