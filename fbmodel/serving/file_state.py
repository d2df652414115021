"""The files on which a served model depends, and whether any has changed."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from fbmodel.errors import FbmodelError
from fbmodel.formats.fbm.bases import base_path
from fbmodel.formats.fbm.foreign import part_names
from fbmodel.formats.fbm.header import BASE, has_magic, read_header
from fbmodel.formats.fbm.index import Index
from fbmodel.options import GraphLoadConfig, Limits
from fbmodel.storage.input import FileIdentity, InputFile
from fbmodel.storage.paths import is_inside_folder, paths_beside, signature_place
from fbmodel.storage.watch import FileChangedError

# By path. None is a file that is not there, and may come.
Watched = dict[str, FileIdentity | None]
# An .fbm base, the shard index that it borrows from, and a shard.
_LONGEST_CHAIN = 3


class FileState(NamedTuple):
    file: FileIdentity
    bases: Watched
    signatures: Watched

    @classmethod
    def of(cls, path: str, file: FileIdentity, config: GraphLoadConfig) -> "FileState":
        return cls(file, _bases_of(path, config.limits), _signatures_of(path) if config.key else {})

    def is_current(self, file: FileIdentity) -> bool:
        return self.file == file and _is_unchanged(self.bases) and _is_unchanged(self.signatures)


def _bases_of(path: str, limits: Limits, depth: int = _LONGEST_CHAIN) -> Watched:
    """Where an overlay's base is looked for, up to where it is, and likewise each file that it names."""
    watched: Watched = {}
    for location in filter(is_inside_folder, _named_by(path, limits) if depth else ()):
        for place in paths_beside(path, location):
            watched[place] = _identity(place)
            if os.path.isfile(place):
                watched |= _bases_of(place, limits, depth - 1)
                break
    return watched


def _named_by(path: str, limits: Limits) -> Sequence[str]:
    try:
        if not has_magic(source := InputFile(path)):
            return part_names(source, limits)
        if read_header(source).required_features & BASE:
            return [base_path(Index(source, limits))]
    except FileChangedError:  # The load may come after the writer, and would then watch no base.
        raise
    except (FbmodelError, OSError):  # The load will say what is wrong.
        pass
    return ()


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
