"""Whether a link in a model's folder leads to a file of that model, or to any of the user's."""

import os
from pathlib import PurePath

from fbmodel.errors import SerializationError
from fbmodel.storage.input import InputFile
from fbmodel.storage.paths import is_named_by_content


def leads_outside(path: str, *folders: str) -> bool:
    """A hidden file or folder is no part of the one that it lies in."""
    real = PurePath(os.path.realpath(path))
    homes = filter(real.is_relative_to, map(os.path.realpath, folders))
    return not is_named_by_content(str(real)) and all(
        any(step.startswith(".") for step in real.relative_to(home).parts) for home in homes
    )


def open_part(source: InputFile, location: str) -> InputFile:
    """A shard or external data. If `source` is a link too, its parts may lie where it leads."""
    part = source.sibling(location)
    if source.path is None or part.path is None:
        return part
    if (os.path.dirname(location) or os.path.islink(part.path)) and leads_outside(
        part.path, os.path.dirname(source.path), os.path.dirname(os.path.realpath(source.path))
    ):
        raise SerializationError(
            f"{source.name}: refers to {location!r}, which is a link to {os.path.realpath(part.path)!r}, "
            "outside its folder; if that file is the model's, copy or move it there"
        )
    return part
