"""Read a GGUF file, or all the parts of a split one."""

import re
from functools import partial
from typing import Any

import numpy as np

from fbmodel.errors import CorruptFileError, SerializationError, UnsupportedFormatError
from fbmodel.formats.detect import checked_format
from fbmodel.formats.gguf.cursor import Cursor
from fbmodel.formats.gguf.layout import ALIGNMENT_RULE, TENSOR_TYPES, alignment_of
from fbmodel.formats.stored import Stored, StoredTensors, check_disjoint, declared_info
from fbmodel.ir.lazy_dict import Deferred, LazyDict
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import TensorInfo
from fbmodel.options import GraphDumpFormat, GraphLoadConfig, Limits
from fbmodel.storage import InputFile

_FIRST_PART = re.compile(r"([^/]*)-00001-of-(\d{5})\.gguf(?:\?.*)?$")


def load(source: InputFile, config: GraphLoadConfig) -> Model:
    records, metadata = _read_part(source, config.limits)
    part_count = _integer(metadata, "split.count")
    if part_count > 1 and _integer(metadata, "split.no") == 0:
        for name in _later_parts(source, part_count):
            part = source.sibling(name)
            checked_format(part, GraphDumpFormat.GGUF)
            more = _read_part(part, config.limits)[0]
            if repeated := records.keys() & more:
                raise CorruptFileError(f"{part.name}: tensor {min(repeated)!r} is in an earlier part too")
            records |= more
        config.limits.check("max_tensors", len(records), f"{source.name}: the number of tensors")
        if _integer(metadata, "split.tensors.count") not in (0, len(records)):
            raise CorruptFileError(
                f"{source.name}: its parts hold other tensors than it counts; fetch all again"
            )
        for key in [key for key in metadata if key.startswith("split.")]:
            del metadata[key]
    return Model(StoredTensors(records), metadata=metadata)


def _integer(metadata: LazyDict[Any], key: str) -> int:
    value = metadata.get(key)
    return int(value) if isinstance(value, np.integer) else 0


def _later_parts(first: InputFile, count: int) -> list[str]:
    match = _FIRST_PART.search(first.name)
    if match is None or int(match[2]) != count:
        raise SerializationError(
            f"{first.name}: is the first of {count} parts; to find the others, "
            f"load it by a name that ends in -00001-of-{count:05}.gguf"
        )
    return [f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in range(2, count + 1)]


def _read_part(source: InputFile, limits: Limits) -> tuple[dict[str, Stored], LazyDict[Any]]:
    cursor = Cursor(source, limits)
    tensor_count, key_count = cursor.count(), cursor.count()
    limits.check("max_tensors", tensor_count, f"{source.name}: the number of tensors")
    metadata: LazyDict[Any] = LazyDict()
    for _ in range(key_count):
        key, kind, start = cursor.name(), cursor.u32(), cursor.position
        if key in metadata:
            raise CorruptFileError(f"{source.name}: gives the metadata key {key!r} twice")
        cursor.skip_value(kind)
        metadata[key] = Deferred(partial(cursor.value_at, start, kind), cursor.position - start)
    alignment = alignment_of(metadata)
    if alignment is None:
        raise CorruptFileError(f"{source.name}: {ALIGNMENT_RULE}")
    table = [_read_tensor(source, cursor, limits) for _ in range(tensor_count)]
    start = cursor.position + -cursor.position % alignment
    records: dict[str, Stored] = {}
    for name, info, offset in table:
        if name in records:
            raise CorruptFileError(f"{source.name}: has two tensors named {name!r}")
        if offset % alignment:
            raise CorruptFileError(f"{source.name}: tensor {name!r} is not aligned to {alignment} bytes")
        records[name] = Stored(info, source, start + offset, info.nbytes, None, cursor.big_endian)
    check_disjoint(source, [(record.offset, record.length, name) for name, record in records.items()])
    return records, metadata


def _read_tensor(source: InputFile, cursor: Cursor, limits: Limits) -> tuple[str, TensorInfo, int]:
    name, rank = cursor.name(), cursor.u32()
    limits.check("max_rank", rank, f"{source.name}: the rank of tensor {name!r}")
    shape = [cursor.count() for _ in range(rank)][::-1]
    code, offset = cursor.u32(), cursor.u64()
    dtype = TENSOR_TYPES.get(code)
    if dtype is None:
        raise UnsupportedFormatError(
            f"{source.name}: tensor {name!r} has the unknown type {code}; try a newer fbmodel"
        )
    if cursor.big_endian and dtype.is_packed:
        # Writers disagree on whether the scales inside a block are swapped, and the file does not say.
        raise UnsupportedFormatError(
            f"{source.name}: tensor {name!r} is {dtype} in a big-endian file; "
            "make the file little-endian with gguf-convert-endian"
        )
    return name, declared_info(source, name, dtype, shape, limits), offset
