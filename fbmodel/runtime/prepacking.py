"""Have the engine optimize a method and pack its weights, and move what it saves into a cache entry."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import onnx

from fbmodel.errors import ExecutionError
from fbmodel.interop.engine import lend
from fbmodel.interop.external import is_large
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import LazyTensor
from fbmodel.options import Limits
from fbmodel.runtime.direct import aligned_bytes, compile_direct
from fbmodel.runtime.lowering import lower
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.session import create_session, session_options
from fbmodel.runtime.signature_json import to_json
from fbmodel.storage.cache import CacheError, check_room
from fbmodel.storage.cache_entry import EntryWriter, Key, creating

_CHUNK_BYTES = 1 << 20


def build_entry(model: Model, request: CompileRequest, limits: Limits, key: Key, scratch: str) -> None:
    lowered = lower(model, request, limits)
    graph, weights = lowered.serialized()
    buffers = list(map(aligned_bytes, weights))
    check_room(sum(buffer.size for buffer in buffers))
    graph_path, weights_path = Path(scratch, "model.onnx"), Path(scratch, "weights")
    options = session_options(request, rewrite=not lowered.has_pinned_nodes())
    lend(options, buffers)
    options.optimized_model_filepath = str(graph_path)
    for name, value in (
        ("optimized_model_external_initializers_file_name", weights_path.name),
        ("optimized_model_external_initializers_min_size_in_bytes", "1024"),
        ("save_external_prepacked_constant_initializers", "1"),
    ):
        options.add_session_config_entry(f"session.{name}", value)
    try:
        create_session(graph, options, request)
    except ExecutionError as error:
        compile_direct(model, request, limits)  # Raises if the fault is the model's.
        raise CacheError(f"the engine could not save its work ({error})") from error
    optimized = onnx.ModelProto.FromString(graph_path.read_bytes())
    weights_path.touch()
    with weights_path.open("rb") as saved, creating(key) as entry:
        _relocate(optimized, saved, entry, os.path.basename(key.path))
        entry.parts = {"graph": optimized.SerializeToString(), "signature": to_json(lowered.signature)}


def _relocate(model: onnx.ModelProto, saved: IO[bytes], entry: EntryWriter, location: str) -> None:
    """Copy each external tensor of `model` from `saved` to `entry`, and point the model at `location`."""
    moved: dict[tuple[int, int], int] = {}

    def move(offset: str, length: str) -> str:
        span = int(offset), int(length)
        if span not in moved:
            moved[span] = entry.align()
            for chunk in _chunks(saved, *span):
                entry.write(chunk)
        return str(moved[span])

    for tensor in _initializers(model.graph):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        fields = {field.key: field for field in tensor.external_data}
        offset, length = fields["offset"].value, fields["length"].value
        if _must_be_inline(tensor):
            tensor.raw_data = b"".join(_chunks(saved, int(offset), int(length)))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            continue
        # The original stays too: the engine packs it again at each start, to learn the packed form's key.
        fields["location"].value, fields["offset"].value = location, move(offset, length)
        for key, field in fields.items():
            if key.startswith("prepacked"):
                # Written as "operator+hash|offset;length;checksum|...".
                name, *blobs = field.value.split("|")
                spans = (blob.split(";") for blob in blobs)
                field.value = "|".join([name, *(";".join([move(*s[:2]), *s[1:]]) for s in spans)])


def _must_be_inline(tensor: onnx.TensorProto) -> bool:
    """The engine saves by size alone, yet on loading it needs whatever could be a shape inside the model."""
    return not is_large(LazyTensor(DType(tensor.data_type), tensor.dims, read=bytes))


def _initializers(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            for nested in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _initializers(nested)


def _chunks(saved: IO[bytes], offset: int, length: int) -> Iterator[bytes]:
    saved.seek(offset)
    while length:
        chunk = saved.read(min(length, _CHUNK_BYTES))
        if not chunk:
            raise CacheError("the engine could not write all of the weights; is the disk full?")
        length -= len(chunk)
        yield chunk
