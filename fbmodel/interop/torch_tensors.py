"""Share memory between torch tensors and ours."""

import sys
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError, require
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import AnyTensor, LazyTensor, PackedTensor, Tensor, info_of, stored_bytes
from fbmodel.storage import Bytes
from fbmodel.storage.watch import buffer_behind

# torch has no 4-bit elements. It counts pairs of them along the last axis, packed as ours are.
_FLOAT4_PAIRS = "float4_e2m1fn_x2"

# Tensors on a device, by their memory, so that tied ones stay tied. Each keeps its memory from being reused.
_ON_DEVICE: weakref.WeakValueDictionary[object, LazyTensor] = weakref.WeakValueDictionary()
# The loaded files that torch has views of, by address. Its tensors do not say what they are views of.
_VIEWED: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()


def is_torch_tensor(value: object) -> bool:
    """Never imports torch: a tensor cannot exist before its library is loaded."""
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_class is not None and isinstance(value, tensor_class)


def memory_of(tensor: Any) -> object:
    """Equal for two live torch tensors only if they are the same view of the same memory."""
    if _problem_with(tensor) or not tensor.numel():
        return id(tensor)
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride(), flags


def from_torch(tensor: Any) -> AnyTensor:
    """A view of a CPU tensor. One on another device is copied when it is read."""
    torch = require("torch", "torch")
    if problem := _problem_with(tensor):
        raise ValidationError(problem)
    name, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    if name == _FLOAT4_PAIRS:
        dtype, shape = DType.FLOAT4_E2M1FN, (*shape[:-1], 2 * (shape[-1] if shape else 1))
    elif (dtype := DType.of(name)).is_packed:
        raise ValidationError(f"{tensor.dtype} has no defined layout, and cannot be stored")
    plain = tensor.detach()
    if tensor.device.type != "cpu":
        lazy = LazyTensor(dtype, shape, lambda: from_torch(plain.cpu()))
        return _ON_DEVICE.setdefault(memory_of(tensor), lazy)
    plain = plain.resolve_conj().resolve_neg()
    if dtype.is_packed:
        return PackedTensor(dtype, shape, _in_its_file(plain.view(torch.uint8).numpy()))
    if not dtype.is_native:
        plain = plain.view(getattr(torch, f"uint{dtype.block_bits}"))
    array: Tensor = _in_its_file(plain.numpy()).view(dtype.numpy)
    return array


def _in_its_file(array: NDArray[Any]) -> NDArray[Any]:
    """The same memory, as a view that leads to its loaded file, and so is checked with that."""
    for address, buffer in _VIEWED.items() if _VIEWED and array.size else ():
        if 0 <= (offset := array.ctypes.data - address) < buffer.size:
            return np.ndarray(array.shape, array.dtype, buffer, offset, array.strides)
    return array


def _problem_with(tensor: Any) -> str | None:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        return "a lazy module's tensor holds no data yet; run the module once"
    if tensor.is_meta:
        return "a tensor on the meta device holds no data; load the weights first"
    if tensor.is_quantized:
        return "a quantized torch tensor cannot be stored; store .int_repr() and its scale, or .dequantize()"
    if tensor.is_nested or tensor.layout != torch.strided:
        return "a sparse or nested torch tensor cannot be stored; make it dense"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__} does not hold its own data; convert it to a plain tensor"
    return None


def to_torch(tensor: Tensor, *, copy: bool = False) -> Any:
    """A tensor over the same memory if that is writable and aligned, and `copy` is not set."""
    torch = require("torch", "torch")
    dtype, shape, _ = info_of(tensor)
    if dtype is DType.FLOAT4_E2M1FN and shape and shape[-1] % 2 == 0:
        pairs = stored_bytes(tensor).reshape(*shape[:-1], shape[-1] // 2)
        return to_torch(pairs, copy=copy).view(getattr(torch, _FLOAT4_PAIRS))
    if isinstance(tensor, PackedTensor) or dtype.is_packed:
        raise ValidationError(f"torch has no type for {dtype}; get it with fbmodel.load, and unpack() it")
    is_usable = tensor.flags.writeable and tensor.flags.aligned and tensor.dtype.isnative
    if copy or not is_usable or any(stride < 0 or stride % tensor.itemsize for stride in tensor.strides):
        tensor = tensor.astype(dtype.numpy, order="C")
    elif found := buffer_behind(tensor):
        _VIEWED[found[0].ctypes.data] = found[0]
    if dtype.is_native:
        return torch.from_numpy(tensor)
    return torch.from_numpy(tensor.view(f"uint{dtype.block_bits}")).view(getattr(torch, str(dtype)))
