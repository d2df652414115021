"""Write a model as several safetensors files, and the index that lists them."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from fbmodel.errors import SerializationError
from fbmodel.formats.lossy import Entry
from fbmodel.formats.progress import Meter
from fbmodel.formats.safetensors.probe import SHARD_INDEX_SUFFIX
from fbmodel.formats.safetensors.writer import losses, metered_entries, write
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpConfig
from fbmodel.storage import OutputFile, Written
from fbmodel.storage.places import is_same_place

__all__ = ["dump", "losses", "split", "together", "write_shards"]


def dump(model: Model, target: OutputFile, config: GraphDumpConfig) -> Written:
    entries, meter = metered_entries(model, config)
    return write_shards(split(entries, config.max_shard_size), model.metadata, target, meter, config.durable)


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
    shards: list[list[Entry]], metadata: Mapping[str, Any], index: OutputFile, meter: Meter, durable: bool
) -> Written:
    """No file is replaced until all have been written, and the index is the last."""
    if not any(shards):
        raise SerializationError(f"{index.name}: a shard index must list a tensor, and this model has none")
    if not index.has_folder():
        raise SerializationError(f"{index.name}: shards need a folder to lie in; give a path")
    stem, written, homes = index.path_in_folder()[: -len(SHARD_INDEX_SUFFIX)], [], dict[str, str]()
    with contextlib.ExitStack() as unfinished:
        listing = unfinished.enter_context(index.sequential(durable=durable))
        for number, entries in enumerate(shards, start=1):
            path = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
            shard = index.companion(path)
            if any(is_same_place(path, spared) for spared in index.spared):
                raise SerializationError(
                    f"{shard.name}: writing it would destroy the source; name another index"
                )
            stream = unfinished.enter_context(shard.sequential(durable=durable))
            written.append(write(entries, metadata, stream, meter, shard.name))
            stream.flush()
            homes |= dict.fromkeys((entry.name for entry in entries), os.path.basename(path))
        total = sum(shard.tensor_bytes for shard in written)
        listing.write(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2).encode())
    return together([*written, listing.written(0)])


def together(files: Sequence[Written]) -> Written:
    sizes, tensor_sizes, hashes = zip(*files, strict=True)
    return Written(sum(sizes), sum(tensor_sizes), xxhash.xxh3_128_hexdigest("".join(hashes).encode()))
