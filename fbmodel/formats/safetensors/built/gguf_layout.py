"""A build of a GGUF file reads its matrices as that file has them. These are what transformers has instead."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from fbmodel.errors import ValidationError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import (
    AnyTensor,
    LazyTensor,
    Tensor,
    from_bytes,
    identity_of,
    info_of,
    stored_bytes,
    to_array,
)
from fbmodel.wording import size

_ROTATED = "q_proj.weight", "k_proj.weight", "q_proj.bias", "k_proj.bias"
_BY_COLUMNS = "c_attn.weight", "c_proj.weight", "c_fc.weight"


def laid_out(name: str, tensor: AnyTensor, config: Mapping[str, Any]) -> AnyTensor:
    """Blocks stay blocks, unless the matrix has to be transposed."""
    dtype, shape, _ = info_of(tensor)
    if config.get("model_type") == "llama" and name.endswith(_ROTATED):
        if not isinstance(head := config.get("head_dim"), int) or head < 2 or head % 2 or shape[0] % head:
            raise ValidationError(f"has a head_dim in its config.json that does not fit {name!r}")
        return LazyTensor(dtype, shape, functools.partial(_in_halves, tensor, head))
    if config.get("model_type") == "gpt2" and name.endswith(_BY_COLUMNS):
        plain = DType.FLOAT32 if dtype.is_packed else dtype
        return LazyTensor(plain, shape[::-1], lambda: np.ascontiguousarray(to_array(tensor).T))
    return tensor


def without_blocks(weights: Mapping[str, AnyTensor]) -> dict[str, AnyTensor]:
    """Neither PyTorch nor safetensors has them, and only float32 holds their numbers exactly."""
    blocks = {identity_of(t): t for t in weights.values() if info_of(t).dtype.block_size > 1}
    wide = {
        key: LazyTensor(DType.FLOAT32, t.shape, functools.partial(to_array, t)) for key, t in blocks.items()
    }
    if wide:
        sizes = (size(sum(t.nbytes for t in each.values())) for each in (blocks, wide))
        logging.getLogger("fbmodel").warning("%s of quantized blocks become %s of float32", *sizes)
    return {name: wide.get(identity_of(tensor), tensor) for name, tensor in weights.items()}


def _in_halves(tensor: AnyTensor, head: int) -> Tensor:
    """The file has the rows that rotate together side by side, and transformers half a head apart."""
    dtype, shape, _ = info_of(tensor)
    pairs = stored_bytes(tensor).reshape(shape[0] // head, head // 2, 2, -1)
    return from_bytes(dtype, shape, pairs.swapaxes(1, 2).flatten())
