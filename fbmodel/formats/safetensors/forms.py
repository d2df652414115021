"""NAME.safetensors, and NAME.safetensors.index.json with its shards, are two forms of one model.

Where both exist, transformers takes the first and diffusers the second. So saving one removes the other.
"""

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterator

from fbmodel.errors import SerializationError
from fbmodel.formats.safetensors.probe import SHARD_INDEX_SUFFIX
from fbmodel.formats.safetensors.shards import read_index
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpConfig, GraphLoadConfig, Limits
from fbmodel.storage import InputFile, OutputFile, system
from fbmodel.storage.file_set import FileSet, Kind, lock_of, taking_turns
from fbmodel.storage.places import is_same_place
from fbmodel.storage.urls import is_url, without_credentials

_INDEX = ".index.json"


def beside(name: str) -> str:
    """With its folder resolved. Libraries look for shards beside the name, even if that is a link."""
    folder, own = os.path.split(name)
    return name if is_url(name) else os.path.join(os.path.realpath(folder), own)


def single_name(index: str) -> str:
    return index[: -len(_INDEX)]


def shard_files(index: str, spared: Collection[str], limits: Limits) -> FileSet:
    def other_indexes(names: Collection[str]) -> list[str]:
        return [name for name in names if ".index." in name and name.endswith(".json")]

    return FileSet(
        index, Kind(functools.partial(_shards, limits), other_indexes, takes_hard_links=True), spared
    )


def stale_shards(files: FileSet) -> list[str]:
    """The numbered files that the old index names, and those of its name that an earlier count left."""
    own = re.compile(rf"{re.escape(files.name[: -len(SHARD_INDEX_SUFFIX)])}-\d+-of-\d+\.safetensors")
    named = (name for name in files.old or () if re.search(r"-\d+-of-\d+\..*safetensors$", name))
    return sorted({*named, *filter(own.fullmatch, files.listing or ())})


def check_removable(other: str, model: Model, target: OutputFile, config: GraphDumpConfig) -> None:
    """For the form that a save is about to remove."""
    is_source = any(is_same_place(other, place) for place in target.spared)
    if is_source and not config.allow_loss and model.metadata.keys() & {"cast", "quantization"}:
        raise SerializationError(
            f"{target.name}: this would replace its source, {without_credentials(other)}, with a narrowed "
            "copy; save into another folder, or accept that with allow_loss=True (--allow-loss)"
        )
    if not is_url(other) and system.is_held(other):
        raise PermissionError(
            f"{other}: is mapped or open, so Windows cannot remove it, and it would hide the new model; "
            "close that model, load it with mode='read', or save into another folder"
        )


@contextlib.contextmanager
def replacing_shards(
    model: Model, target: OutputFile, config: GraphDumpConfig
) -> Iterator[tuple[OutputFile, bool]]:
    """Around the save of a single file. Yields where to write it, and whether it must be synced."""
    if target.path is None or not target.path.endswith(".safetensors"):
        yield target, config.durable
        return
    index = target.path + _INDEX
    if has_index := _exists(index):
        check_removable(index, model, target, config)
    if has_index and not is_url(index) and not os.path.lexists(target.path):
        # It is as private as the model that it replaces.
        yield OutputFile(index).companion(target.path), True
    else:
        yield target, config.durable or has_index
    if not (has_index or (not is_url(index) and any(map(os.path.lexists, (lock_of(index), index))))):
        return
    with taking_turns(index := beside(index)):
        is_source = any(is_same_place(index, place) for place in target.spared)
        files = shard_files(index, () if is_source else target.spared, config.limits)
        single, old = single_name(files.name), files.old or set()
        # A later save of shards may have removed the file, and an index may have it as one shard of several.
        if files.has(single) and not (single in old and len(old) > 1):
            files.dissolve(stale_shards(files))


def _exists(place: str) -> bool:
    if not is_url(place):
        return os.path.lexists(place)
    from fbmodel.storage.remote.objects import exists

    return exists(place)


def _shards(limits: Limits, index: InputFile) -> Collection[str]:
    return read_index(index, GraphLoadConfig(limits=limits)).names
