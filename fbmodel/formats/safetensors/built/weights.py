"""Which of a built model's tensors are its checkpoint's, and under which names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from fbmodel.errors import ValidationError
from fbmodel.formats.gguf.built import in_checkpoint_layout
from fbmodel.formats.known_files import STAGE
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model, loose_tensors
from fbmodel.ir.module import Module, distinct_modules
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of
from fbmodel.passes.merging import ADAPTER, is_table, merged_weights
from fbmodel.passes.weights import scales_of

Tensors = dict[str, AnyTensor]

EMBEDDING = "feature-extraction"
_WITH_STAGES = EMBEDDING, "text-classification", "text-ranking"
# The metadata that names the parameters which the checkpoint lacked. Their slots hold random numbers.
UNTRAINED = "untrained"
# Buffers that older versions of transformers saved, and that are now computed.
COMPUTED = re.compile(r"(attn|attention)\.bias$|masked_bias$|causal_mask$|position_ids$|inv_freq$")
_ANSWERS = {"logits", "start_logits", "embeddings", "last_hidden_state", "pooler_output"}


def is_built(model: Model) -> bool:
    marks = "text.max_length", "source"
    return model.module is not None and "task" in model.metadata and any(m in model.metadata for m in marks)


def check_usable(model: Model, *, keeps_blocks: bool = False) -> None:
    """Refuses a model whose tensors would make another network than the one that its graphs run."""
    if "quantization" in model.metadata and not (keeps_blocks and _has_plain_blocks(model)):
        raise ValidationError(
            "is quantized by fbmodel, and PyTorch cannot use those weights; "
            "use the file or the checkpoint that it was quantized from"
        )
    if {"config.json", "adapter_config.json"} <= model.assets.keys():
        raise ValidationError(
            "was converted from a folder with a base and an adapter, which its tensors lack; "
            "convert it back to a folder, and build that"
        )
    if model.info.param_names_stripped:
        raise ValidationError("was stripped of its tensors' names; use the file that it was made from")
    if is_built(model) and model.graph and not _ANSWERS & {value.name for value in model.graph.outputs}:
        raise ValidationError(
            "was cut down to other outputs than its task's, and may lack weights; "
            "use the file that it was made from"
        )


def stages_of(model: Model) -> dict[str, Module]:
    """The modules of sentence-transformers, which a build puts after the network's own."""
    if model.module is None or model.metadata.get("task") not in _WITH_STAGES:
        return {}
    children = [(slot.name, slot.to_module()) for slot in model.module.slots() if slot.is_module]
    starts = [n for n, (_, child) in enumerate(children) if child.class_name == "Pooling"]
    starts = starts[-1:] or [n for n, (name, _) in enumerate(children) if STAGE.fullmatch(name)]
    return dict(children[starts[0] :]) if starts else {}


def state_of(module: Module) -> Tensors:
    """As PyTorch's `state_dict`: without the buffers that are computed."""
    slots = module.named_slots()
    return {path: tensor for path, slot in slots if slot.persistent and (tensor := slot.tensor) is not None}


def network_weights(model: Model, config: Mapping[str, Any], *, tied_once: bool = True) -> Tensors:
    """Each has the name that it had in the checkpoint, if the model still knows that, or else its slot's.

    An adapter is merged in. A model with no module tree has a checkpoint's tensors already.
    """
    if model.module is None:
        return dict(model.tensors.entries())
    stages, tensors = tuple(f"{name}." for name in stages_of(model)), _merged(model)
    state = {p: tensors[p] for p in state_of(model.module) if p in tensors and not p.startswith(stages)}
    # An adapter may have brought them.
    if ADAPTER not in model.metadata and isinstance(untrained := model.metadata.get(UNTRAINED), list):
        state = {path: tensor for path, tensor in state.items() if path not in untrained}
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    is_tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", True))
    second_names = _by_identity((name, tensors[name]) for name in loose_tensors(model))
    names: dict[str, str] = {}
    for key, paths in _by_identity(state.items()).items():
        # An overlay may borrow one tensor for slots that are merely equal, and transformers ties only these.
        shape = state[paths[0]].shape
        are_words = len(paths) > 1 and len(shape) == 2 and shape[0] == text.get("vocab_size")
        known = second_names.get(key, [])
        if len(known) == len(paths) and not are_words:
            names |= zip(paths, known, strict=True)
            continue
        for path in paths[:1] if are_words and is_tied and tied_once else paths:
            names[path] = next((name for name in known if _differ_by_prefix(name, path)), path)
    if model.metadata.get("source_format") == "gguf":
        state = in_checkpoint_layout(state, config)
    return {names[path]: tensor for path, tensor in state.items() if path in names}


def stage_weights(model: Model) -> dict[str, Tensors]:
    """Of each stage that has any, by its folder."""
    tensors = _merged(model)
    states = {
        name: {path: tensors[whole] for path in state_of(stage) if (whole := f"{name}.{path}") in tensors}
        for name, stage in stages_of(model).items()
    }
    return {name: state for name, state in states.items() if state}


def unrelated_tensors(model: Model) -> list[str]:
    """The tensors that are in no slot, and are no second name for one."""
    loose, entries = loose_tensors(model), dict(model.tensors.entries())
    held = {identity_of(tensor) for name, tensor in entries.items() if name not in loose}
    return [name for name in loose if identity_of(entries[name]) not in held]


def main_dtype(weights: Mapping[str, AnyTensor]) -> DType | None:
    """The one that has most of the bytes. A config may claim another."""
    sizes = Counter[DType]()
    for dtype, _, nbytes in map(info_of, weights.values()):
        sizes[dtype] += nbytes
    return max(sizes, key=sizes.__getitem__, default=None)


def _has_plain_blocks(model: Model) -> bool:
    """Whether each quantized matrix kept its shape. Others were transposed, or split from their scales."""
    if model.module is None or scales_of(model):
        return False
    return all(
        module.class_name == "Linear" or is_table(module)
        for module in distinct_modules(model.module)
        if any(slot.tensor is not None and info_of(slot.tensor).dtype.is_packed for slot in module.slots())
    ) and not any(info_of(t).dtype.is_packed for s in stages_of(model).values() for t in state_of(s).values())


def _merged(model: Model) -> Tensors:
    try:
        return merged_weights(model)
    except ValidationError as error:
        raise ValidationError(f"would answer otherwise without its adapter, and {error}") from None


def _by_identity(entries: Iterable[tuple[str, AnyTensor]]) -> dict[object, list[str]]:
    groups = defaultdict(list)
    for name, tensor in entries:
        groups[identity_of(tensor)].append(name)
    return groups


def _differ_by_prefix(first: str, second: str) -> bool:
    """A network with a head has its base under a prefix such as `bert.`, and a bare one does not."""
    return first.partition(".")[2] == second or second.partition(".")[2] == first
