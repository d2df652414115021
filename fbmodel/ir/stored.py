"""The one place where an extent becomes a tensor: a view if it can be one, and otherwise read on access."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.ir.dtypes import DType
from fbmodel.ir.interleaving import deinterleave, interleave
from fbmodel.ir.tensors import (
    AnyTensor,
    LazyTensor,
    PackedTensor,
    Tensor,
    TensorInfo,
    dtype_of,
    info_of,
    resolve,
    stored_bytes,
    to_array,
)
from fbmodel.storage import Bytes, InputFile
from fbmodel.storage.checking import Check
from fbmodel.storage.extents import Extent, Interleaving
from fbmodel.storage.in_use import checked


class StoredTensor(LazyTensor):
    """A tensor whose bytes have to be fetched, checked or rearranged first."""

    __slots__ = ("_kept", "_verify", "extent")

    def __init__(self, info: TensorInfo, extent: Extent, verify: bool) -> None:
        self.info, self.extent, self._verify = info, extent, verify
        self._kept: list[Tensor] = []

    def stored_data(self) -> Bytes:
        # What comes over a network is always checked. Mapped bytes need it only once.
        is_fetched = self.extent.source.buffer is None
        data = self.extent.read(verify=self._verify or is_fetched)
        self._verify = self._verify and is_fetched
        return data

    def to_read_in_part(self, is_whole: bool) -> Extent | None:
        """Its extent, unless all of it has to be read, or a view of all of it is to be had."""
        extent, source = self.extent, self.extent.source
        if self._kept or is_whole or not source.serves_parts():
            return None
        if source.buffer is None:
            return None if self._verify and extent.checksum else extent
        if source.mode == "cow" or not (extent.layout.interleaving or extent.layout.big_endian):
            return None
        checked(self.stored_data())
        return extent

    def read(self) -> Tensor:
        if self._kept:
            return self._kept[0]
        extent, data = self.extent, self.stored_data()
        tensor = tensor_at(self.info, extent)
        if isinstance(tensor, LazyTensor):
            tensor = _decoded(self.info, extent, checked(data))
            # Keeping every copy would end with the whole model in memory. A writable one has to be kept,
            # or what the caller wrote to it would be gone at the next access.
            if extent.source.mode != "cow":
                return tensor
        # If threads race, all end with the first one's result.
        self._kept.append(tensor)
        return self._kept[0]


class InterleavedTensor(StoredTensor):
    """Each reader gets the same array for as long as any holds it, so that tied weights stay tied."""

    __slots__ = ("_last",)

    def read(self) -> Tensor:
        last = getattr(self, "_last", None)
        array: NDArray[Any] | None = last and last()
        if array is None:
            assert self.extent.layout.interleaving is not None
            array = deinterleave(checked(self.stored_data()), self.shape, self.extent.layout.interleaving)
            array.flags.writeable = self.extent.source.mode == "cow"
            self._last = weakref.ref(array)
            if array.flags.writeable:
                self._kept.append(array)
        return self._kept[0] if self._kept else array


class RawBytes(LazyTensor):
    """The stored bytes of `tensor`, as which the engine takes it in any dtype and at any address."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: AnyTensor) -> None:
        nbytes = info_of(tensor).nbytes
        self.info, self.tensor = TensorInfo(DType.UINT8, (nbytes,), nbytes), tensor

    def read(self) -> Tensor:
        return stored_bytes(self.tensor)


class InterleavedFloats(LazyTensor):
    """The interleaved numbers of `tensor`, in any `shape` that has room for them."""

    __slots__ = ("interleaving", "tensor")

    def __init__(self, tensor: AnyTensor, interleaving: Interleaving, shape: tuple[int, ...]) -> None:
        super().__init__(
            np.float32, shape, lambda: bytes_in_layout(tensor, interleaving).view("<f4").reshape(shape)
        )
        self.tensor, self.interleaving = tensor, interleaving


def bytes_in_layout(tensor: AnyTensor, interleaving: Interleaving | None) -> Bytes:
    """A tensor's bytes interleaved in that way, or else in C order: a view if they are stored that way."""
    if interleaving is None:
        return stored_bytes(tensor)
    if (stored := _stored_interleaved(tensor, interleaving)) is not None:
        return checked(stored)
    return interleave(to_array(tensor), interleaving)


def _stored_interleaved(tensor: AnyTensor, interleaving: Interleaving) -> Bytes | None:
    if (
        isinstance(tensor, InterleavedTensor)
        and tensor.extent.layout.interleaving == interleaving
        and not tensor._kept
    ):
        return tensor.stored_data()
    return None


def aligned_bytes(tensor: AnyTensor, interleaving: Interleaving | None = None) -> Bytes:
    """For the engine. Weights mapped from a format that does not align them have to be copied.

    A copy has been checked. A view has not, so that the caller can check it while the engine starts.
    """
    word_bytes = info_of(tensor).dtype._word_bytes
    if interleaving is not None:
        view = _stored_interleaved(tensor, interleaving)
    else:
        tensor = resolve(tensor.tensor if isinstance(tensor, RawBytes) else tensor)
        view = _stored_view(tensor)
    data = bytes_in_layout(tensor, interleaving) if view is None else view
    return checked(data).copy() if data.ctypes.data % word_bytes else data


def _stored_view(tensor: Tensor) -> Bytes | None:
    if isinstance(tensor, PackedTensor):
        return tensor.data
    is_as_stored = tensor.flags.c_contiguous and tensor.dtype.isnative and not dtype_of(tensor).is_packed
    return tensor.reshape(-1).view(np.uint8) if is_as_stored else None


def check_views(tensors: Iterable[AnyTensor]) -> None:
    """Before they go to another library."""
    # A lazy tensor is checked when it is read.
    views = (t.data if isinstance(t, PackedTensor) else t for t in tensors if not isinstance(t, LazyTensor))
    Check(view for view in views if view.base is not None).finish()


def extent_among(files: Sequence[InputFile], tensor: AnyTensor) -> Extent | None:
    """Where it lies, if it is a view of one of `files`, or is yet to be read from one. Never an empty one."""
    data = tensor.data if isinstance(tensor, PackedTensor) else tensor
    if isinstance(tensor, StoredTensor):
        return tensor.extent if tensor.extent.source in files and tensor.extent.size else None
    if isinstance(data, np.ndarray) and data.size and data.flags.c_contiguous and data.dtype.isnative:
        for file in files:
            if file.buffer is not None and np.may_share_memory(data, file.buffer):
                offset = data.ctypes.data - file.buffer.ctypes.data
                if 0 <= offset <= file.size - data.nbytes:
                    return Extent(file, offset, data.nbytes)
    return None


def tensor_at(info: TensorInfo, extent: Extent, verify: bool = False) -> AnyTensor:
    """With `verify`, a checksum that the extent has is checked when the tensor is first read."""
    source, offset, size, checksum, (strides, big_endian, interleaving) = extent
    if interleaving:
        return InterleavedTensor(info, extent, verify)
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


def byte_swapped(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """A copy of a contiguous array that holds numbers of `dtype`."""
    word_bytes = dtype.block_bits // (16 if dtype.numpy.kind == "c" else 8)
    return array.reshape(-1).view(f"u{word_bytes}").byteswap().view(array.dtype).reshape(array.shape)


def _decoded(info: TensorInfo, extent: Extent, data: Bytes) -> Tensor:
    dtype, shape, _ = info
    if dtype.is_packed:
        return PackedTensor(dtype, shape, data)
    if extent.layout.big_endian:
        data = byte_swapped(data, dtype)
        data.flags.writeable = extent.source.mode == "cow"
    return np.ndarray(shape, dtype.numpy, data, 0, extent.layout.strides)
