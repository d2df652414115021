"""A model's method as an ONNX model in memory."""

from collections.abc import Mapping

import onnx

from fbmodel.errors import ValidationError
from fbmodel.interop.external import is_large
from fbmodel.interop.onnx_tensors import fill_tensor, mark_external
from fbmodel.interop.onnx_types import type_from_proto
from fbmodel.interop.to_onnx import EmptyTensor, weightless_proto
from fbmodel.ir.editor import GraphEditor, tensor_of
from fbmodel.ir.graph import Graph, Initializer, Node
from fbmodel.ir.model import Model, find_method
from fbmodel.ir.stored import check_views
from fbmodel.ir.tensor_map import TensorDict
from fbmodel.ir.tensors import AnyTensor, Tensor, identity_of, info_of
from fbmodel.options import Limits
from fbmodel.passes.bypass import bypass, is_training_edge
from fbmodel.passes.engine_products import with_blocks_for_engine
from fbmodel.passes.flatten import FlatModel, flat_model
from fbmodel.passes.substitute import inlined_graph
from fbmodel.passes.validation import validate
from fbmodel.storage.in_use import using_files


@using_files
def export(
    model: Model, method: str, defer_weights: bool, limits: Limits
) -> onnx.ModelProto | tuple[onnx.ModelProto, Mapping[str, Tensor]]:
    validate(model, limits=limits)
    proto, empty = to_proto(model, exportable(model, method, limits))
    weights: dict[str, AnyTensor] = {}
    for message, tensor, bound in empty:
        if defer_weights and bound and bound.slot is not None:
            weights[bound.name] = tensor
            mark_external(message, bound.name, 0, info_of(tensor).nbytes)
        else:
            fill_tensor(message, tensor)
    check_views(weights.values())
    return (proto, TensorDict(weights)) if defer_weights else proto


def exportable(model: Model, method: str, limits: Limits) -> FlatModel:
    """The flat form of a valid model's method, with its outputs typed and every weight below it kept."""
    flat = flat_model(model, method, bypass(inlined_graph(model, method, limits=limits), is_training_edge))
    graph = _with_ties_once(flat.graph)
    prefix = find_method(model, method)[0]
    editor = GraphEditor(graph)
    present = {
        identity_of(tensor) for bound in graph.initializers if (tensor := tensor_of(bound)) is not None
    }
    unread = []
    for name, tensor in model.tensors.entries():
        if (not prefix or name.startswith(prefix + ".")) and identity_of(tensor) not in present:
            present.add(identity_of(tensor))
            unread.append(Initializer(editor.fresh(name), tensor, name))
    graph, opsets = with_blocks_for_engine(
        graph.replace(initializers=[*graph.initializers, *unread]), flat.opsets
    )
    flat = flat._replace(graph=graph, opsets=opsets)
    return flat if all(value.type for value in graph.outputs) else _with_inferred_outputs(model, flat)


def to_proto(model: Model, flat: FlatModel) -> tuple[onnx.ModelProto, list[EmptyTensor]]:
    proto, empty = weightless_proto(flat.graph, flat.opsets, model.info, flat.functions)
    for key in model.metadata:
        if isinstance(value := model.metadata[key], str):
            proto.metadata_props.add(key=key, value=value)
    return proto, empty


def _with_ties_once(graph: Graph) -> Graph:
    """ONNX has no ties, so the second name of a large weight becomes an Identity of the first."""
    inputs = {value.name for value in graph.inputs}
    first_names: dict[object, str] = {}
    initializers, copies = [], []
    for bound in graph.initializers:
        tensor, first = tensor_of(bound), bound.name
        if tensor is not None and bound.slot and is_large(tensor) and bound.name not in inputs:
            first = first_names.setdefault(identity_of(tensor), bound.name)
        if first == bound.name:
            initializers.append(bound)
        else:
            copies.append(Node("Identity", (first,), (bound.name,)))
    return graph.replace(nodes=[*copies, *graph.nodes], initializers=initializers)


def _with_inferred_outputs(model: Model, flat: FlatModel) -> FlatModel:
    proto, empty = to_proto(model, flat)
    for message, tensor, _ in empty:
        if is_large(tensor):
            mark_external(message, "omitted", 0, 0)
        else:
            fill_tensor(message, tensor)
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValidationError(f"cannot infer the types of the outputs; declare them. {error}") from error
    outputs = [
        value if value.type else value._replace(type=type_from_proto(found.type))
        for value, found in zip(flat.graph.outputs, inferred.graph.output, strict=True)
    ]
    return flat._replace(graph=flat.graph.replace(outputs=outputs))
