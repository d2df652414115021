"""GGUF's Q4_K and Q5_K, in which a number is a code times the scale of its group, less the group's minimum.

A block has eight groups of 32. Their scales and minimums are multiples, of six bits, of two float16 units.
"""

import numpy as np
from numpy.typing import NDArray

from fbmodel.ir.dtypes import DType
from fbmodel.storage import Bytes

BITS = {DType.Q4_K: 4, DType.Q5_K: 5}
GROUPS, LARGEST_MULTIPLE = 8, 63
_GROUP_NUMBERS = np.arange(GROUPS, dtype=np.uint8)[:, None]


def joined(codes: Bytes, multiples: Bytes, units: NDArray[np.float16], dtype: DType) -> Bytes:
    """A row of bytes for each block.

    `codes` is [blocks, 8, 32], `multiples` [blocks, 2, 8] and `units` [blocks, 2], with the scales first.
    """
    first, last = multiples[..., :4], multiples[..., 4:]
    parts = [
        np.ascontiguousarray(units, "<f2").view(np.uint8),
        (first | last >> 4 << 6).reshape(-1, GROUPS),
        last[:, 0] & 15 | last[:, 1] << 4,
    ]
    if dtype is DType.Q5_K:
        parts.append(np.bitwise_or.reduce(codes >> 4 << _GROUP_NUMBERS, axis=1))
    return np.concatenate(
        [*parts, (codes[:, ::2] & 15 | codes[:, 1::2] << 4).reshape(len(codes), -1)], axis=1
    )


def codes_of(blocks: Bytes, dtype: DType) -> Bytes:
    """A row for each group."""
    nibbles = blocks[:, -128:].reshape(len(blocks), 4, 1, -1)
    codes = np.concatenate([nibbles & 15, nibbles >> 4], axis=2).reshape(len(blocks), GROUPS, -1)
    if dtype is DType.Q5_K:
        codes |= (blocks[:, None, 16:48] >> _GROUP_NUMBERS & 1) << 4
    return np.asarray(codes, np.uint8).reshape(len(blocks) * GROUPS, -1)


def factors_of(blocks: Bytes) -> NDArray[np.float32]:
    """A column of the groups' scales, and one of their minimums."""
    first, shared = blocks[:, 4:12].reshape(-1, 2, 4), blocks[:, None, 12:16]
    last = np.concatenate([shared & 15, shared >> 4], axis=1) | first >> 6 << 4
    units = blocks[:, :4].copy().view("<f2").astype(np.float32)
    with np.errstate(all="ignore"):
        factors: NDArray[np.float32] = np.concatenate([first & 63, last], axis=2) * units[..., None]
    return factors.swapaxes(0, 1).reshape(2, -1, 1)
