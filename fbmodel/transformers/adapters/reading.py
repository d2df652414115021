"""An adapter's files, and its tensors sorted by the module that each belongs to."""

import dataclasses
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fbmodel.api import load
from fbmodel.errors import UnsupportedFormatError, ValidationError
from fbmodel.ir.tensors import AnyTensor, info_of, to_array
from fbmodel.passes.matrices import FLOATS
from fbmodel.transformers.adapters.config import CONFIG, LoraConfig
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.sentence_files import network_folder, network_json

# In the order in which peft looks for them.
WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"

A, B, B_BIAS, MAGNITUDE, TOKENS = "A", "B", "bias of B", "magnitude", "tokens"
_PARTS = {
    "lora_A.weight": A,
    "lora_embedding_A": A,
    "lora_B.weight": B,
    "lora_embedding_B": B,
    "lora_B.bias": B_BIAS,
    "lora_magnitude_vector": MAGNITUDE,
    "lora_magnitude_vector.weight": MAGNITUDE,
    "trainable_tokens_delta": TOKENS,
}
# peft's wrappers are no modules of the model.
_WRAPPERS = re.compile(
    r"^base_model\.model\.|(?<=\.)(base_layer|token_adapter|original_module|modules_to_save(\.default)?)\."
)


@dataclasses.dataclass
class Change:
    """What an adapter has for one module.

    `own` and `shared` replace its tensors, by name. One that is `shared` also replaces those tied to it.
    """

    parts: dict[str, AnyTensor] = dataclasses.field(default_factory=dict)
    own: dict[str, AnyTensor] = dataclasses.field(default_factory=dict)
    shared: dict[str, AnyTensor] = dataclasses.field(default_factory=dict)


class Adapter(NamedTuple):
    """`changes` are by the paths that the modules had in training."""

    checkpoint: Checkpoint
    config: LoraConfig
    weights: Path
    changes: dict[str, Change]

    @property
    def name(self) -> str:
        return self.checkpoint.name


def adapter_in(checkpoint: Checkpoint) -> Adapter | None:
    """None only if it has none of an adapter's files."""
    folder = network_folder(checkpoint)
    weights = next((folder / name for name in WEIGHTS if (folder / name).exists()), None)
    if not (folder / CONFIG).exists():
        if weights:
            raise UnsupportedFormatError(
                f"{checkpoint.name}: has {weights.name} and no {CONFIG}; fetch that, or move the adapter away"
            )
        return None
    config = LoraConfig(checkpoint.name, network_json(checkpoint, CONFIG))
    if weights is None:
        raise UnsupportedFormatError(
            f"{checkpoint.name}: has an {CONFIG} and no {' or '.join(WEIGHTS)}; fetch the adapter's weights, "
            "or move that file away if the adapter is merged already"
        )
    changes = defaultdict[str, Change](Change)
    for key, tensor in load(weights).tensors.entries():
        _add_to_changes(changes, config, key, _as_float(checkpoint.name, key, tensor))
    if not changes:
        raise ValidationError(f"{checkpoint.name}: its {weights.name} has no tensors")
    return Adapter(checkpoint, config, weights, dict(changes))


def _add_to_changes(changes: dict[str, Change], config: LoraConfig, key: str, tensor: AnyTensor) -> None:
    name = _WRAPPERS.sub("", key)
    for ending, part in _PARTS.items():
        if name.endswith(f".{ending}"):
            changes[name.removesuffix(f".{ending}")].parts[part] = tensor
            return
    path, _, slot = name.rpartition(".")
    is_own = ".modules_to_save." in key or (config.saves(path) and ".original_module." not in key)
    (changes[path].own if is_own else changes[path].shared)[slot] = tensor


def _as_float(name: str, key: str, tensor: AnyTensor) -> AnyTensor:
    """A saved module's counters and indices stay as they are."""
    if "float" not in str(dtype := info_of(tensor).dtype):
        if any(key.endswith(ending) for ending in _PARTS):
            raise ValidationError(f"{name}: its tensor {key} is of {dtype}, and must be of floats")
        return tensor
    values = to_array(tensor) if dtype in FLOATS else to_array(tensor).astype(np.float32)
    if not np.isfinite(values).all():
        raise ValidationError(f"{name}: its tensor {key} has numbers that are not finite")
    return values
