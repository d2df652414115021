"""GGUF's Q4_0, Q5_0 and Q8_0, in which a number is a signed code times the float16 scale of its block."""

import numpy as np
from numpy.typing import NDArray

from fbmodel.ir.dtypes import DType
from fbmodel.storage import Bytes

Codes = NDArray[np.int8]
# This many numbers of a row share a scale.
GROUP = 32
BITS = {DType.Q4_0: 4, DType.Q5_0: 5, DType.Q8_0: 8}


def joined(codes: Codes, scales: NDArray[np.float16], dtype: DType) -> Bytes:
    """A row of bytes for each row of 32 codes.

    After the scale come Q5_0's fifth bits, and then the low four bits of the codes i and i + 16 in byte i.
    """
    parts = [scales.astype("<f2").reshape(-1, 1).view(np.uint8)]
    if dtype is DType.Q8_0:
        return np.concatenate([*parts, codes.view(np.uint8)], axis=1)
    raised = (codes + _middle(dtype)).view(np.uint8)
    if dtype is DType.Q5_0:
        parts.append(np.packbits(raised >> 4, bitorder="little").reshape(-1, 4))
    return np.concatenate([*parts, raised[:, :16] & 15 | raised[:, 16:] << 4], axis=1)


def codes_of(blocks: Bytes, dtype: DType) -> Codes:
    if dtype is DType.Q8_0:
        return blocks[:, 2:].view(np.int8)
    raised = np.concatenate([blocks[:, -16:] & 15, blocks[:, -16:] >> 4], axis=1)
    if dtype is DType.Q5_0:
        raised |= np.unpackbits(blocks[:, 2:6], axis=1, bitorder="little") << 4
    return raised.view(np.int8) - _middle(dtype)


def scales_of(blocks: Bytes) -> NDArray[np.float32]:
    """As a column."""
    return blocks[:, :2].copy().view("<f2").astype(np.float32)


def _middle(dtype: DType) -> np.int8:
    return np.int8(1 << BITS[dtype] - 1)
