"""The one table of element types, and what other libraries call each."""

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fbmodel.errors import ValidationError

# Codes below this are ONNX's. Any other is a multiple of it plus GGUF's number for the block type.
GGUF_CODE_BASE = 256


class DType(enum.Enum):
    """An element type. `value` is its code in a file, and `str()` its name in numpy, torch and ml_dtypes.

    `block_size` is how many elements share a quantization block. It is 1 except for the types of GGUF.
    """

    # code, bits per block, elements per block, safetensors name, GGUF name
    FLOAT32 = 1, 32, 1, "F32", "F32"
    UINT8 = 2, 8, 1, "U8"
    INT8 = 3, 8, 1, "I8", "I8"
    UINT16 = 4, 16, 1, "U16"
    INT16 = 5, 16, 1, "I16", "I16"
    INT32 = 6, 32, 1, "I32", "I32"
    INT64 = 7, 64, 1, "I64", "I64"
    STRING = 8, 0, 1
    BOOL = 9, 8, 1, "BOOL"
    FLOAT16 = 10, 16, 1, "F16", "F16"
    FLOAT64 = 11, 64, 1, "F64", "F64"
    UINT32 = 12, 32, 1, "U32"
    UINT64 = 13, 64, 1, "U64"
    COMPLEX64 = 14, 64, 1, "C64"
    COMPLEX128 = 15, 128, 1
    BFLOAT16 = 16, 16, 1, "BF16", "BF16"
    FLOAT8_E4M3FN = 17, 8, 1, "F8_E4M3"
    FLOAT8_E4M3FNUZ = 18, 8, 1, "F8_E4M3FNUZ"
    FLOAT8_E5M2 = 19, 8, 1, "F8_E5M2"
    FLOAT8_E5M2FNUZ = 20, 8, 1, "F8_E5M2FNUZ"
    UINT4 = 21, 4, 1
    INT4 = 22, 4, 1
    FLOAT4_E2M1FN = 23, 4, 1, "F4"
    FLOAT8_E8M0FNU = 24, 8, 1, "F8_E8M0"
    UINT2 = 25, 2, 1
    INT2 = 26, 2, 1
    FLOAT6_E2M3FN = 27, 6, 1, "F6_E2M3"
    FLOAT6_E3M2FN = 28, 6, 1, "F6_E3M2"
    # Block sizes are repeated from the gguf package, which a test compares, so that the core can size them.
    Q4_0 = 258, 18 * 8, 32
    Q4_1 = 259, 20 * 8, 32
    Q5_0 = 262, 22 * 8, 32
    Q5_1 = 263, 24 * 8, 32
    Q8_0 = 264, 34 * 8, 32
    Q8_1 = 265, 40 * 8, 32
    Q2_K = 266, 84 * 8, 256
    Q3_K = 267, 110 * 8, 256
    Q4_K = 268, 144 * 8, 256
    Q5_K = 269, 176 * 8, 256
    Q6_K = 270, 210 * 8, 256
    Q8_K = 271, 292 * 8, 256
    IQ2_XXS = 272, 66 * 8, 256
    IQ2_XS = 273, 74 * 8, 256
    IQ3_XXS = 274, 98 * 8, 256
    IQ1_S = 275, 50 * 8, 256
    IQ4_NL = 276, 18 * 8, 32
    IQ3_S = 277, 110 * 8, 256
    IQ2_S = 278, 82 * 8, 256
    IQ4_XS = 279, 136 * 8, 256
    IQ1_M = 285, 56 * 8, 256
    TQ1_0 = 290, 54 * 8, 256
    TQ2_0 = 291, 66 * 8, 256
    MXFP4 = 295, 17 * 8, 32
    NVFP4 = 296, 36 * 8, 64
    Q1_0 = 297, 18 * 8, 128
    # The gguf package lacks these. ggml's own Q8_1 has two halves where that package has two floats.
    Q2_0 = 298, 18 * 8, 64
    Q8_1_F16 = 521, 36 * 8, 32, None, "Q8_1"

    _value_: int
    block_bits: int
    block_size: int
    safetensors: str | None
    _gguf: str | None

    # Enum's own hash runs in Python, and dtypes key the tables that every tensor goes through.
    __hash__ = object.__hash__

    def __new__(
        cls, code: int, bits: int = 0, size: int = 1, safetensors: str | None = None, gguf: str | None = None
    ) -> "DType":
        member = object.__new__(cls)
        member._value_ = code
        member.block_bits, member.block_size, member.safetensors, member._gguf = bits, size, safetensors, gguf
        return member

    @classmethod
    def of(cls, dtype: Any) -> "DType":
        """The member for a name such as "float32" or "q4_k", or for anything that `np.dtype` accepts."""
        if isinstance(dtype, cls):
            return dtype
        if isinstance(dtype, str) and dtype.upper() in cls.__members__:
            return cls[dtype.upper()]
        try:
            numpy = np.dtype(dtype) if dtype is not None else None
        except (TypeError, ValueError, SyntaxError):  # numpy parses a name that has commas.
            numpy = None
        if numpy is not None and numpy.kind in "SUT":
            return cls.STRING
        if numpy is None or numpy.name.upper() not in cls.__members__:
            hint = "; give text as np.array(values, dtype='T')" if numpy == np.object_ else ""
            raise ValidationError(f"the dtype {dtype!s} cannot be stored{hint}")
        return cls[numpy.name.upper()]

    @property
    def onnx(self) -> int | None:
        """The `TensorProto.DataType` number, if ONNX has this type."""
        return self._value_ if self._value_ < GGUF_CODE_BASE else None

    @property
    def gguf(self) -> str | None:
        """The `GGMLQuantizationType` name, if GGUF has this type."""
        return self._gguf or (self.name if self.block_size > 1 else None)

    @functools.cached_property
    def is_packed(self) -> bool:
        """Whether numpy cannot view the stored bytes in place."""
        return self.block_size > 1 or self.block_bits < 8

    @property
    def _word_bytes(self) -> int:
        """The size of a stored element, to which it is aligned. What is packed is read as bytes."""
        return 1 if self.is_packed else max(self.block_bits // 8, 1)

    @property
    def is_native(self) -> bool:
        """Whether numpy has this type without ml_dtypes."""
        return self._value_ < DType.BFLOAT16._value_

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The dtype of a view, or of what `PackedTensor.unpack` returns."""
        if self is DType.STRING:
            return np.dtypes.StringDType()
        if self.block_size > 1:
            return np.dtype(np.float32)
        if self.is_native:
            return np.dtype(str(self))
        import ml_dtypes  # Slow to import, so only on first use.

        scalar: type[np.generic] = getattr(ml_dtypes, str(self))
        return np.dtype(scalar)

    def nbytes(self, shape: Sequence[int]) -> int:
        """The stored size of a tensor. For STRING it is that of the offsets, which the text follows."""
        count = math.prod(shape)
        if self is DType.STRING:
            return 8 * (count + 1)
        if self.block_size > 1 and (not shape or shape[-1] % self.block_size):
            raise ValidationError(
                f"a {self} tensor's last dimension must be a multiple of {self.block_size}, "
                f"and its shape is {tuple(shape)}"
            )
        return (count // self.block_size * self.block_bits + 7) // 8

    def __str__(self) -> str:
        return self.name.lower()

    def __repr__(self) -> str:
        return f"DType.{self.name}"
