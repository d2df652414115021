"""Share memory between torch tensors and ours."""

import sys
from typing import Any

from fbmodel.errors import ValidationError, require
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import AnyTensor, LazyTensor, PackedTensor, Tensor, dtype_of


def is_torch_tensor(value: object) -> bool:
    """Never imports torch: a tensor cannot exist before its library is loaded."""
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_class is not None and isinstance(value, tensor_class)


def from_torch(tensor: Any) -> AnyTensor:
    """A view of a CPU tensor. One on another device is copied when it is read."""
    torch = require("torch", "torch")
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided:
        raise ValidationError("only dense, unquantized torch tensors that hold data can be stored")
    dtype = DType.of(str(tensor.dtype).removeprefix("torch."))
    if dtype.is_packed:
        raise ValidationError(f"{tensor.dtype} has no defined layout, and cannot be stored")
    if tensor.device.type != "cpu":
        return LazyTensor(dtype, tensor.shape, lambda: from_torch(tensor.cpu()))
    plain = tensor.detach().resolve_conj().resolve_neg()
    if not dtype.is_native:
        plain = plain.view(getattr(torch, f"uint{dtype.block_bits}"))
    array: Tensor = plain.numpy().view(dtype.numpy)
    return array


def to_torch(tensor: Tensor) -> Any:
    """A tensor over the same memory if that is writable and aligned, else a copy."""
    torch = require("torch", "torch")
    if isinstance(tensor, PackedTensor) or dtype_of(tensor).is_packed:
        raise ValidationError(f"torch has no type for {tensor.dtype}; unpack the tensor first")
    dtype = dtype_of(tensor)
    if not (tensor.flags.writeable and tensor.flags.aligned and tensor.dtype.isnative) or (
        min(tensor.strides, default=0) < 0
    ):
        tensor = tensor.astype(dtype.numpy, order="C")
    if dtype.is_native:
        return torch.from_numpy(tensor)
    return torch.from_numpy(tensor.view(f"uint{dtype.block_bits}")).view(getattr(torch, str(dtype)))
