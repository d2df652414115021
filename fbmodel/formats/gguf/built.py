"""A model that was built from a GGUF file has that file's matrices. This gives the checkpoint's again."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from fbmodel.errors import warn
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import AnyTensor, LazyTensor, from_bytes, info_of, stored_bytes, to_array

# Llama's files have the rows that rotate together side by side, and transformers half a head apart.
PAIRED = "q_proj", "k_proj"
# GPT-2's checkpoints have a column for each output, and GGUF files always a row.
_TURNED = "c_attn.weight", "c_proj.weight", "c_fc.weight"


def in_checkpoint_layout(weights: Mapping[str, AnyTensor], config: Mapping[str, Any]) -> dict[str, AnyTensor]:
    """It reads none of them. Blocks stay blocks, unless they have to be transposed."""
    kind, changed = config.get("model_type"), dict[str, AnyTensor]()
    for name, tensor in weights.items():
        if kind == "llama" and name.rpartition(".")[0].endswith(PAIRED):
            read = functools.partial(_in_halves, tensor, config["head_dim"])
            changed[name] = LazyTensor(info_of(tensor).dtype, tensor.shape, read)
        elif kind == "gpt2" and name.endswith(_TURNED):
            changed[name] = transposed(tensor)
    if any(info_of(tensor).nbytes > info_of(weights[name]).nbytes for name, tensor in changed.items()):
        warn("GPT-2's blocks are widened to float32, since they are transposed")
    return {**weights, **changed}


def transposed(matrix: AnyTensor) -> LazyTensor:
    dtype = DType.FLOAT32 if info_of(matrix).dtype.is_packed else info_of(matrix).dtype
    return LazyTensor(dtype, matrix.shape[::-1], lambda: np.ascontiguousarray(to_array(matrix).T))


def _in_halves(tensor: AnyTensor, head: int) -> AnyTensor:
    """No block runs over the end of a row, so its bytes can be moved as they are."""
    pairs = stored_bytes(tensor).reshape(tensor.shape[0] // head, head // 2, 2, -1)
    return from_bytes(info_of(tensor).dtype, tensor.shape, pairs.swapaxes(1, 2).reshape(-1))
