"""Refuse a save that would lose something for good, unless it has `allow_loss`."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import IO

from fbmodel.errors import FbmodelError, SerializationError
from fbmodel.formats.origin import Origin
from fbmodel.identification.probing import identify
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpConfig, GraphDumpFormat, GraphLoadConfig
from fbmodel.serializer.losses import lost_by_options, lost_by_passes
from fbmodel.serializer.opening import open_model
from fbmodel.serializer.overwriting import has_content, replaced_places
from fbmodel.serializer.parts import is_named_like_a_part, owners_of, shards_of
from fbmodel.storage import InputFile, OutputFile
from fbmodel.storage.paths import is_same_place
from fbmodel.storage.provenance import Provenance, statuses_of
from fbmodel.storage.urls import is_url
from fbmodel.storage.urls import without_credentials as shown
from fbmodel.wording import first_few

_ACCEPT = "or accept that with allow_loss=True (--allow-loss)"
_BASE_FORMATS = GraphDumpFormat.FLATBUFFERS, GraphDumpFormat.SAFETENSORS, GraphDumpFormat.GGUF


class ReplacedError(SerializationError):
    """Another writer replaced the file after this one had read it."""


def check_replacing(
    target: OutputFile, format: GraphDumpFormat, model: Model, origin: Origin | None, config: GraphDumpConfig
) -> None:
    """`target` is left with the checks that must wait until the new file is written."""
    if (path := target.path) is None:
        return
    places = replaced_places(path, format)
    provenance, derived = model._provenance, None if origin and model is origin.contents.model else model
    if provenance is not None and (own := _own_places(places, provenance)):
        target.guard = functools.partial(_unless_replaced, path, own, provenance, config)
        _check_not_replaced(present := _present(own), provenance, config)
        if not config.allow_loss:
            _check_nothing_lost(present, derived, provenance, config)
    elif provenance is not None and not config.allow_loss:
        for removed in filter(provenance.has_part, places[1:]):
            raise _destroying(removed, provenance.place)
    if config.allow_loss:
        return
    if provenance is not None and provenance.has_part(path):
        if origin is None:
            raise _destroying(path, provenance.place)
        _check_nothing_lost(path, derived, provenance, config)  # `check_target` let an only shard pass.
    if provenance is not None and len(places) > 1:
        _check_source_is_whole(places, derived, provenance, config)
    for removed in filter(os.path.isfile, places[1:]):
        _check_overlays(removed, config, None)
    if os.path.isfile(path):
        _check_no_owner(places, format, provenance, origin)
        is_index = format is GraphDumpFormat.SAFETENSORS and path.lower().endswith(".index.json")
        if format in _BASE_FORMATS and not is_index:
            target.review = functools.partial(_check_overlays, path, config)
        else:
            _check_overlays(path, config, None)
    elif is_url(path) and is_named_like_a_part(path):  # Looking costs a request.
        _check_no_owner(places, format, provenance, origin)


def _own_places(places: list[str], provenance: Provenance) -> list[str]:
    """Nothing unless one is the model's own file, which then comes first."""
    if (source := provenance.place) is None:
        return []
    for place in places:
        # A save in the other form may have removed the file that was read.
        is_named_alike = len(places) > 1 and os.path.basename(place) == os.path.basename(source)
        if is_same_place(place, source) or (
            is_named_alike and os.path.realpath(place) == os.path.realpath(source)
        ):
            return sorted(places, key=place.__ne__)
    return []


def _present(own: list[str]) -> str:
    """Where the model is by now."""
    return next(filter(has_content, own), own[0]) if len(own) > 1 else own[0]


def _destroying(part: str, model: str | None) -> SerializationError:
    return SerializationError(
        f"{shown(part)}: writing it would destroy the model {shown(model or '')}; "
        f"name another file, {_ACCEPT}"
    )


def _check_source_is_whole(
    places: list[str], derived: Model | None, provenance: Provenance, config: GraphDumpConfig
) -> None:
    """For a model that was read from a shard of the set that the save removes."""
    if (source := provenance.place) is None or is_same_place(places[0], source):
        return
    index = max(places, key=len)  # Its name is the single file's, and more.
    if is_url(index) and not source.startswith(os.path.dirname(index)):
        return
    shards = shards_of(index) if has_content(index) else []
    if not any(is_same_place(source, shard) for shard in shards):
        return
    if len(shards) > 1:
        raise SerializationError(
            f"{shown(places[0])}: would replace the model {shown(index)} with just one of its {len(shards)} "
            f"shards; load the index, name another file, {_ACCEPT}"
        )
    _check_nothing_lost(source, derived, provenance, config)


def _check_no_owner(
    places: list[str], format: GraphDumpFormat, provenance: Provenance | None, origin: Origin | None
) -> None:
    """The target may be a shard or the external data of a model that this save knows nothing of."""
    if not has_content(path := places[0]) or not (owners := owners_of(path)):
        return
    was_read = (origin is not None and origin.is_made_of(path)) or (
        provenance is not None and is_same_place(path, provenance.place or "")
    )
    if was_read and identify(path).format is format:
        return
    for owner in owners:
        # An index of this file alone is its other form, and goes with it.
        if owner not in places or len(shards_of(owner)) > 1:
            raise _destroying(path, owner)


@contextlib.contextmanager
def _unless_replaced(
    path: str, own: list[str], provenance: Provenance, config: GraphDumpConfig
) -> Iterator[None]:
    _check_not_replaced(_present(own), provenance, config)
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
    from fbmodel.formats.fbm.dependents import broken_overlays  # The save of a new file does without it.

    new = None
    if written is not None:
        written.seek(0)
        new = InputFile(written)
        new.path = os.path.abspath(path)  # It may have a base of its own beside it.
    overlays = broken_overlays(path, new, config.limits)
    folder = os.path.realpath(os.path.dirname(path))
    return first_few([overlay.removeprefix(folder + os.sep) for overlay in overlays])
