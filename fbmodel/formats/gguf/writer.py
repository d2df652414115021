"""Write a little-endian GGUF file of version 3."""

import math
import struct

import numpy as np

from fbmodel.errors import ValidationError, warn
from fbmodel.formats.gguf import layout
from fbmodel.formats.gguf.values import encode_string, encode_value, is_nested
from fbmodel.formats.lossy import as_text, common_losses, fitted_tensors, loss
from fbmodel.formats.progress import ProgressMeter
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import TensorInfo
from fbmodel.options import GraphDumpConfig
from fbmodel.storage import OutputFile, Written

_MAX_RANK = 4
_MAX_NAME_BYTES = 63


def losses(model: Model) -> list[str]:
    tensors = model.tensors
    untyped = (key for key, value in model.metadata.items() if encode_value(value) is None)
    deep = (name for name in tensors if len(tensors.info(name).shape) > _MAX_RANK)
    long = (name for name in tensors if len(name.encode(errors="replace")) > _MAX_NAME_BYTES)
    return [
        *common_losses(model, _fits),
        *loss("the types of metadata that it has none for", untyped),
        *loss(f"the shapes of tensors with over {_MAX_RANK} dimensions", deep),
        *loss(f"compatibility with ggml, which refuses tensor names over {_MAX_NAME_BYTES} bytes", long),
    ]


def dump(model: Model, target: OutputFile, config: GraphDumpConfig) -> Written:
    alignment = layout.alignment_of(model.metadata)
    if alignment is None:
        raise ValidationError(f"{target.name}: {layout.ALIGNMENT_RULE}")
    entries = fitted_tensors(model, _fits)
    header = [layout.MAGIC, struct.pack("<IQQ", layout.VERSION, len(entries), len(model.metadata))]
    own_keys = ("tokenizer.ggml.", f"{model.metadata.get(layout.ARCHITECTURE_KEY)}.")
    for key, value in model.metadata.items():
        encoded = encode_value(
            alignment if key == layout.ALIGNMENT_KEY else value, rounds=key.startswith(own_keys)
        )
        if encoded and is_nested(*encoded):
            warn("%s: %r is an array of arrays, and llama.cpp refuses a file with one", target.name, key)
        kind, data = encoded or (layout.STRING, encode_string(as_text(value)))
        header += [encode_string(key), struct.pack("<I", kind), data]
    offset = 0
    for name, _, (dtype, shape, nbytes) in entries:
        if len(shape) > _MAX_RANK:
            shape = (math.prod(shape[: 1 - _MAX_RANK]), *shape[1 - _MAX_RANK :])
        fields = struct.pack(
            f"<I{len(shape)}QIQ", len(shape), *shape[::-1], layout.TENSOR_CODES[dtype], offset
        )
        header += [encode_string(name), fields]
        offset += nbytes + -nbytes % alignment
    tensor_bytes = sum(entry.info.nbytes for entry in entries)
    meter = ProgressMeter(config.progress, tensor_bytes)
    padding = np.zeros(alignment, np.uint8)
    with target.sequential(durable=config.durable) as stream:
        stream.write(b"".join(header))
        stream.write(padding[: -stream.tell() % alignment])
        for entry in entries:
            entry.write(stream, meter)
            stream.write(padding[: -stream.tell() % alignment])
    return stream.written(tensor_bytes)


def _fits(info: TensorInfo) -> bool:
    return info.dtype in layout.TENSOR_CODES
