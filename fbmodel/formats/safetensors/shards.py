"""Read a `*.index.json` and the shards that it names, which may be PyTorch checkpoints too."""

import functools
from collections.abc import Sequence
from typing import Any

from fbmodel.errors import CorruptFileError
from fbmodel.formats.codec import Checked, Contents, Part, Split
from fbmodel.formats.safetensors.reader import read_json_object
from fbmodel.formats.stored import Record, StoredTensors, records_of
from fbmodel.ir.literals import encode_literal
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpFormat, GraphLoadConfig, Limits
from fbmodel.storage import InputFile

# These follow from the tensors, and would go stale in a file that is edited later.
_DERIVED_KEYS = ("total_size", "total_parameters")


def read_index(source: InputFile, config: GraphLoadConfig) -> Split:
    index = read_json_object(source, 0, source.size, config.limits)
    weight_map, own_metadata = index.get("weight_map"), index.get("metadata") or {}
    if (
        not weight_map
        or not isinstance(weight_map, dict)
        or not all(isinstance(file, str) for file in weight_map.values())
    ):
        raise CorruptFileError(f"{source.name}: a shard index needs a weight_map from tensors to file names")
    if not isinstance(own_metadata, dict):
        raise CorruptFileError(f"{source.name}: the metadata of a shard index must be a JSON object")
    metadata = {key: value for key, value in own_metadata.items() if key not in _DERIVED_KEYS}
    names = sorted(set(weight_map.values()))
    join = functools.partial(_join, source, weight_map, names, metadata, config.limits)
    return Split(names, (GraphDumpFormat.SAFETENSORS, GraphDumpFormat.PYTORCH), join)


def _join(
    source: InputFile,
    weight_map: dict[str, str],
    names: list[str],
    metadata: dict[str, Any],
    limits: Limits,
    shards: Sequence[Part],
) -> Contents:
    tables = {}
    for file, shard in zip(names, shards, strict=True):
        tables[file] = records_of(shard.contents.model.tensors)
        _merge_metadata(metadata, shard.contents.model, file)
    records: dict[str, Record] = {}
    for name, file in weight_map.items():
        if name not in tables[file]:
            raise CorruptFileError(
                f"{source.name}: places tensor {name!r} in {file!r}, which lacks it; "
                "fetch the index and its shards again, from one revision"
            )
        records[name] = tables[file][name]
    for file, table in tables.items():
        for name in (name for name in table if name not in weight_map):
            if records.setdefault(name, table[name]) is not table[name]:
                raise CorruptFileError(f"{source.name}: tensor {name!r} is in {file!r} and in another shard")
    limits.check("max_tensors", len(records), f"{source.name}: the number of tensors")
    # safetensors has neither checksums nor pickles, but PyTorch shards have both.
    checks, hazards = [s.contents.verify for s in shards], [s.contents.hazards for s in shards]
    return Contents(
        Model(StoredTensors(records), metadata=metadata),
        lambda: Checked.of([verify() for verify in checks]),
        hazards=lambda: [name for find in hazards for name in find()],
    )


def _merge_metadata(merged: dict[str, Any], shard: Model, file: str) -> None:
    """Where shards disagree, the later one's value is kept under its file name."""
    for key, value in shard.metadata.items():
        if encode_literal(merged.setdefault(key, value)) != encode_literal(value):
            merged[f"{file}:{key}"] = value
