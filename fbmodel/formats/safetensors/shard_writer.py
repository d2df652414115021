"""Write a model as several safetensors files, and the index that lists them."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from fbmodel.errors import SerializationError
from fbmodel.formats.lossy import Entry
from fbmodel.formats.part_names import SHARD_INDEX_SUFFIX
from fbmodel.formats.progress import ProgressMeter
from fbmodel.formats.safetensors.forms import beside, in_place_of, shard_files, single_name, stale_shards
from fbmodel.formats.safetensors.writer import losses, metered_entries, write
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpConfig
from fbmodel.storage import OutputFile, Written
from fbmodel.storage.atomic import check_not_held
from fbmodel.storage.file_set import head_place, locking_set
from fbmodel.storage.urls import is_url

__all__ = ["dump", "losses", "split", "together", "write_shards"]


def dump(model: Model, target: OutputFile, config: GraphDumpConfig) -> Written:
    entries, meter = metered_entries(model, config)
    if not is_url(single := single_name(target.path or target.name)):
        check_not_held(single)  # It could not be removed, and would hide the new model.
    return write_shards(split(entries, config.max_shard_size), model.metadata, target, meter, config)


def split(entries: Sequence[Entry], most_bytes: int) -> list[list[Entry]]:
    """In order. A tensor that is larger than a shard gets one to itself."""
    shards, filled = [list[Entry]()], 0
    for entry in entries:
        if shards[-1] and filled + entry.info.nbytes > most_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(entry)
        filled += entry.info.nbytes
    return shards


def write_shards(
    shards: list[list[Entry]],
    metadata: Mapping[str, Any],
    index: OutputFile,
    meter: ProgressMeter,
    config: GraphDumpConfig,
) -> Written:
    """They replace the model of that name as one, whether it was in shards or in a single file."""
    if not any(shards):
        raise SerializationError(f"{index.name}: a shard index must list a tensor, and this model has none")
    if not index.has_folder():
        raise SerializationError(f"{index.name}: shards need a folder to lie in; give a path")
    if os.path.dirname(head_place(path := index.path_in_folder())) != os.path.dirname(place := beside(path)):
        raise SerializationError(
            f"{index.name}: is a link into another folder, and shards cannot change in both as one; "
            "name the file that it leads to, or remove the link"
        )
    stem = os.path.basename(place)[: -len(SHARD_INDEX_SUFFIX)]
    named = {f"{stem}-{n:05}-of-{len(shards):05}.safetensors": own for n, own in enumerate(shards, start=1)}
    written: list[Written] = []

    def render(homes: Mapping[str, str]) -> bytes:
        total = sum(shard.tensor_bytes for shard in written)
        listed = {entry.name: homes[name] for name, entries in named.items() for entry in entries}
        return json.dumps({"metadata": {"total_size": total}, "weight_map": listed}, indent=2).encode()

    with locking_set(place):
        files = shard_files(place, index.spared, config.limits)
        if shared := next(filter(files.is_shared, named), None):
            raise SerializationError(
                f"{files.shown(shared)}: writing it would destroy the source or another index's model; "
                "name another index"
            )
        has_single = files.has(single := single_name(files.name))
        if has_single and files.is_named_elsewhere(single):
            raise SerializationError(
                f"{files.shown(single)}: would hide the shards, and another index needs it; use another name"
            )
        # The new files are as private as the one that they replace.
        like = OutputFile(files.place(single)) if has_single else None
        index = in_place_of(files.place(single), index) if like and not files.has(files.name) else index
        durable = config.durable or has_single
        with files.replacing(index, render, stale_shards(files), durable=durable, like=like) as head:
            for name, entries in named.items():
                with files.part(name) as stream:
                    written.append(write(entries, metadata, stream, meter, files.shown(name)))
        if has_single:
            files.remove(single)
    return together([*written, *head])


def together(files: Sequence[Written]) -> Written:
    sizes, tensor_sizes, hashes = zip(*files, strict=True)
    return Written(sum(sizes), sum(tensor_sizes), xxhash.xxh3_128_hexdigest("".join(hashes).encode()))
