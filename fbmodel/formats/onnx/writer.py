"""Write an ONNX file, with its weights inline or in a data file beside it."""

import contextlib

import onnx

from fbmodel.errors import SerializationError
from fbmodel.formats.onnx.data_file import data_file
from fbmodel.formats.onnx.export import exportable, to_proto
from fbmodel.formats.progress import Meter
from fbmodel.interop.external import is_large
from fbmodel.interop.onnx_tensors import mark_external
from fbmodel.ir.graph import Initializer
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import AnyTensor, info_of
from fbmodel.options import GraphDumpConfig
from fbmodel.storage import OutputFile, Written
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
    flat = exportable(model, "forward", config.limits)
    sizes: list[tuple[int, bool]] = []

    def measure(proto: onnx.TensorProto, tensor: AnyTensor, _: Initializer | None) -> bool:
        sizes.append((info_of(tensor).nbytes, is_large(tensor)))
        return True

    skeleton_bytes = to_proto(model, flat, measure).ByteSize() + 32 * len(sizes)
    tensor_bytes = sum(size for size, _ in sizes)
    external = config.external_data
    if external is None:
        external = skeleton_bytes + tensor_bytes > _PROTOBUF_LIMIT
    if skeleton_bytes + sum(size for size, large in sizes if not (external and large)) > _PROTOBUF_LIMIT:
        raise SerializationError(f"{target.name}: an ONNX file holds under 2 GiB; allow `external_data`")

    meter = Meter(config.progress, tensor_bytes)
    with contextlib.ExitStack() as files:
        # Files are committed in reverse order, so the data is in place before the model that needs it.
        main = files.enter_context(target.sequential(durable=config.durable))
        location, data = files.enter_context(data_file(target, config)) if external else ("", None)
        placer = _Placer(data, location, meter)
        main.write(to_proto(model, flat, placer).SerializeToString(deterministic=True))
        main.flush()
    written = main.written(tensor_bytes)
    if data is None:
        return written
    weights = data.written(tensor_bytes)
    combined = int(written.content_hash, 16) ^ int(weights.content_hash, 16)
    return Written(written.total_bytes + weights.total_bytes, tensor_bytes, f"{combined:032x}")


class _Placer:
    def __init__(self, data: HashingWriter | None, location: str, meter: Meter) -> None:
        self._data, self._location, self._meter = data, location, meter

    def __call__(self, proto: onnx.TensorProto, tensor: AnyTensor, _: Initializer | None) -> bool:
        data, size = self._data, info_of(tensor).nbytes
        if data is None or not is_large(tensor):
            self._meter.advance(size)
            return False
        data.write(bytes(-data.tell() % _DATA_ALIGNMENT))
        mark_external(proto, self._location, data.tell(), size)
        for chunk in self._meter.chunks(tensor):
            data.write(chunk.data)
        return True
