"""Part of a tensor, without reading the rest."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.interleaving import deinterleave, padded_shape
from fbmodel.ir.selection import Selection, cut
from fbmodel.ir.stored import StoredTensor, byte_swapped
from fbmodel.ir.tensors import (
    AnyTensor,
    PackedTensor,
    Tensor,
    as_bytes,
    as_tensor,
    info_of,
    resolve,
    stored_bytes,
    to_array,
)
from fbmodel.storage import Bytes
from fbmodel.storage.extents import Extent, Interleaving
from fbmodel.storage.strided_reads import gather

_BYTE, _FLOAT = np.dtype(np.uint8), np.dtype("<f4")


class TensorSlice:
    """Index it as an array, with integers, slices, None and `...`. A packed tensor gives a `PackedTensor`.

    A quantized tensor's last axis can be cut only between blocks. A compressed or lazy tensor is read whole
    for each slice. Remote ranges within 64 KiB of each other are fetched together.
    """

    def __init__(self, tensor: AnyTensor) -> None:
        self._tensor = tensor

    @property
    def dtype(self) -> DType:
        """The element type."""
        return info_of(self._tensor).dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor."""
        return info_of(self._tensor).shape

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(to_array(self._tensor), dtype, copy=copy)

    def __getitem__(self, index: Any) -> Tensor:
        tensor, selection = self._tensor, Selection.of(index, self.shape)
        is_whole = tuple(map(len, selection.ranges)) == self.shape
        stored = tensor.to_read_in_part(is_whole) if isinstance(tensor, StoredTensor) else None
        if stored is None:
            tensor = resolve(tensor)
            if isinstance(tensor, PackedTensor):
                return self._packed(tensor.data, selection)
            return selection.finished(cut(tensor, selection.ranges))
        if self.dtype.is_packed:
            return self._packed(stored, selection)
        strides, big_endian, interleaving = stored.layout
        if interleaving:
            part = _from_interleaved(stored, self.shape, interleaving, selection.ranges)
        else:
            part = _elements(stored, self.dtype.numpy, self.shape, selection.ranges, strides)
            part = byte_swapped(part.copy(), self.dtype) if big_endian else part
        part = selection.finished(part)
        part.flags.writeable = False  # Or writing to it would seem to change the model.
        return part

    def _packed(self, stored: Bytes | Extent, selection: Selection) -> Tensor:
        """Cut between whole bytes where it can be, and otherwise through the values."""
        dtype, shape, ranges = self.dtype, self.shape, selection.ranges
        if dtype is not DType.STRING and shape:
            group = dtype.block_size * 8 // math.gcd(dtype.block_bits, 8)
            last, keeps_last_axis = ranges[-1], isinstance(selection.finish[-2], slice)
            if (
                keeps_last_axis
                and last.step == 1
                and not any(n % group for n in (shape[-1], last.start, len(last)))
            ):
                width, start, end = (dtype.nbytes((n,)) for n in (shape[-1], last.start, last.stop))
                data = _elements(stored, _BYTE, (*shape[:-1], width), (*ranges[:-1], range(start, end)))
                return PackedTensor(dtype, selection.shape(), data)
        if dtype.block_size > 1:
            raise ValidationError(
                f"{dtype} is stored in blocks of {dtype.block_size} along the last axis, and can be cut only "
                "between them; unpack() a wider slice"
            )
        values = selection.finished(cut(to_array(self._tensor), ranges))
        return PackedTensor(dtype, values.shape, stored_bytes(as_tensor(values)))

    def __repr__(self) -> str:
        return f"<TensorSlice of {info_of(self._tensor)}>"


def _elements(
    stored: Bytes | Extent,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    ranges: Sequence[range],
    strides: Sequence[int] | None = None,
) -> NDArray[Any]:
    """A view wherever the bytes are at hand."""
    if strides is None:
        strides = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if isinstance(stored, Extent):
        if stored.source.buffer is None:
            return gather(stored, dtype, strides, ranges)
        stored = stored.read(verify=False)
    return cut(np.ndarray(shape, dtype, stored, 0, strides), ranges)


def _from_interleaved(
    stored: Extent, shape: tuple[int, ...], interleaving: Interleaving, ranges: Sequence[range]
) -> NDArray[Any]:
    """Takes the tiles between the first and the last that hold any of it."""
    if not all(ranges):
        return np.empty(tuple(map(len, ranges)), _FLOAT)
    output_lanes, input_lanes, axis = interleaving
    sizes = (input_lanes, output_lanes) if axis else (output_lanes, input_lanes)
    tiles, within = [], []
    for along, size in zip(ranges, sizes, strict=False):
        first, last = sorted((along[0] // size, along[-1] // size))
        tiles.append(range(first, last + 1))
        within.append(range(along.start - first * size, along.stop - first * size, along.step))
    outputs, inputs, *rest = padded_shape(shape, interleaving)
    floats = math.prod(rest) * input_lanes * output_lanes
    grid = outputs // output_lanes, inputs // input_lanes, floats
    data = _elements(stored, _FLOAT, grid, (tiles[axis], tiles[1 - axis], range(floats)))
    covered = len(tiles[0]) * sizes[0], len(tiles[1]) * sizes[1], *rest
    return cut(deinterleave(as_bytes(data), covered, interleaving), (*within, *ranges[2:]))
