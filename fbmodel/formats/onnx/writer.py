"""Write an ONNX file, with its weights inline or in a data file beside it."""

import contextlib
import logging
from collections.abc import Mapping

import onnx

from fbmodel.errors import SerializationError
from fbmodel.formats.onnx.data_file import (
    SUFFIX,
    data_name,
    location_entries,
    may_have_data,
    model_files,
    own_data,
)
from fbmodel.formats.onnx.export import exportable, to_proto
from fbmodel.formats.progress import ProgressMeter
from fbmodel.interop.external import is_large
from fbmodel.interop.onnx_tensors import fill_tensor, mark_external
from fbmodel.interop.to_onnx import EmptyTensor
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import info_of
from fbmodel.options import GraphDumpConfig
from fbmodel.storage import OutputFile, Written
from fbmodel.storage.file_set import head_place, locking_set
from fbmodel.storage.output import HashingWriter

_PROTOBUF_LIMIT = (1 << 31) - 1
# Engines map external data only at page boundaries.
_DATA_ALIGNMENT = 4096


def losses(model: Model) -> list[str]:
    """The module tree is not counted: flattening it is what an export is for, and scopes record it."""
    lost = [f"the assets {list(model.assets)}"] if model.assets else []
    if keys := [key for key in model.metadata if not isinstance(model.metadata[key], str)]:
        lost.append(f"the metadata {keys}, which is not text")
    if methods := [name for name in (model.module.methods if model.module else ()) if name != "forward"]:
        lost.append(f"the methods {methods} as entry points")
    return lost


def dump(model: Model, target: OutputFile, config: GraphDumpConfig) -> Written:
    if model.graph is None:
        raise SerializationError(f"{target.name}: ONNX needs a graph, and the model has no `forward` method")
    proto, empty = to_proto(model, exportable(model, "forward", config.limits))
    sizes = [(info_of(tensor).nbytes, is_large(tensor)) for _, tensor, _ in empty]
    skeleton_bytes = proto.ByteSize() + 32 * len(sizes)
    tensor_bytes = sum(size for size, _ in sizes)
    external = config.external_data
    if external is None:
        external = skeleton_bytes + tensor_bytes > _PROTOBUF_LIMIT
    if skeleton_bytes + sum(size for size, large in sizes if not (external and large)) > _PROTOBUF_LIMIT:
        raise SerializationError(f"{target.name}: an ONNX file holds under 2 GiB; allow `external_data`")

    meter = ProgressMeter(config.progress, tensor_bytes)
    if not external and not (target.has_folder() and may_have_data(head_place(target.path_in_folder()))):
        with target.sequential(durable=config.durable) as main:
            _place(empty, None, "", meter)
            main.write(proto.SerializeToString(deterministic=True))
        return main.written(tensor_bytes)

    def render(homes: Mapping[str, str]) -> bytes:
        if homes and (homes[name] != name or renamed):
            renamed[:] = renamed or [entry for entry in location_entries(proto) if entry.value == name]
            for entry in renamed:
                entry.value = homes[name]
        serialized: bytes = proto.SerializeToString(deterministic=True)
        return serialized

    renamed: list[onnx.StringStringEntryProto] = []
    # A save follows a link, so the data lies beside the link's target.
    with locking_set(place := head_place(target.path_in_folder())):
        files = model_files(place, target, config.limits)
        name = data_name(files, target) if external else ""
        with (
            files.replacing(target, render, own_data(files), durable=config.durable) as head,
            files.part(name) if external else contextlib.nullcontext() as data,
        ):
            _place(empty, data, name, meter)
    written = head[0]._replace(tensor_bytes=tensor_bytes)
    if data is None:
        return written
    if name != files.name + SUFFIX:
        logging.getLogger("fbmodel").warning(
            "%s: its data is in %s, as %s may be another model's", target.name, name, files.name + SUFFIX
        )
    weights = data.written(tensor_bytes)
    combined = int(written.content_hash, 16) ^ int(weights.content_hash, 16)
    return Written(written.total_bytes + weights.total_bytes, tensor_bytes, f"{combined:032x}")


def _place(empty: list[EmptyTensor], data: HashingWriter | None, location: str, meter: ProgressMeter) -> None:
    """Large tensors go to `data`, if there is such a file, and the others into their messages."""
    for proto, tensor, _ in empty:
        if data is None or not is_large(tensor):
            meter.advance(info_of(tensor).nbytes)
            fill_tensor(proto, tensor)
            continue
        data.write(bytes(-data.tell() % _DATA_ALIGNMENT))
        mark_external(proto, location, data.tell(), info_of(tensor).nbytes)
        for chunk in meter.chunks(tensor):
            data.write(chunk.data)
            del chunk  # Or it would keep all of a lazy tensor in memory while the next is computed.
