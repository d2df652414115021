"""A built model as the weights and files of a checkpoint."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from fbmodel.errors import FbmodelError, ValidationError, warn
from fbmodel.formats.known_files import STAGE
from fbmodel.formats.lossy import loss
from fbmodel.formats.safetensors.built.blocks import without_blocks
from fbmodel.formats.safetensors.built.settings import CONFIG, checkpoint_files, json_asset, network_config
from fbmodel.formats.safetensors.built.weights import (
    COMPUTED,
    UNTRAINED,
    Tensors,
    check_usable,
    is_built,
    network_weights,
    stage_weights,
    stages_of,
)
from fbmodel.ir.lazy_dict import LazyDict
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import identity_of
from fbmodel.passes.merging import ADAPTER

# These describe the graphs and the stored numbers, or are in the checkpoint's own files.
_OF_THE_BUILD = "task", "labels", "drift", "cast", "quantization", "source_format", UNTRAINED
_SETTINGS = "text.", "image."


class StoredCheckpoint(NamedTuple):
    """`stages` has the weights of each stage that has any, by its folder."""

    weights: Tensors
    stages: dict[str, Tensors]
    files: LazyDict[bytes]


def checkpoint_of(model: Model, *, keeps_blocks: bool = False) -> StoredCheckpoint:
    """It reads no weights. A model that was converted from a folder has everything as it was there."""
    check_usable(model, keeps_blocks=keeps_blocks)
    weights = network_weights(model, network_config(model))
    if not is_built(model):
        return StoredCheckpoint(weights, {}, model.assets)
    warn_of_merging(model)
    weights = weights if keeps_blocks else without_blocks(weights)
    return StoredCheckpoint(weights, stage_weights(model), checkpoint_files(model, weights))


def warn_of_merging(model: Model) -> None:
    if ADAPTER in model.metadata and model.module is not None:
        warn(
            "merging the adapter %s into the weights, which makes those that it changes float32",
            model.metadata[ADAPTER],
        )


def lost_by_building(old: Model, new: Model) -> list[str]:
    """What `new` lacks, which was built from `old`, and which no later build could make."""
    if ADAPTER in old.metadata and ADAPTER not in new.metadata:
        return [f"the adapter {old.metadata[ADAPTER]} apart from its base"]
    weights = network_weights(old, json_asset(old, CONFIG))
    kept = {identity_of(tensor) for name, tensor in weights.items() if name in new.tensors}
    gone = (name for name, t in weights.items() if identity_of(t) not in kept and not COMPUTED.search(name))
    folders = (name.partition("/")[0] for name in old.assets if "/" in name)
    stages = [] if stages_of(new) else [*stages_of(old)] or sorted(set(filter(STAGE.fullmatch, folders)))
    return loss("the weights that this task leaves out", gone) + loss("the stages", stages)


def other_metadata(model: Model) -> dict[str, Any]:
    """Where it came from, and whatever its users added."""
    keys = (key for key in model.metadata if key not in _OF_THE_BUILD and not key.startswith(_SETTINGS))
    return {f"merged_{key}" if key.partition(".")[0] == ADAPTER else key: model.metadata[key] for key in keys}


@contextlib.contextmanager
def naming(subject: str, error_type: type[FbmodelError] = ValidationError) -> Iterator[None]:
    """This package's refusals lack a subject, since they do not know what the model is called."""
    try:
        yield
    except ValidationError as error:
        raise error_type(f"{subject} {error}") from None
