"""Read a GGUF file, or all the parts of a split one."""

import bisect
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fbmodel.errors import CorruptFileError, SerializationError, UnsupportedFormatError
from fbmodel.formats.codec import Contents, Part, Split
from fbmodel.formats.gguf.cursor import Cursor
from fbmodel.formats.stored import Located, Record, StoredTensors, check_disjoint, declared_info, records_of
from fbmodel.ir.dtypes import DType
from fbmodel.ir.lazy_dict import Deferred, LazyDict
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpFormat, GraphLoadConfig, Limits
from fbmodel.storage import InputFile
from fbmodel.storage.extents import Extent, Layout
from fbmodel.storage.urls import file_name

_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf(?:\?.*)?")


def read(source: InputFile, config: GraphLoadConfig) -> Contents | Split:
    cursor = Cursor(source, config.limits)
    tensor_count, key_count = cursor.counts()
    entries = cursor.metadata(key_count)
    metadata: LazyDict[Any] = LazyDict(
        {key: Deferred(partial(cursor.value, *entry), entry[2] - entry[1]) for key, entry in entries.items()}
    )
    records = _read_tensors(cursor, tensor_count, cursor.alignment(entries), config.limits)
    part_count = _integer(metadata, "split.count")
    if part_count > 1 and _integer(metadata, "split.no") == 0:
        join = partial(_join, source, dict(records), metadata, config.limits)
        return Split(_later_parts(source, part_count), (GraphDumpFormat.GGUF,), join)
    return Contents(Model(StoredTensors(records), metadata=metadata))


def _join(
    first: InputFile,
    records: dict[str, Record],
    metadata: LazyDict[Any],
    limits: Limits,
    later: Sequence[Part],
) -> Contents:
    for source, contents in later:
        more = records_of(contents.model.tensors)
        if repeated := records.keys() & more:
            raise CorruptFileError(f"{source.name}: tensor {min(repeated)!r} is in an earlier part too")
        records |= more
    limits.check("max_tensors", len(records), f"{first.name}: the number of tensors")
    if _integer(metadata, "split.tensors.count") not in (0, len(records)):
        raise CorruptFileError(f"{first.name}: its parts hold other tensors than it counts; fetch all again")
    for key in [key for key in metadata if key.startswith("split.")]:
        del metadata[key]
    return Contents(Model(StoredTensors(records), metadata=metadata))


def _integer(metadata: LazyDict[Any], key: str) -> int:
    value = metadata.get(key)
    return int(value) if isinstance(value, np.integer) else 0


def _later_parts(first: InputFile, count: int) -> list[str]:
    match = _FIRST_PART.fullmatch(file_name(first.name))
    if match is None or int(match[2]) != count:
        raise SerializationError(
            f"{first.name}: is the first of {count} parts; to find the others, "
            f"load it by a name that ends in -00001-of-{count:05}.gguf"
        )
    return [f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in range(2, count + 1)]


def _read_tensors(cursor: Cursor, count: int, alignment: int, limits: Limits) -> dict[str, Located]:
    source, layout = cursor.source, Layout(big_endian=cursor.big_endian)
    table = [cursor.tensor() for _ in range(count)]
    start = cursor.position + -cursor.position % alignment
    ends = sorted({*(offset for *_, offset in table), source.size - start})
    records: dict[str, Located] = {}
    for name, dtype, shape, offset in table:
        if cursor.big_endian and dtype.is_packed:
            # Writers disagree on whether the scales inside a block are swapped, and the file does not say.
            raise UnsupportedFormatError(
                f"{source.name}: tensor {name!r} is {dtype} in a big-endian file; "
                "make the file little-endian with gguf-convert-endian"
            )
        if name in records:
            raise CorruptFileError(f"{source.name}: has two tensors named {name!r}")
        if offset % alignment:
            raise CorruptFileError(f"{source.name}: tensor {name!r} is not aligned to {alignment} bytes")
        info = declared_info(source, name, dtype, shape, limits)
        if dtype is DType.Q8_1 and offset < ends[-1]:
            # Only the room that it has tells ggml's layout from the gguf package's.
            narrow = declared_info(source, name, DType.Q8_1_F16, shape, limits)
            room = ends[bisect.bisect_right(ends, offset)] - offset
            info = narrow if narrow.nbytes <= room < min(narrow.nbytes + alignment, info.nbytes) else info
        records[name] = info, Extent(source, start + offset, info.nbytes, None, layout)
    check_disjoint(source, [(extent.offset, extent.size, name) for name, (_, extent) in records.items()])
    return records
