"""Write one safetensors file."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from fbmodel.errors import SerializationError
from fbmodel.formats.lossy import Entry, as_text, common_losses, fitted_tensors, loss
from fbmodel.formats.progress import ProgressMeter
from fbmodel.formats.safetensors.forms import replacing_shards
from fbmodel.formats.safetensors.probe import LENGTH_BYTES, MAX_HEADER_BYTES
from fbmodel.formats.safetensors.reader import METADATA_KEY
from fbmodel.ir.model import Model
from fbmodel.ir.names import NameSource
from fbmodel.ir.tensors import TensorInfo
from fbmodel.options import GraphDumpConfig
from fbmodel.storage import OutputFile, Written
from fbmodel.storage.output import HashingWriter


def losses(model: Model) -> list[str]:
    not_text = [key for key, value in model.metadata.items() if not isinstance(value, str)]
    return [
        *common_losses(model, _fits),
        *loss("the types of metadata that is not text", not_text),
        *loss("a tensor name that it reserves", [METADATA_KEY] if METADATA_KEY in model.tensors else []),
    ]


def dump(model: Model, target: OutputFile, config: GraphDumpConfig) -> Written:
    entries, meter = metered_entries(model, config)
    with (
        replacing_shards(target, config) as (file, durable),
        file.sequential(durable=durable) as stream,
    ):
        return write(entries, model.metadata, stream, meter, target.name)


def metered_entries(model: Model, config: GraphDumpConfig) -> tuple[list[Entry], ProgressMeter]:
    entries = fitted_entries(model)
    return entries, ProgressMeter(config.progress, sum(entry.info.nbytes for entry in entries))


def fitted_entries(model: Model) -> list[Entry]:
    entries = fitted_tensors(model, _fits)
    if METADATA_KEY in model.tensors:
        renamed = NameSource(model.tensors).fresh(METADATA_KEY)
        entries = [entry._replace(name=renamed) if entry.name == METADATA_KEY else entry for entry in entries]
    return entries


def write(
    entries: Sequence[Entry],
    metadata: Mapping[str, Any],
    stream: HashingWriter,
    meter: ProgressMeter,
    file: str,
) -> Written:
    # The header keeps the model's order. The data has no padding, so the widest types go first to be aligned.
    by_width = sorted(entries, key=lambda entry: -entry.info.dtype.block_bits)
    header: dict[str, Any] = dict.fromkeys(entry.name for entry in entries)
    end = 0
    for name, _, (dtype, shape, nbytes) in by_width:
        header[name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": (end, end + nbytes)}
        end += nbytes
    if metadata:
        header = {METADATA_KEY: {key: as_text(value) for key, value in metadata.items()}} | header
    text = json.dumps(header, ensure_ascii=False, check_circular=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise SerializationError(
            f"{file}: names and metadata take {len(text):,} bytes, "
            f"and safetensors allows {MAX_HEADER_BYTES:,}; save as .fbm"
        )
    stream.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
    for entry in by_width:
        entry.write(stream, meter)
    return stream.written(end)


def _fits(info: TensorInfo) -> bool:
    """The format has no way to end a tensor in the middle of a byte."""
    bits = info.dtype.block_bits
    return info.dtype.safetensors is not None and (bits >= 8 or math.prod(info.shape) * bits % 8 == 0)
