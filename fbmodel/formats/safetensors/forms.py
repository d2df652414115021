"""NAME.safetensors, and NAME.safetensors.index.json with its shards, are two forms of one model.

Where both exist, transformers takes the first and diffusers the second. So saving one removes the other.
"""

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterator

from fbmodel.formats.part_names import may_be_index
from fbmodel.formats.safetensors.probe import is_shard_index
from fbmodel.formats.safetensors.shards import read_index
from fbmodel.options import GraphDumpConfig, GraphLoadConfig, Limits
from fbmodel.storage import InputFile, OutputFile
from fbmodel.storage.atomic import check_not_held
from fbmodel.storage.file_set import FileSet, Kind, lock_of, locking_set
from fbmodel.storage.paths import is_same_place
from fbmodel.storage.remote.filesystems import object_size
from fbmodel.storage.urls import is_url

_INDEX = ".index.json"


def beside(name: str) -> str:
    """With its folder resolved. Libraries look for shards beside the name, even if that is a link."""
    folder, own = os.path.split(name)
    return name if is_url(name) else os.path.join(os.path.realpath(folder), own)


def single_name(index: str) -> str:
    return index[: -len(_INDEX)]


def shard_files(index: str, spared: Collection[str], limits: Limits) -> FileSet:
    kind = Kind(
        functools.partial(_shards, limits), functools.partial(filter, may_be_index), takes_hard_links=True
    )
    return FileSet(index, kind, spared)


def stale_shards(files: FileSet) -> list[str]:
    """The numbered files that the old index names."""
    return sorted(name for name in files.old or () if re.search(r"-\d+-of-\d+\..*safetensors$", name))


def in_place_of(other: str, target: OutputFile) -> OutputFile:
    """The target, as private as the form that it replaces."""
    file = OutputFile(other).companion(target.path_in_folder())
    file.guard = target.guard
    return file


@contextlib.contextmanager
def replacing_shards(target: OutputFile, config: GraphDumpConfig) -> Iterator[tuple[OutputFile, bool]]:
    """Around the save of a single file. Yields where to write it, and whether it must be synced."""
    if target.path is None or not target.path.endswith(".safetensors"):
        yield target, config.durable
        return
    index = target.path + _INDEX
    has_index = object_size(index) is not None if is_url(index) else os.path.lexists(index)
    if has_index and not is_url(index):
        check_not_held(index)  # It could not be removed, and would hide the new model.
    if has_index and not is_url(index) and not os.path.lexists(target.path):
        yield in_place_of(index, target), True
    else:
        yield target, config.durable or has_index
    if not (has_index or (not is_url(index) and any(map(os.path.lexists, (lock_of(index), index))))):
        return
    with locking_set(index := beside(index)):
        is_source = any(is_same_place(index, place) for place in target.spared)
        files = shard_files(index, () if is_source else target.spared, config.limits)
        single, old = single_name(files.name), files.old or set()
        # A later save of shards may have removed the file, and an index may have it as one shard of several.
        if files.has(single) and not (single in old and len(old) > 1):
            files.dissolve(stale_shards(files))


def _shards(limits: Limits, index: InputFile) -> Collection[str]:
    if not index.name.endswith(".json") and not is_shard_index(index):
        return ()
    return read_index(index, GraphLoadConfig(limits=limits)).names
