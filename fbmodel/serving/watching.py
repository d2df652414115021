"""The files on which a served model depends, and whether any has changed."""

import os
from typing import NamedTuple

from fbmodel.errors import FbmodelError
from fbmodel.formats.fbm.bases import base_path
from fbmodel.formats.fbm.header import BASE, read_header
from fbmodel.formats.fbm.index import Index
from fbmodel.options import GraphLoadConfig, Limits
from fbmodel.storage.input import FileIdentity, InputFile
from fbmodel.storage.places import is_inside_folder, paths_beside, signature_place
from fbmodel.storage.watch import FileChangedError

# By path. None is a file that is not there, and may come.
Watched = dict[str, FileIdentity | None]


class FileState(NamedTuple):
    file: FileIdentity
    bases: Watched
    signatures: Watched

    @classmethod
    def of(cls, path: str, file: FileIdentity, config: GraphLoadConfig) -> "FileState":
        return cls(file, _bases_of(path, config.limits), _signatures_of(path) if config.key else {})

    def is_current(self, file: FileIdentity) -> bool:
        return self.file == file and _is_unchanged(self.bases) and _is_unchanged(self.signatures)


def _bases_of(path: str, limits: Limits) -> Watched:
    """Where an overlay's base is looked for, in order."""
    try:
        source = InputFile(path)
        if read_header(source).required_features & BASE:
            location = base_path(Index(source, limits))
            if is_inside_folder(location):
                return {base: _identity(base) for base in paths_beside(path, location)}
    except FileChangedError:  # The load may come after the writer, and would then watch no base.
        raise
    except (FbmodelError, OSError):  # The load will say what is wrong.
        pass
    return {}


def _signatures_of(path: str) -> Watched:
    return {place: _identity(place) for place in map(signature_place, (path, os.path.realpath(path)))}


def _is_unchanged(watched: Watched) -> bool:
    return not watched or all(_identity(path) == identity for path, identity in watched.items())


def was_written_over(path: str, identity: FileIdentity) -> bool:
    """Whether the bytes that a mapping of it shows may be others now. Replacing a file leaves them alone."""
    now = _identity(path)
    return now is not None and now != identity and now[:2] == identity[:2]


def _identity(path: str) -> FileIdentity | None:
    try:
        return FileIdentity.of(os.stat(path))
    except OSError:
        return None
