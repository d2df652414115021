"""The one place where an extent becomes a tensor: a view if it can be one, and otherwise read on access."""

from collections.abc import Iterable

import numpy as np

from fbmodel.ir.tensors import AnyTensor, LazyTensor, PackedTensor, Tensor, TensorInfo
from fbmodel.storage import Bytes, InputFile
from fbmodel.storage.extents import Extent


class StoredTensor(LazyTensor):
    """A tensor whose bytes have to be fetched, checked or rearranged first."""

    __slots__ = ("_kept", "_verify", "extent")

    def __init__(self, info: TensorInfo, extent: Extent, verify: bool) -> None:
        self.info, self.extent, self._verify = info, extent, verify
        self._kept: list[Tensor] = []

    def read(self) -> Tensor:
        if self._kept:
            return self._kept[0]
        extent = self.extent
        data = extent.read(verify=self._verify)
        tensor = tensor_at(self.info, extent)
        if isinstance(tensor, LazyTensor):
            tensor = _decoded(self.info, extent, data)
            # Keeping every copy would end with the whole model in memory. A writable one has to be kept,
            # or what the caller wrote to it would be gone at the next access.
            if extent.source.mode != "cow":
                return tensor
        # If threads race, all end with the first one's result.
        self._kept.append(tensor)
        return self._kept[0]


def tensor_at(info: TensorInfo, extent: Extent, verify: bool = False) -> AnyTensor:
    """With `verify`, a checksum that the extent has is checked when the tensor is first read."""
    source, offset, size, checksum, (strides, big_endian) = extent
    if source.buffer is None or big_endian or (verify and checksum):
        return StoredTensor(info, extent, verify)
    dtype, shape, _ = info
    if dtype.is_packed:
        return PackedTensor(dtype, shape, source.read(offset, size))
    # Made from the source's own buffer, so that its base is the memmap.
    return np.ndarray(shape, dtype.numpy, source.buffer, offset, strides)


def views_at(source: InputFile, infos: Iterable[TensorInfo], offsets: Iterable[int]) -> list[Tensor]:
    """`tensor_at` for many plain, unchecked extents in a source with a buffer, at a fraction of the cost."""
    buffer, ndarray = source.buffer, np.ndarray
    return [
        PackedTensor(dtype, shape, source.read(offset, size))
        if dtype.is_packed
        else ndarray(shape, dtype.numpy, buffer, offset)
        for (dtype, shape, size), offset in zip(infos, offsets, strict=True)
    ]


def _decoded(info: TensorInfo, extent: Extent, data: Bytes) -> Tensor:
    dtype, shape, _ = info
    if dtype.is_packed:
        return PackedTensor(dtype, shape, data)
    if extent.layout.big_endian:
        word_bytes = dtype.block_bits // (16 if dtype.numpy.kind == "c" else 8)
        data = data.view(f"u{word_bytes}").byteswap().view(np.uint8)
        data.flags.writeable = extent.source.mode == "cow"
    return np.ndarray(shape, dtype.numpy, data, 0, extent.layout.strides)
