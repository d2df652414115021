"""Refuse to replace a model, or a part of one, with something that is not that model."""

import contextlib
import os

from fbmodel.errors import FbmodelError, SerializationError
from fbmodel.formats.origin import Origin
from fbmodel.identification.probing import identify, probe
from fbmodel.options import DEFAULT_LOAD, GraphDumpFormat
from fbmodel.serializer.opening import open_model
from fbmodel.storage import OutputFile
from fbmodel.storage.places import is_same_place, named_descriptor
from fbmodel.storage.urls import local_path


def check_target(origin: Origin, target: OutputFile, format: GraphDumpFormat, *, is_guess: bool) -> None:
    """A model may replace its own file. `is_guess` says that nobody asked for `format`."""
    if target.path is None or not origin.is_made_of(target.path):
        return
    source, *others = origin.files
    is_index = bool(others) and origin.found.kind != origin.format.value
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


def has_content(location: str) -> bool:
    """Whether writing there would replace a local file that is not empty."""
    path = local_path(location)
    return os.path.isfile(path) and os.path.getsize(path) > 0 and named_descriptor(path) is None


def check_no_model(location: str) -> None:
    """For writing what is no model, over a file that may belong to any."""
    if has_content(location) and (found := identify(local_path(location))).format:
        raise SerializationError(
            f"{location}: is a model ({found.kind}), and this would replace it; name another file"
        )
    check_not_external_data(location)


def check_not_external_data(location: str) -> None:
    """Only the ONNX file that refers to such a file can tell what it is."""
    if not has_content(location) or identify(path := local_path(location)).format:
        return
    folder = os.path.dirname(path)
    with contextlib.suppress(PermissionError):
        for name in os.listdir(folder or os.curdir):
            if name.lower().endswith(".onnx") and _refers_to(model := os.path.join(folder, name), path):
                raise SerializationError(
                    f"{location}: writing it would destroy the model {model}; name another file"
                )


def _refers_to(model: str, path: str) -> bool:
    try:
        return os.path.isfile(model) and open_model(model, None, DEFAULT_LOAD)[1].is_made_of(path)
    except (FbmodelError, OSError):
        return path.startswith(model)  # It cannot be read here, so its name has to do.
