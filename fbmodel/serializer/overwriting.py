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
    if is_same_place(target.path, source.path or source.name):
        if is_guess and format is not origin.format:
            raise SerializationError(
                f"{target.name}: saving would replace this {origin.found.kind} file with an .fbm file under "
                "its name; name a new file, or give the format"
            )
        return
    # An index's only shard holds the whole model, before and after.
    is_only_shard = len(others) == 1 and is_same_place(target.path, others[0].path or others[0].name)
    if not (is_only_shard and format is origin.format is probe(others[0]).format):
        check_elsewhere(origin, target.path)


def check_elsewhere(origin: Origin, location: str) -> None:
    """For writing anything but the model itself."""
    if origin.is_made_of(location):
        model = origin.folder or origin.source.name
        raise SerializationError(f"{location}: writing it would destroy the model {model}; name another file")
