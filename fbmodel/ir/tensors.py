"""The three forms of a tensor: an ndarray, packed bytes, or a promise of either.

Whatever reads values does so through `to_array` or the functions for stored bytes. They check a view
of a loaded file against its checksum.
"""

import functools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import UnsupportedFormatError, ValidationError, require
from fbmodel.ir import k_blocks, packing, scaled_blocks
from fbmodel.ir.dtypes import DType
from fbmodel.ir.narrowing import narrowed
from fbmodel.storage import Bytes
from fbmodel.storage.in_use import checked

# The most that is converted at a time, which bounds the memory that a save takes.
CHUNK_BYTES = 8 << 20


class TensorInfo(NamedTuple):
    """What is known of a tensor without touching its data: its `dtype`, `shape` and stored size `nbytes`."""

    dtype: DType
    shape: tuple[int, ...]
    nbytes: int

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class _DescribedTensor:
    __slots__ = ("__weakref__", "info")
    info: TensorInfo

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self.info.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of its axes, in elements."""
        return self.info.shape

    @property
    def nbytes(self) -> int:
        """The size of its stored bytes."""
        return self.info.nbytes

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.info}>"


class PackedTensor(_DescribedTensor):
    """A tensor that numpy cannot view in place: sub-byte numbers, quantized blocks or strings.

    `data` holds the stored bytes as a flat uint8 array, and `info` is its `TensorInfo`.
    """

    __slots__ = ("data",)

    def __init__(self, dtype: Any, shape: Sequence[int], data: Any) -> None:
        if isinstance(data, np.ndarray):
            self.data: Bytes = data if data.dtype == np.uint8 and data.strides == (1,) else as_bytes(data)
        else:
            self.data = np.frombuffer(data, np.uint8)
        self.info = checked_info(dtype, shape, self.data.size)
        if not self.dtype.is_packed:
            raise ValidationError(f"{self.dtype} is not a packed type; use a numpy array")

    def unpack(self) -> NDArray[Any]:
        """A new array with one element per value. Quantized blocks become float32."""
        checked(self.data)
        count = math.prod(self.shape)
        if self.dtype is DType.STRING:
            strings = packing.unpack_strings(self.data, count)
            try:
                return np.array([text.decode() for text in strings], self.dtype.numpy).reshape(self.shape)
            except UnicodeDecodeError:
                return np.array(strings, object).reshape(self.shape)
        if self.dtype.block_size == 1:
            codes = packing.unpack_bits(self.data, self.dtype.block_bits, count)
            return codes.view(self.dtype.numpy).reshape(self.shape)
        if not count:
            return np.empty(self.shape, np.float32)
        blocks = self.data.reshape(-1, self.dtype.block_bits // 8)
        if self.dtype in scaled_blocks.BITS:
            with np.errstate(all="ignore"):
                numbers = scaled_blocks.codes_of(blocks, self.dtype) * scaled_blocks.scales_of(blocks)
            return numbers.reshape(self.shape)
        if self.dtype in k_blocks.BITS:
            scales, minimums = k_blocks.factors_of(blocks)
            with np.errstate(all="ignore"):
                numbers = k_blocks.codes_of(blocks, self.dtype) * scales - minimums
            return np.asarray(numbers).reshape(self.shape)
        if self.dtype in (DType.Q2_0, DType.Q8_1_F16):
            return packing.scaled_blocks(blocks, is_two_bit=self.dtype is DType.Q2_0).reshape(self.shape)
        if self.dtype is DType.Q1_0:
            return packing.sign_blocks(blocks).reshape(self.shape)
        gguf = require("gguf", "gguf")
        # It takes sixteen rows at a time, so short ones would spend all the time in Python.
        rows = blocks.reshape(len(blocks) // math.gcd(len(blocks), 256), -1)
        try:
            with np.errstate(all="ignore"):
                values: NDArray[Any] = gguf.dequantize(rows, gguf.GGMLQuantizationType[self.dtype.name])
        except NotImplementedError as error:
            raise UnsupportedFormatError(f"the gguf package cannot dequantize {self.dtype}") from error
        return values.reshape(self.shape)


class LazyTensor(_DescribedTensor):
    """A tensor that `read()` produces on each need, so that a model larger than memory can be saved.

    `info` is its `TensorInfo`. Only a string tensor needs `nbytes`, since its shape does not give its size.
    """

    __slots__ = ("_read",)

    def __init__(
        self, dtype: Any, shape: Sequence[int], read: Callable[[], Any], nbytes: int | None = None
    ) -> None:
        self.info = checked_info(dtype, shape, nbytes)
        self._read = read

    def read(self) -> "Tensor":
        """Produce the tensor. Raises `ValidationError` unless it has the declared dtype and shape."""
        tensor = resolve(as_tensor(self._read()))
        if (found := info_of(tensor)) != self.info:
            raise ValidationError(
                f"a lazy tensor declared {self.info} in {self.nbytes:,} bytes "
                f"and produced {found} in {found.nbytes:,}"
            )
        return tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return as_tensor, (self.read(),)


class StreamedTensor(LazyTensor):
    """A tensor that is computed in chunks, so that a save never holds all of it.

    The bytes of the arrays that `chunks()` yields are its stored bytes. Each reader of the whole gets the
    same read-only tensor for as long as any holds it, so that tied weights stay tied.
    """

    __slots__ = ("_last", "chunks")

    def __init__(
        self, dtype: Any, shape: Sequence[int], chunks: Callable[[], Iterator[NDArray[Any]]]
    ) -> None:
        self.info, self.chunks = checked_info(dtype, shape, None), chunks
        self._last: Callable[[], Tensor | None] = lambda: None

    def read(self) -> "Tensor":
        if (tensor := self._last()) is None:
            data, start = np.empty(self.nbytes, np.uint8), 0
            for chunk in map(as_bytes, self.chunks()):
                data[start : start + chunk.size] = chunk
                start += chunk.size
            data.flags.writeable = False
            self._last = weakref.ref(tensor := from_bytes(self.dtype, self.shape, data))
        return tensor


Tensor = NDArray[Any] | PackedTensor
AnyTensor = NDArray[Any] | PackedTensor | LazyTensor


class SparseTensor(NamedTuple):
    """ONNX's coordinate form: `indices` places `values` in a dense tensor of `shape`."""

    values: AnyTensor
    indices: AnyTensor
    shape: tuple[int, ...]


def checked_info(dtype: Any, shape: Sequence[int], nbytes: int | None) -> TensorInfo:
    """Describe stored bytes, raising `ValidationError` unless shape and size agree."""
    element = DType.of(dtype)
    dims = tuple(map(operator.index, shape))
    # An empty tensor hides the other dimensions from a size check, yet numpy multiplies them.
    if min(dims, default=0) < 0 or math.prod(filter(None, dims)) >= 1 << 59:
        raise ValidationError(f"{dims} is not a possible shape")
    needed = element.nbytes(dims)
    if element is DType.STRING:
        if nbytes is None or nbytes < needed:
            raise ValidationError(f"a string tensor of shape {dims} needs nbytes of at least {needed:,}")
        return TensorInfo(element, dims, nbytes)
    if nbytes is not None and nbytes != needed:
        raise ValidationError(f"{element}{list(dims)} takes {needed:,} bytes, not {nbytes:,}")
    return TensorInfo(element, dims, needed)


# For codecs: a model repeats a few shapes many times.
stored_info = functools.lru_cache(maxsize=1024)(checked_info)

_PLAIN_DTYPES: dict[np.dtype[Any], DType] = {}


def dtype_of(array: NDArray[Any]) -> DType:
    """`DType.of(array.dtype)`, remembered."""
    dtype = _PLAIN_DTYPES.get(array.dtype)
    if dtype is None:
        dtype = DType.of(array.dtype)
        if not dtype.is_packed:
            _PLAIN_DTYPES[array.dtype] = dtype
    return dtype


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray | _DescribedTensor)


def as_tensor(value: Any) -> AnyTensor:
    """Accept what a caller offers as a tensor, or refuse it with the reason."""
    if type(value) is np.ndarray and value.dtype in _PLAIN_DTYPES:
        return value
    if isinstance(value, PackedTensor | LazyTensor):
        return value
    if not isinstance(value, np.ndarray | np.generic):
        raise ValidationError(f"expected an array, not {type(value).__name__}")
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
        raise ValidationError("a masked array would lose its mask; store .data and .mask, or .filled()")
    array = np.asarray(value)
    if dtype_of(array) is DType.STRING:
        strings = array.reshape(-1).tolist()
        try:
            return PackedTensor(DType.STRING, array.shape, packing.pack_strings(strings))
        except (TypeError, UnicodeEncodeError) as error:
            raise ValidationError(f"a string tensor holds something that is not text: {error}") from error
    return array


def constant_tensor(value: Any, dtype: DType | None = None) -> AnyTensor:
    """A tensor from a tensor, or from Python numbers and lists. Floats are float32 unless told otherwise."""
    if not is_tensor(value) and not isinstance(value, np.generic):
        try:
            if dtype is None and np.asarray(value).dtype == np.float64:
                dtype = DType.FLOAT32
            value = narrowed(value, dtype) if dtype else np.asarray(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValidationError(f"cannot make a {dtype or 'constant'} tensor: {error}") from error
    return as_tensor(value)


def info_of(tensor: AnyTensor) -> TensorInfo:
    if not isinstance(tensor, np.ndarray):
        return tensor.info
    dtype = dtype_of(tensor)
    return TensorInfo(dtype, tensor.shape, dtype.nbytes(tensor.shape) if dtype.is_packed else tensor.nbytes)


def resolve(tensor: AnyTensor) -> Tensor:
    return tensor.read() if isinstance(tensor, LazyTensor) else tensor


def to_array(tensor: AnyTensor) -> NDArray[Any]:
    """The values as an ndarray, unpacked if they have to be."""
    resolved = resolve(tensor)
    return resolved.unpack() if isinstance(resolved, PackedTensor) else checked(resolved)


def from_bytes(dtype: DType, shape: Sequence[int], data: Bytes) -> Tensor:
    """View stored bytes as a tensor, raising `ValidationError` unless shape and size agree."""
    if dtype.is_packed:
        return PackedTensor(dtype, shape, data)
    return np.ndarray(checked_info(dtype, shape, data.size).shape, dtype.numpy, data)


def identity_of(tensor: AnyTensor) -> object:
    """Equal for two live tensors only if they are the very same memory, that is, tied."""
    array = tensor.data if isinstance(tensor, PackedTensor) else tensor
    if not isinstance(array, np.ndarray) or not array.size:
        return id(tensor)
    strides = None if array.flags.c_contiguous else array.strides
    return array.ctypes.data, tensor.shape, strides, tensor.dtype


def as_bytes(array: NDArray[Any]) -> Bytes:
    """Little-endian C-order bytes of a plain array: a view where it is laid out so already."""
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"), order="C")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def stored_bytes(tensor: AnyTensor) -> Bytes:
    """All of a tensor's stored bytes at once: a view where possible."""
    resolved = resolve(tensor)
    if isinstance(resolved, PackedTensor):
        return checked(resolved.data)
    if dtype_of(resolved).is_packed:
        return np.concatenate([np.empty(0, np.uint8), *stored_chunks(resolved)])
    return as_bytes(checked(resolved))


def copy_stored_bytes(tensor: AnyTensor) -> bytes:
    """For a small tensor this is quicker than a view."""
    if type(tensor) is np.ndarray and tensor.dtype in _PLAIN_DTYPES and tensor.dtype.isnative:
        return (tensor if tensor.base is None else checked(tensor)).tobytes()
    return stored_bytes(tensor).tobytes()


def stored_chunks(tensor: AnyTensor) -> Iterator[Bytes]:
    """A tensor's stored bytes, never converting more than a chunk at a time."""
    if isinstance(tensor, StreamedTensor):
        yield from map(as_bytes, tensor.chunks())
        return
    resolved = resolve(tensor)
    array = checked(resolved.data if isinstance(resolved, PackedTensor) else resolved)
    dtype = dtype_of(array)
    if not dtype.is_packed:
        yield from map(as_bytes, slabs_of(array))
        return
    # Elements are held back until they fill whole bytes.
    pending = np.empty(0, np.uint8)
    for slab in slabs_of(array):
        pending = np.concatenate([pending, as_bytes(slab)])
        whole = pending.size - pending.size % 4
        yield packing.pack_bits(pending[:whole], dtype.block_bits)
        pending = pending[whole:]
    yield packing.pack_bits(pending, dtype.block_bits)


def slabs_of(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Views that cover `array` in C order, none larger than a chunk."""
    if array.nbytes <= CHUNK_BYTES:
        yield array
        return
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = CHUNK_BYTES // (array.nbytes // len(array))
    if rows:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from slabs_of(row)
