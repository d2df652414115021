"""The files that a save copies from, whose permissions bound those of the new file."""

import os
from collections.abc import Iterable

import numpy as np

from fbmodel.ir.model import Model, tree_was_modified
from fbmodel.ir.stored import StoredTensor
from fbmodel.ir.tensors import PackedTensor
from fbmodel.storage import InputFile, OutputFile
from fbmodel.storage.paths import is_same_place
from fbmodel.storage.provenance import Sources, statuses_of
from fbmodel.storage.watch import buffer_behind


def sources_of(model: Model, target: OutputFile, bases: Iterable[InputFile]) -> Sources:
    """The files whose contents go into `target`, apart from the one that it replaces."""
    sources = dict(model._provenance.sources() if model._provenance else {})
    if model._provenance is None or tree_was_modified(model):
        sources = {**_viewed_files(model), **sources}
    sources |= statuses_of(file.path for file in bases if file.path is not None)
    if target.path is not None and os.path.exists(target.path):
        return {path: status for path, status in sources.items() if not is_same_place(path, target.path)}
    return sources


def _viewed_files(model: Model) -> Sources:
    """For a model that was put together from the tensors of loaded ones."""
    array = np.ndarray
    # This runs at every save, so arrays in plain memory, and views of those, are passed over quickly.
    owners = {
        id(owner): owner
        for _, tensor in model.tensors.entries()
        if (owner := tensor.base if type(tensor) is array else tensor) is not None
        and (type(owner) is not array or owner.base is not None)
    }
    return statuses_of(set(filter(None, map(_file_behind, owners.values()))))


def _file_behind(owner: object) -> str | None:
    if isinstance(owner, StoredTensor):
        return owner.extent.source.path
    found = buffer_behind(owner.data if isinstance(owner, PackedTensor) else owner)
    return found[1].path if found else None
