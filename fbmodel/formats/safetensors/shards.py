"""Read a `*.index.json` and the shards that it names, which may be PyTorch checkpoints too."""

from typing import Any, cast

from fbmodel import formats
from fbmodel.errors import CorruptFileError
from fbmodel.formats.detect import checked_format
from fbmodel.formats.safetensors.reader import LENGTH_BYTES, read_json_object
from fbmodel.formats.stored import Record, StoredTensors
from fbmodel.ir.literals import encode_literal
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpFormat, GraphLoadConfig
from fbmodel.storage import InputFile

# These follow from the tensors, and would go stale in a file that is edited later.
_DERIVED_KEYS = ("total_size", "total_parameters")


def is_index(source: InputFile) -> bool:
    """A header's length ends in four zero bytes, which no text has."""
    head = source.read(0, min(source.size, LENGTH_BYTES)).tobytes()
    return len(head) == LENGTH_BYTES and any(head[4:])


def load_shards(source: InputFile, config: GraphLoadConfig) -> Model:
    index = read_json_object(source, 0, source.size, config.limits)
    homes, own_metadata = index.get("weight_map"), index.get("metadata") or {}
    if not homes or not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise CorruptFileError(f"{source.name}: a shard index needs a weight_map from tensors to file names")
    if not isinstance(own_metadata, dict):
        raise CorruptFileError(f"{source.name}: the metadata of a shard index must be a JSON object")
    metadata = {key: value for key, value in own_metadata.items() if key not in _DERIVED_KEYS}
    tables = {}
    for home in sorted(set(homes.values())):
        shard = _load_shard(source.sibling(home), config)
        tables[home] = cast(StoredTensors, shard.tensors).records
        _merge_metadata(metadata, shard, home)
    records: dict[str, Record] = {}
    for name, home in homes.items():
        if name not in tables[home]:
            raise CorruptFileError(
                f"{source.name}: places tensor {name!r} in {home!r}, which lacks it; "
                "fetch the index and its shards again, from one revision"
            )
        records[name] = tables[home][name]
    for home, table in tables.items():
        for name in (name for name in table if name not in homes):
            if records.setdefault(name, table[name]) is not table[name]:
                raise CorruptFileError(f"{source.name}: tensor {name!r} is in {home!r} and in another shard")
    config.limits.check("max_tensors", len(records), f"{source.name}: the number of tensors")
    return Model(StoredTensors(records), metadata=metadata)


def _load_shard(shard: InputFile, config: GraphLoadConfig) -> Model:
    format = checked_format(shard)
    if format is GraphDumpFormat.PYTORCH or (format is GraphDumpFormat.SAFETENSORS and not is_index(shard)):
        return cast(Model, formats.codec_for(format).load(shard, config))
    raise CorruptFileError(f"{shard.name}: a shard must be a safetensors file or a PyTorch checkpoint")


def _merge_metadata(merged: dict[str, Any], shard: Model, home: str) -> None:
    """Where shards disagree, the later one's value is kept under its file name."""
    for key, value in shard.metadata.items():
        if encode_literal(merged.setdefault(key, value)) != encode_literal(value):
            merged[f"{home}:{key}"] = value
