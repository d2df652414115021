"""Write an .fbm file that leaves in a base what the base has."""

import logging
import os
import posixpath
from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from fbmodel.errors import SerializationError
from fbmodel.formats.fbm.bases import open_base
from fbmodel.formats.fbm.lending import ModelLender
from fbmodel.formats.fbm.tensor_store import TensorStore
from fbmodel.formats.fbm.writer import Draft
from fbmodel.formats.origin import Origin
from fbmodel.ir.model import Model
from fbmodel.ir.plan import Plan
from fbmodel.options import GraphDumpConfig, GraphDumpFormat
from fbmodel.storage import InputFile, OutputFile, Written, open_input
from fbmodel.storage.places import is_same_place, location_from
from fbmodel.storage.urls import is_url

_log = logging.getLogger("fbmodel")


def base_for(
    target: OutputFile, format: GraphDumpFormat, config: GraphDumpConfig, origin: Origin | None
) -> TensorStore:
    """`config.base`, opened and found fit, before any work is done. `origin` is that of the model."""
    if format is not GraphDumpFormat.FLATBUFFERS:
        raise SerializationError(
            f"{target.name}: only an .fbm file can have a base, and this would be {format.value}"
        )
    file = open_input(config.base)
    if file.path is None and not is_url(file.name):
        raise SerializationError(f"{target.name}: its base must be given by a path or a URL")
    if target.path is not None and is_same_place(target.path, file.place):
        raise SerializationError(
            f"{target.name}: an overlay would destroy its own base here; name another file for it"
        )
    if (
        target.path
        and _stored_path(target, file) is None
        and _file_name(file.place) == _file_name(target.path)
    ):
        raise SerializationError(
            f"{target.name}: its base {file.name} is outside its folder, and has the "
            "same name, so could never be put beside it; keep the base under another name or in a "
            "subfolder"
        )
    # Views of a file that is open already are known by their place, and need not be read.
    opened = [own for own in (origin.files if origin else ()) if _is_same_state(own, file)]
    return open_base(next(iter(opened), file), config.limits, target.name)


def dump_overlay(
    model: Model, plans: Sequence[Plan], base: TensorStore, target: OutputFile, config: GraphDumpConfig
) -> Written:
    file = base.index.source
    path = _stored_path(target, file)
    with base.index.in_use():
        lender = ModelLender(base, path or _file_name(file.place))
        written = Draft(model, config, plans, lender).write(target)
    name, base_name = target.name, file.name
    if lender.in_other_layout:
        _log.warning(
            "%s: holds %s bytes that %s has too, but not in the order that its plans read; "
            "prepare the base here first, and then this file again",
            name,
            f"{lender.in_other_layout:,}",
            base_name,
        )
    elif not lender.lent:
        _log.warning("%s: is a whole file, because it has no tensor in common with %s", name, base_name)
    if lender.lent and path is None and target.has_folder():
        _log.warning(
            "%s: its base %s is outside its folder; put it or a link to it beside it", name, base_name
        )
    return written


def _is_same_state(first: InputFile, second: InputFile) -> bool:
    if first.mode == "cow" or not is_same_place(first.place, second.place):
        return False
    # An .fbm file's first bytes hold the checksum of its index.
    return first.identity == second.identity and first.head == second.head


def _stored_path(target: OutputFile, base: InputFile) -> str | None:
    return location_from(target.path, base.place) if target.path and target.has_folder() else None


def _file_name(place: str) -> str:
    return unquote(posixpath.basename(urlsplit(place).path)) if is_url(place) else os.path.basename(place)
