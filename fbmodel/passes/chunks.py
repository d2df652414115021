"""Read and convert a tensor's values a chunk at a time, so that memory does not grow with the tensor."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.interop.external import is_large
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import (
    AnyTensor,
    PackedTensor,
    StreamedTensor,
    info_of,
    resolve,
    slabs_of,
    to_array,
)

Floats = NDArray[np.float32]
# So many float32 numbers, and a few arrays computed from them, stay in a core's cache.
_SLAB_NUMBERS = 1 << 16


class _Converted(StreamedTensor):
    __slots__ = ("source",)

    def __init__(self, source: AnyTensor, dtype: DType) -> None:
        super().__init__(dtype, source.shape, lambda: (_as(chunk, dtype) for chunk in value_chunks(source)))
        self.source = source


def converted(tensor: AnyTensor, dtype: DType) -> AnyTensor:
    """In another floating-point type. Unless it is small, nothing is computed until it is read."""
    return _Converted(tensor, dtype) if is_large(tensor) else _as(to_array(tensor), dtype)


def _as(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return values.astype(dtype.numpy)


def origin_of(tensor: AnyTensor) -> AnyTensor:
    """The tensor that `converted` widened to make this one, which has the same values. Or else this one."""
    return tensor.source if isinstance(tensor, _Converted) and tensor.dtype is DType.FLOAT32 else tensor


def with_origin(tensor: AnyTensor, origin: AnyTensor) -> AnyTensor:
    """`tensor`, over a copy of its origin."""
    return origin if origin_of(tensor) is tensor else _Converted(origin, DType.FLOAT32)


def value_chunks(tensor: AnyTensor) -> Iterator[NDArray[Any]]:
    """Arrays that hold the values of a tensor that is not packed, in C order."""
    return tensor.chunks() if isinstance(tensor, StreamedTensor) else slabs_of(to_array(tensor))


class Rows(NamedTuple):
    """A matrix whose rows lie along `axis` of `tensor`."""

    tensor: AnyTensor
    axis: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.tensor.shape[self.axis], self.columns

    @property
    def columns(self) -> int:
        return self.tensor.shape[1 - self.axis]

    def slabs(self, numbers: int = _SLAB_NUMBERS) -> Iterator[Floats]:
        """Whole rows as float32, about so many numbers at a time."""
        if isinstance(tensor := self.tensor, _Converted):
            for slab in Rows(tensor.source, self.axis).slabs(numbers):
                yield slab if tensor.dtype is DType.FLOAT32 else _as(slab, tensor.dtype).astype(np.float32)
            return
        stored, step = resolve(tensor), max(numbers // self.columns, 1)
        if isinstance(stored, PackedTensor):
            yield from self._unpacked(stored, step)
            return
        for start in range(0, self.shape[0], step):
            part = np.moveaxis(stored, self.axis, 0)[start : start + step]
            # Transposing a compact copy is quicker than gathering from far apart.
            yield np.ascontiguousarray(to_array(part).astype(np.float32, copy=False))

    def _unpacked(self, stored: PackedTensor, step: int) -> Iterator[Floats]:
        dtype, (height, width), _ = info_of(stored)
        blocks = stored.data.reshape(height, width // dtype.block_size, -1)
        if self.axis == 0:
            for start in range(0, height, step):
                part = blocks[start : start + step]
                yield PackedTensor(dtype, (len(part), width), part).unpack()
        else:
            for column in range(blocks.shape[1]):
                part = to_array(blocks[:, column])
                yield np.ascontiguousarray(PackedTensor(dtype, (height, dtype.block_size), part).unpack().T)
