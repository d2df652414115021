"""Around a save: what it may replace, and who may read what it writes."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import IO

import numpy as np

from fbmodel.errors import FbmodelError, SerializationError
from fbmodel.formats.origin import Origin
from fbmodel.ir.model import Model, tree_was_modified
from fbmodel.ir.stored import StoredTensor
from fbmodel.ir.tensors import PackedTensor
from fbmodel.options import GraphDumpConfig, GraphDumpFormat, GraphLoadConfig
from fbmodel.serializer.degrading import lost_by_options, lost_by_passes
from fbmodel.serializer.opening import open_model
from fbmodel.storage import InputFile, OutputFile
from fbmodel.storage.places import is_same_place
from fbmodel.storage.provenance import Provenance, Sources, statuses_of
from fbmodel.storage.urls import without_credentials as shown

_ACCEPT = "or accept that with allow_loss=True (--allow-loss)"
_MOST_NAMED = 8


class ReplacedError(SerializationError):
    """Another writer replaced the file after this one had read it."""


def protect(
    target: OutputFile, format: GraphDumpFormat, model: Model, origin: Origin | None, config: GraphDumpConfig
) -> None:
    """Refuse a save that would lose something for good. `target` is left with the checks that must wait."""
    if (path := target.path) is None:
        return
    provenance, derived = model._provenance, None if origin and model is origin.contents.model else model
    if provenance is not None and provenance.place is not None and is_same_place(path, provenance.place):
        target.guard = functools.partial(_unless_replaced, path, provenance, config)
        _check_not_replaced(path, provenance, config)
        if not config.allow_loss:
            _check_nothing_lost(path, derived, provenance, config)
    elif provenance is not None and not config.allow_loss and provenance.has_part(path):
        if origin is None:
            raise SerializationError(
                f"{shown(path)}: writing it would destroy the model {shown(provenance.place or '')}; "
                f"name another file, {_ACCEPT}"
            )
        _check_nothing_lost(path, derived, provenance, config)  # `check_target` let an only shard pass.
    if not config.allow_loss and os.path.isfile(path):
        if format is GraphDumpFormat.FLATBUFFERS:
            target.review = functools.partial(_check_overlays, path, config)
        else:
            _check_overlays(path, config, None)


def sources_of(model: Model, target: OutputFile, base: InputFile | None) -> Sources:
    """The files whose contents go into `target`, apart from the one that it replaces."""
    sources = dict(model._provenance.sources() if model._provenance else {})
    if model._provenance is None or tree_was_modified(model):
        sources = {**_viewed_files(model), **sources}
    if base is not None and base.path is not None:
        sources |= statuses_of([base.path])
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
    owner = owner.data if isinstance(owner, PackedTensor) else owner
    while isinstance(owner, np.ndarray) and not isinstance(owner, np.memmap):
        owner = owner.base
    return os.fspath(owner.filename) if isinstance(owner, np.memmap) and owner.filename else None


@contextlib.contextmanager
def _unless_replaced(path: str, provenance: Provenance, config: GraphDumpConfig) -> Iterator[None]:
    _check_not_replaced(path, provenance, config)
    yield
    for status in statuses_of([path]).values():
        provenance.note_save(status)


def _check_not_replaced(path: str, provenance: Provenance, config: GraphDumpConfig) -> None:
    if all(map(provenance.knows, statuses_of([path]).values())):
        return
    if provenance.is_rewrite:
        raise ReplacedError(
            f"{shown(path)}: another writer changed it meanwhile, and that change stays; try again"
        )
    if not config.allow_loss:
        raise ReplacedError(
            f"{shown(path)}: was changed after this model was loaded from it, and saving would lose that "
            f"change; load it again, name another file, {_ACCEPT}"
        )


def _check_nothing_lost(
    path: str, derived: Model | None, provenance: Provenance, config: GraphDumpConfig
) -> None:
    lost = lost_by_options(config)
    if derived is not None:
        try:
            old, _ = open_model(path, None, GraphLoadConfig(limits=config.limits, base=provenance.base))
        except (FbmodelError, OSError):
            pass  # It is gone or damaged by now, and has nothing to lose.
        else:
            lost += lost_by_passes(old, derived)
    if lost:
        if overlays := _overlays_at_stake(path, config, None):
            lost.append(f"perhaps what {overlays} borrow from it")
        raise SerializationError(
            f"{shown(path)}: replacing the model's own file would lose {'; '.join(lost)}. "
            f"Name another file, {_ACCEPT}"
        )


def _check_overlays(path: str, config: GraphDumpConfig, written: IO[bytes] | None) -> None:
    if overlays := _overlays_at_stake(path, config, written):
        raise SerializationError(
            f"{shown(path)}: is the base of {overlays}, which would no longer load. Name another file, "
            f"make each whole first with `fbmodel convert OVERLAY OVERLAY`, {_ACCEPT}"
        )


def _overlays_at_stake(path: str, config: GraphDumpConfig, written: IO[bytes] | None) -> str:
    """The names of those that `written` could not serve, or without it, of all."""
    from fbmodel.formats.fbm.dependents import stranded_overlays

    if written is not None:
        written.seek(0)
    overlays = stranded_overlays(path, None if written is None else InputFile(written), config.limits)
    folder = os.path.realpath(os.path.dirname(path))
    names = ", ".join(overlay.removeprefix(folder + os.sep) for overlay in overlays[:_MOST_NAMED])
    return names + (f" and {len(overlays) - _MOST_NAMED:,} more" if len(overlays) > _MOST_NAMED else "")
