"""Refuse a save that would destroy the model that it was loaded from."""

from fbmodel.errors import SerializationError
from fbmodel.formats.origin import Origin
from fbmodel.identification.probing import probe
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import OutputFile
from fbmodel.storage.places import is_same_place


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
