"""The slots in which a module holds its adapter, and the weights that merging it would give."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model, loose_tensors
from fbmodel.ir.module import Module, parent_path
from fbmodel.ir.tensors import AnyTensor, LazyTensor, identity_of, info_of, to_array
from fbmodel.passes.matrices import FLOATS

# The metadata that names a tuned model's adapter.
ADAPTER = "adapter"

# A module gives (its own result + x @ DOWN.T @ UP * SCALE) * GAIN + SHIFT. It may lack the last three.
DOWN, UP, SCALE, GAIN, SHIFT = "lora_down", "lora_up", "lora_scale", "lora_gain", "lora_shift"
# Row v of its weight is TOKEN_ROWS[TOKEN_ORDER[v] - len(TOKEN_ORDER)], where that index is not negative.
TOKEN_ROWS, TOKEN_ORDER = "trained_rows", "trained_order"
ADAPTER_SLOTS = DOWN, UP, SCALE, GAIN, SHIFT, TOKEN_ROWS, TOKEN_ORDER

_REMEDY = "build the adapter over the original checkpoint"


def is_table(module: Module) -> bool:
    """Whether it looks up rows by their numbers, as an embedding does."""
    return module.class_name == "Embedding" or module.class_name.endswith("ScaledWordEmbedding")


def has_row_for_each_input(module: Module) -> bool:
    return is_table(module) or module.class_name == "Conv1D"


def floats(tensor: AnyTensor) -> NDArray[np.float32]:
    return to_array(tensor).astype(np.float32, copy=False)


def adapter_tensors(model: Model) -> dict[object, AnyTensor]:
    """By identity. They are small, and hold all that was trained, so quantizing leaves them."""
    entries = model.tensors.entries() if ADAPTER in model.metadata else ()
    return {identity_of(t): t for name, t in entries if name.rpartition(".")[2] in ADAPTER_SLOTS}


def merged_weights(model: Model) -> dict[str, AnyTensor]:
    """The model's tensors by name, as a checkpoint without an adapter would have them.

    Each that the adapter changes is computed in float32 when it is read, and is tied to no other.
    """
    if ADAPTER not in model.metadata or model.module is None:
        return dict(model.tensors.entries())
    if model.metadata.get("source_format") == "gguf":
        raise _unmergeable(model, f"the base is from a GGUF file; {_REMEDY}")
    weights, by_identity = dict[str, AnyTensor](), dict[object, AnyTensor]()
    for path, slot in model.module.named_slots():
        if (tensor := slot.tensor) is None or slot.name in ADAPTER_SLOTS:
            continue
        owner = parent_path(path, slot.name)
        module, merged = model.module[owner] if owner else model.module, tensor
        if slot.name == "weight" and (DOWN in module or TOKEN_ROWS in module):
            _check_mergeable(model, owner, module, tensor)
            merged = LazyTensor(DType.FLOAT32, tensor.shape, functools.partial(_weight, module))
        elif slot.name == "bias" and SHIFT in module:
            merged = LazyTensor(DType.FLOAT32, tensor.shape, functools.partial(_bias, module))
        weights[path] = merged
        by_identity.setdefault(identity_of(tensor), merged)
    # These are the checkpoint's other names for what is in a slot.
    return weights | {name: by_identity.get(identity_of(t), t) for name, t in loose_tensors(model).entries()}


def _check_mergeable(model: Model, path: str, module: Module, weight: AnyTensor) -> None:
    if info_of(weight).dtype not in FLOATS:
        raise _unmergeable(model, f"{path}.weight is quantized; {_REMEDY}")
    if SHIFT in module and "bias" not in module:
        raise _unmergeable(model, f"{path} has no bias that could take the adapter's")


def _unmergeable(model: Model, reason: str) -> ValidationError:
    return ValidationError(f"the adapter {model.metadata[ADAPTER]} cannot be merged, since {reason}")


def _weight(module: Module) -> NDArray[Any]:
    weight = to_array(module["weight"]).astype(np.float32)
    if TOKEN_ROWS in module:
        rows = to_array(module[TOKEN_ORDER]) - len(weight)
        weight[rows >= 0] = floats(module[TOKEN_ROWS])[rows[rows >= 0]]
    if DOWN in module:
        by_input = weight if has_row_for_each_input(module) else weight.T
        scale = floats(module[SCALE]) if SCALE in module else 1
        by_input += floats(module[DOWN]).T @ (floats(module[UP]) * scale)
        if GAIN in module:
            by_input *= floats(module[GAIN])
    return weight


def _bias(module: Module) -> NDArray[Any]:
    return floats(module["bias"]) * (floats(module[GAIN]) if GAIN in module else 1) + floats(module[SHIFT])
