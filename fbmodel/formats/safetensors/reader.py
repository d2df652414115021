"""Read one safetensors file."""

import json
from typing import Any

from fbmodel.errors import CorruptFileError, UnsupportedFormatError
from fbmodel.formats.codec import Contents
from fbmodel.formats.safetensors.probe import LENGTH_BYTES, header_length
from fbmodel.formats.stored import Located, StoredTensors, check_disjoint, declared_info
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model
from fbmodel.options import GraphLoadConfig, Limits
from fbmodel.storage import InputFile
from fbmodel.storage.extents import Extent

METADATA_KEY = "__metadata__"

_DTYPES = {dtype.safetensors: dtype for dtype in DType if dtype.safetensors}


def read_file(source: InputFile, config: GraphLoadConfig) -> Contents:
    length = header_length(source)
    header = read_json_object(source, LENGTH_BYTES, length, config.limits)
    metadata = header.pop(METADATA_KEY, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise CorruptFileError(f"{source.name}: {METADATA_KEY} must map strings to strings")
    config.limits.check("max_tensors", len(header), f"{source.name}: the number of tensors")
    start = LENGTH_BYTES + length
    records = {name: _record(source, start, name, entry, config.limits) for name, entry in header.items()}
    check_disjoint(source, [(extent.offset, extent.size, name) for name, (_, extent) in records.items()])
    # This also finds a name that the header gives twice, since JSON keeps only the last.
    if unused := source.size - start - sum(extent.size for _, extent in records.values()):
        raise CorruptFileError(f"{source.name}: {unused:,} bytes of its data belong to no tensor")
    return Contents(Model(StoredTensors(records), metadata=metadata))


def read_json_object(source: InputFile, offset: int, length: int, limits: Limits) -> dict[str, Any]:
    source.check_range(offset, length)
    limits.check("max_index_bytes", length, f"{source.name}: the size of the header")
    text = source.read(offset, length).tobytes()
    try:
        # Strictly decoded, where json.loads would let lone surrogates through.
        parsed = json.loads(text.decode(json.detect_encoding(text)))
        if b"\\" in text:
            json.dumps(parsed, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise CorruptFileError(f"{source.name}: its table of tensors is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise CorruptFileError(f"{source.name}: its table of tensors is not a JSON object")
    return parsed


def _record(source: InputFile, start: int, name: str, entry: Any, limits: Limits) -> Located:
    try:
        dtype, shape, (begin, end) = _DTYPES.get(entry["dtype"]), entry["shape"], entry["data_offsets"]
        well_formed = type(shape) is list and type(begin) is type(end) is int and begin >= 0
    except (TypeError, KeyError, ValueError):
        well_formed = False
    if not well_formed:
        raise CorruptFileError(f"{source.name}: tensor {name!r} needs a dtype, a shape and two data_offsets")
    if dtype is None:
        raise UnsupportedFormatError(
            f"{source.name}: tensor {name!r} has the unknown dtype {entry['dtype']!r}; try a newer fbmodel"
        )
    info = declared_info(source, name, dtype, shape, limits)
    if end - begin != info.nbytes:
        raise CorruptFileError(
            f"{source.name}: tensor {name!r} is {info}, or {info.nbytes:,} bytes, "
            f"but its data_offsets are {begin} and {end}"
        )
    return info, Extent(source, start + begin, info.nbytes)
