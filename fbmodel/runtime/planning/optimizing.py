"""Have the engine save a graph as it would run it, and read that back."""

import os
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

import onnx

from fbmodel.errors import ExecutionError
from fbmodel.interop.engine import add_external_weights
from fbmodel.interop.from_onnx import program_from_proto
from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import constants_of
from fbmodel.ir.graph import Initializer, Value
from fbmodel.ir.stored import aligned_bytes
from fbmodel.ir.tensors import AnyTensor, from_bytes, info_of
from fbmodel.ir.types import TensorType
from fbmodel.runtime.executable import with_inferred_types
from fbmodel.runtime.lowering import Lowered
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.session import create_session, session_options
from fbmodel.storage import InputFile
from fbmodel.storage.in_use import checked
from fbmodel.storage.system import REMOVES_MAPPED_FILES

_DATA = "weights"


def optimized_by_engine(
    method: Lowered,
    request: CompileRequest,
    scratch: str,
    is_withheld: Callable[[str, AnyTensor], bool],
    *,
    disabled: Collection[str],
) -> Lowered:
    """All optimizers but the `disabled` ones rewrite the graph. Its tensors may then lie in `scratch`.

    The engine takes a withheld weight for an input, and so neither reads, changes nor saves it.
    """
    graph = method.graph
    withheld = {name: t for name, t in constants_of(graph).items() if is_withheld(name, t)}
    shown = graph.replace(
        inputs=[*graph.inputs, *(Value(name, TensorType(*info_of(t)[:2])) for name, t in withheld.items())],
        initializers=[bound for bound in graph.initializers if bound.name not in withheld],
    )
    serialized, weights = method._replace(graph=shown).serialized()
    options = session_options(request._replace(threads=1), rewrite=True, disabled=disabled)
    add_external_weights(options, buffers := [checked(aligned_bytes(weight)) for weight in weights])
    folder = Path(tempfile.mkdtemp(dir=scratch))
    options.optimized_model_filepath = os.fspath(folder / "model.onnx")
    for name, value in (
        ("session.optimized_model_external_initializers_file_name", _DATA),
        ("session.optimized_model_external_initializers_min_size_in_bytes", "1024"),
        ("session.disable_prepacking", "1"),
    ):
        options.add_session_config_entry(name, value)
    signature = with_inferred_types(method.signature, create_session(serialized, options, request))
    del buffers  # The engine has held only bare pointers.

    (folder / _DATA).touch()
    data = InputFile(folder / _DATA, "mmap" if REMOVES_MAPPED_FILES else "read")
    proto = onnx.ModelProto.FromString((folder / "model.onnx").read_bytes())

    def external(tensor: onnx.TensorProto) -> AnyTensor:
        notes = {entry.key: entry.value for entry in tensor.external_data}
        offset, length = int(notes["offset"]), int(notes["length"])
        if offset + length > data.size:
            raise ExecutionError("ONNX Runtime could not write all of the weights; is the disk full?")
        return from_bytes(DType(tensor.data_type), tensor.dims, data.read(offset, length))

    result, functions = program_from_proto(proto, external)
    result = result.replace(
        inputs=[value for value in result.inputs if value.name not in withheld],
        initializers=[*result.initializers, *(Initializer(name, t) for name, t in withheld.items())],
    )
    opsets = {entry.domain: entry.version for entry in proto.opset_import}
    info = method.info._replace(ir_version=proto.ir_version)
    return Lowered(result, opsets, info, functions, signature)
