"""A method as the engine wants it: one weightless ONNX model, and the buffers that it refers to."""

import logging
from typing import NamedTuple

import onnx

from fbmodel.formats.onnx.export import is_large
from fbmodel.interop.for_engine import for_engine
from fbmodel.interop.onnx_tensors import mark_external
from fbmodel.ir.attributes import AttributeKind
from fbmodel.ir.graph import ONNX_DOMAINS, Graph, Initializer, Node
from fbmodel.ir.model import Model, find_method
from fbmodel.ir.tensors import AnyTensor, SparseTensor, info_of, stored_bytes
from fbmodel.ir.types import OptionalType
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.passes.flatten import flat_model, hoist
from fbmodel.passes.prune import needed_graph
from fbmodel.passes.validation import validate
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.signature import Signature
from fbmodel.storage import Bytes

_log = logging.getLogger("fbmodel")
# Before this IR version every initializer had to be listed as an input too, and was still a constant.
_OVERRIDABLE_SINCE = 4


class Lowered(NamedTuple):
    """`buffers` holds each external location's bytes. `rewrite` is whether the engine may optimize."""

    proto: onnx.ModelProto
    buffers: dict[str, Bytes]
    signature: Signature
    rewrite: bool


def lower(model: Model, request: CompileRequest, limits: Limits = DEFAULT_LIMITS) -> Lowered:
    validate(model, limits=limits)
    arguments = find_method(model, request.method)[2].arguments
    flat = flat_model(model, request.method, needed_graph(model, request.method, request.outputs, limits))
    # The engine takes buffers only for the initializers of the main graph.
    graph = hoist(_constants_as_initializers(flat.graph), _is_mapped)
    bound_names, info = {bound.name for bound in graph.initializers}, model.info
    if 0 < info.ir_version < _OVERRIDABLE_SINCE:
        graph = graph.replace(inputs=[value for value in graph.inputs if value.name not in bound_names])
        info = info._replace(ir_version=_OVERRIDABLE_SINCE)

    buffers: dict[str, Bytes] = {}
    main_initializers = set(map(id, graph.initializers))

    def place(proto: onnx.TensorProto, tensor: AnyTensor, bound: Initializer | None) -> bool:
        if id(bound) not in main_initializers or not is_large(tensor):
            return False
        data = stored_bytes(tensor)
        # Weights mapped from a format that does not align them have to be copied.
        aligned = data.ctypes.data % max(info_of(tensor).dtype.block_bits // 8, 1) == 0
        buffers[location := f"weight{len(buffers)}"] = data if aligned else data.copy()
        mark_external(proto, location, 0, data.size)
        return True

    proto = for_engine(graph, flat.opsets, info, flat.functions, place)
    optional = tuple(v for v in graph.inputs if v.name in bound_names or isinstance(v.type, OptionalType))
    optional_names, taken = {value.name for value in optional}, {value.name for value in graph.inputs}
    signature = Signature(
        inputs=tuple(value for value in graph.inputs if value.name not in optional_names),
        outputs=graph.outputs,
        optional=optional,
        ignored=frozenset(v.name for v in arguments if v.name not in taken and v.name not in bound_names),
    )
    rewrite = not any(node.pinned for nested in graph.walk() for node in nested.nodes)
    if not rewrite:
        _log.warning(
            "%s runs a module with optimize=False, so the engine rewrites none of it", request.method
        )
    return Lowered(proto, buffers, signature, rewrite)


def _is_mapped(bound: Initializer) -> bool:
    return bound.tensor is not None and not isinstance(bound.tensor, SparseTensor) and is_large(bound.tensor)


def _constants_as_initializers(graph: Graph) -> Graph:
    nodes, initializers = [], list(graph.initializers)
    for node in graph.nodes:
        if bound := _large_constant(node):
            initializers.append(bound)
        else:
            nodes.append(node.map_subgraphs(_constants_as_initializers))
    return graph.replace(nodes=nodes, initializers=initializers)


def _large_constant(node: Node) -> Initializer | None:
    if node.op_type != "Constant" or node.domain not in ONNX_DOMAINS or len(node.outputs) != 1:
        return None
    value, name = node.attributes.get("value"), node.outputs[0]
    if name is None or value is None or value.kind != AttributeKind.TENSOR or value.reference:
        return None
    return Initializer(name, value.value) if is_large(value.value) else None
