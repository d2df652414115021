"""transformers renames some weights as it loads them. A built model answers to the checkpoint's names too."""

from collections.abc import Collection
from typing import Any

from transformers.core_model_loading import revert_weight_conversion

from fbmodel.api import load
from fbmodel.formats.folder import main_files
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model
from fbmodel.storage.folders import Folder
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.stages import network_folder


def stored_dtypes(checkpoint: Checkpoint) -> dict[str, DType]:
    """By the checkpoint's own names. Its config may claim another dtype than its weights have."""
    folder = network_folder(checkpoint)
    with load(folder / main_files(Folder(str(folder)))[""]) as stored:
        return {name: stored.tensors.info(name).dtype for name in stored.tensors}


def with_checkpoint_names(model: Model, network: Any, stored: Collection[str]) -> Model:
    """Each is tied to its slot. A weight that was merged or split on the way has only its new name."""
    lacking = set(stored) - set(model.tensors)
    if not lacking:
        return model
    weights, prefix = network.state_dict(), f"{network.base_model_prefix}."
    paths = {id(tensor): path for path, tensor in weights.items()}
    tied = {
        spelling: model.tensors.entry(paths[id(tensor)])
        for name, tensor in revert_weight_conversion(network, weights).items()
        for spelling in (name, name.removeprefix(prefix), prefix + name)
        if spelling in lacking and id(tensor) in paths
    }
    return model.replace(tensors=tied)
