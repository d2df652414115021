"""Refuse to replace a model, or a part of one, with something that is not that model."""

import os

from fbmodel.errors import SerializationError
from fbmodel.formats.origin import Origin
from fbmodel.formats.part_names import SHARD_INDEX_SUFFIX
from fbmodel.formats.registry import codec_for
from fbmodel.identification.probing import identify, probe
from fbmodel.options import GraphDumpFormat
from fbmodel.serializer.parts import owners_of
from fbmodel.storage import OutputFile
from fbmodel.storage.paths import is_same_place, named_descriptor
from fbmodel.storage.remote.filesystems import object_size
from fbmodel.storage.urls import is_url, local_path, without_credentials


def check_target(origin: Origin, target: OutputFile, format: GraphDumpFormat, *, is_guess: bool) -> None:
    """A model may replace its own file. `is_guess` says that nobody asked for `format`."""
    if target.path is None or not origin.is_made_of(target.path):
        return
    source, *others = origin.files
    is_index = bool(others) and origin.found.kind != origin.format.value
    is_named_index = format is origin.format and target.name.lower().endswith(SHARD_INDEX_SUFFIX)
    if is_index and is_named_index and is_same_place(target.path, source.place):
        return  # It is written as shards again.
    # An index's only shard holds the whole model, before and after.
    whole = others[0] if is_index and len(others) == 1 else None if is_index else source
    # A descriptor is written in place, over the bytes that are being read.
    if (
        whole is None
        or not target.has_folder()
        or not is_same_place(target.path, whole.place)
        or (is_index and not format is origin.format is probe(whole).format)
    ):
        check_elsewhere(origin, target.path)
    elif is_guess and format is not origin.format:
        raise SerializationError(
            f"{target.name}: saving would replace this {origin.found.kind} file with an .fbm file under "
            "its name; name a new file, or give the format"
        )


def still_needed(origin: Origin, target: OutputFile) -> tuple[str, ...]:
    """The source's files, unless the source itself is about to be replaced."""
    if target.path is not None and is_same_place(target.path, origin.source.place):
        return ()
    return tuple(file.place for file in origin.files)


def check_elsewhere(origin: Origin, location: str) -> None:
    """For writing anything but the model itself."""
    if origin.is_made_of(location):
        model = origin.folder or origin.source.name
        raise SerializationError(
            f"{OutputFile(location).name}: writing it would destroy the model {model}; name another file"
        )


def replaced_places(path: str, format: GraphDumpFormat | None) -> list[str]:
    """The names whose models a save replaces or removes, `path` first. They need not exist."""
    other = format and codec_for(format).other_form(path)
    return [path, other] if other else [path]


def has_content(location: str) -> bool:
    """Whether writing there would replace a file that is not empty."""
    if is_url(path := local_path(location)):
        return bool(object_size(path))
    return os.path.isfile(path) and os.path.getsize(path) > 0 and named_descriptor(path) is None


def check_no_model(location: str) -> None:
    """For writing what is no model, over a file that may belong to any."""
    if not has_content(location):
        return
    if (found := identify(local_path(location))).format:
        raise SerializationError(
            f"{without_credentials(location)}: is a model ({found.kind}), and this would replace it; "
            "name another file"
        )
    check_no_part(location)


def check_no_part(location: str) -> None:
    """For a file that `has_content`."""
    if owners := owners_of(local_path(location)):
        raise SerializationError(
            f"{without_credentials(location)}: writing it would destroy the model "
            f"{without_credentials(owners[0])}; name another file"
        )
