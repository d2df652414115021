"""The constants of the format. A test holds them against the gguf package, which the core does not need."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fbmodel.ir.dtypes import GGUF_CODE_BASE, DType
from fbmodel.options import MAX_ALIGNMENT

MAGIC = b"GGUF"
VERSION = 3
ARCHITECTURE_KEY = "general.architecture"
ALIGNMENT_KEY = "general.alignment"
ALIGNMENT_RULE = f"{ALIGNMENT_KEY} must be an integer and a power of two, at most 2**30"

STRING = 8
ARRAY = 9
NUMBER_TYPES: dict[int, np.dtype[Any]] = {
    0: np.dtype("u1"),
    1: np.dtype("i1"),
    2: np.dtype("u2"),
    3: np.dtype("i2"),
    4: np.dtype("u4"),
    5: np.dtype("i4"),
    6: np.dtype("f4"),
    7: np.dtype("?"),
    10: np.dtype("u8"),
    11: np.dtype("i8"),
    12: np.dtype("f8"),
}
TENSOR_TYPES = {
    0: DType.FLOAT32,
    1: DType.FLOAT16,
    24: DType.INT8,
    25: DType.INT16,
    26: DType.INT32,
    27: DType.INT64,
    28: DType.FLOAT64,
    30: DType.BFLOAT16,
} | {dtype.value - GGUF_CODE_BASE: dtype for dtype in DType if dtype.value // GGUF_CODE_BASE == 1}
TENSOR_CODES = {dtype: code for code, dtype in TENSOR_TYPES.items()}
TENSOR_CODES[DType.Q8_1_F16] = TENSOR_CODES[DType.Q8_1]


def alignment_of(metadata: Mapping[str, Any]) -> int | None:
    """The alignment of tensor data, or None if the metadata breaks `ALIGNMENT_RULE`."""
    value = metadata.get(ALIGNMENT_KEY, 32)
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        return None
    alignment = int(value)
    return alignment if 0 < alignment <= MAX_ALIGNMENT and alignment.bit_count() == 1 else None
