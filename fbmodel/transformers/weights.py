"""Find a checkpoint's stored tensors, and put them where a traced model has their placeholders."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fbmodel.api import load
from fbmodel.errors import FbmodelError, SerializationError, UnsupportedFormatError
from fbmodel.formats.folder import PREFERRED
from fbmodel.formats.safetensors.built.weights import main_dtype
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model, map_graphs
from fbmodel.ir.module import EntityType
from fbmodel.ir.tensors import AnyTensor, LazyTensor, identity_of, info_of, to_array
from fbmodel.passes.casting import NARROW, with_casts
from fbmodel.passes.matrices import FLOATS
from fbmodel.passes.weights import with_tensors
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.placeholders import Placeholders
from fbmodel.transformers.sentence_files import network_folder


def stored_weights(checkpoint: Checkpoint, config: Any) -> Mapping[str, AnyTensor]:
    """Views of the checkpoint's files, by their names there."""
    if checkpoint.weights is not None:
        return checkpoint.weights
    inside = str(network_folder(checkpoint).relative_to(checkpoint.folder))
    names = [named] if (named := getattr(config, "transformers_weights", None)) else PREFERRED
    main, extra = (
        [path for name in some if (path := checkpoint.path(inside, name)).is_file()]
        for some in (names, getattr(type(config), "extra_files", ()))
    )
    if not main:
        raise UnsupportedFormatError(f"{checkpoint.name}: has no weights; looked for {', '.join(names)}")
    try:
        return {name: t for path in (main[0], *extra) for name, t in load(path).tensors.entries()}
    except FbmodelError as error:
        raise SerializationError(f"{checkpoint.name}: cannot be loaded: {error}") from error


def with_stored_weights(model: Model, placeholders: Placeholders, weights: Mapping[str, AnyTensor]) -> Model:
    """Each slot gets the checkpoint's own tensor, in its own dtype, and answers to its name there too."""
    assert model.module is not None
    usual, found = main_dtype(weights), dict[object, AnyTensor]()
    for _, slot in model.module.named_slots():
        if not isinstance(array := slot.tensor, np.ndarray):
            continue
        if (stored := placeholders.stored_behind(array)) is not None:
            found[identity_of(array)] = _readable_as(stored, info_of(array).dtype)
        elif slot.entity_type is EntityType.PARAMETER and array.dtype == np.float32 and usual in NARROW:
            # Such as a dense stage's, which was widened as it was read.
            with np.errstate(over="ignore"):
                if np.array_equal(narrow := array.astype(usual.numpy), array):
                    found[identity_of(array)] = narrow
    to_widen = {key: tensor for key, tensor in found.items() if info_of(tensor).dtype in NARROW}
    model = map_graphs(model, lambda graph, module: with_casts(graph, module, to_widen))
    model = with_tensors(model, {key: {"": tensor} for key, tensor in found.items()})
    held = {identity_of(tensor): tensor for _, tensor in model.tensors.entries()}
    # transformers renames some weights. One that it merged or split has only its new name.
    ties = {
        name: held[key]
        for name, tensor in weights.items()
        if name not in model.tensors and (key := identity_of(tensor)) in held
    }
    return model.replace(tensors=ties)


def _readable_as(stored: AnyTensor, wanted: DType) -> AnyTensor:
    """Graphs read 16-bit floats and GGUF's blocks as float32. Any other type is converted."""
    dtype, shape, _ = info_of(stored)
    if dtype is wanted or (wanted is DType.FLOAT32 and (dtype in FLOATS or dtype.block_size > 1)):
        return stored
    return LazyTensor(wanted, shape, lambda: to_array(stored).astype(wanted.numpy))
