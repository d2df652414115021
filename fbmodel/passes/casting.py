"""Store a model's weights in another floating-point type."""

import dataclasses
import functools
from collections.abc import Container
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.interop.external import is_large
from fbmodel.ir.attributes import Attribute, AttributeKind, Attributes
from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import GraphEditor, map_nested, tensor_of
from fbmodel.ir.graph import ONNX_DOMAINS, Graph, Node, Value
from fbmodel.ir.model import Model, graphs_with_modules, map_graphs
from fbmodel.ir.module import Module
from fbmodel.ir.names import used_names
from fbmodel.ir.stored import check_views
from fbmodel.ir.tensors import SparseTensor, identity_of, info_of
from fbmodel.ir.types import MapType, OptionalType, SequenceType, TensorType, ValueType
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.passes.bypass import bypass
from fbmodel.passes.chunks import converted, origin_of, value_chunks
from fbmodel.passes.matrices import FLOATS, is_widening
from fbmodel.passes.spilling import fetched_once
from fbmodel.passes.validation import validate
from fbmodel.passes.weights import report, scales_of, with_tensors
from fbmodel.storage.in_use import using_files

NARROW = DType.FLOAT16, DType.BFLOAT16
_TO_FLOAT32 = Attributes(to=Attribute(AttributeKind.INT, DType.FLOAT32.value))
# The attributes by which operators name an element type.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


@using_files
def cast(model: Model, dtype: Any, *, limits: Limits = DEFAULT_LIMITS) -> Model:
    """Store the weights as "float16", "bfloat16" or "float32", under their names. Graphs compute in float32.

    A cast to 16 bits leaves constants, scales, quantized blocks, computed buffers, weights under 1 KiB that a
    graph reads, and any that would overflow. A cast to float32 also widens the 16-bit values in graphs.
    Raises `ValidationError` if nothing changes, unless the weights had that 16-bit dtype already.

    The new weights are computed when they are read or saved. What was changed and what was left is logged,
    and kept as the metadata "cast".
    """
    if (target := DType.of(dtype)) not in (*NARROW, DType.FLOAT32):
        raise ValidationError(f"weights can be cast to float16, bfloat16 or float32, not to {target}")
    validate(model, limits=limits)
    before, left = dict(model.tensors.entries()), dict[str, str]()
    check_views(tensor for tensor in before.values() if info_of(tensor).dtype in FLOATS)
    result = _widened(model) if any(info_of(t).dtype in NARROW for t in before.values()) else model
    if target is not DType.FLOAT32:
        result, left = _narrowed(result, target)
    changed = {
        identity_of(tensor): name
        for name, tensor in before.items()
        if info_of(tensor).dtype is not result.tensors.info(name).dtype
    }
    reasons = {
        identity_of(tensor): left.get(name, f"are {info_of(tensor).dtype}") for name, tensor in before.items()
    }
    if not changed and target in NARROW and any(info_of(t).dtype is target for t in before.values()):
        # As a build of a 16-bit checkpoint is.
        result.metadata["cast"] = f"cast to {target}: the weights were {target} already"
        return result
    result.metadata["cast"] = report(model, changed, reasons, f"cast to {target}")
    return result


def _widened(model: Model) -> Model:
    """Every 16-bit float becomes a float32: tensors, inputs, outputs and all between."""

    def wide(tensor: Any) -> Any:
        is_narrow = not isinstance(tensor, SparseTensor | None) and info_of(tensor).dtype in NARROW
        return converted(tensor, DType.FLOAT32) if is_narrow else tensor

    def wide_value(value: Value) -> Value:
        return value._replace(type=_wide_type(value.type))

    def wide_attribute(name: str, attribute: Attribute) -> Attribute:
        if attribute.kind == AttributeKind.TENSOR and not attribute.reference:
            return attribute._replace(value=wide(attribute.value))
        if name in _TYPE_ATTRIBUTES and attribute.value in [narrow.value for narrow in NARROW]:
            return attribute._replace(value=DType.FLOAT32.value)
        return attribute

    def wide_node(node: Node) -> Node:
        return node._replace(
            attributes=Attributes({k: wide_attribute(k, a) for k, a in node.attributes.items()})
        )

    def wide_graph(module: Module | None, graph: Graph) -> Graph:
        tensors = {bound.name: tensor_of(bound, module) for bound in graph.initializers}
        weights = {name for name, t in tensors.items() if t is not None and info_of(t).dtype in NARROW}
        graph = GraphEditor(graph).rewrite(wide_node)
        graph = graph.replace(
            initializers=[bound._replace(tensor=wide(bound.tensor)) for bound in graph.initializers],
            **{part: map(wide_value, getattr(graph, part)) for part in ("inputs", "outputs", "value_info")},
        )
        return bypass(graph, lambda node: is_widening(node) and node.inputs[0] in weights)

    distinct = {identity_of(tensor): tensor for _, tensor in model.tensors.entries()}
    graphs = map_graphs(model, lambda graph, module: map_nested(graph, functools.partial(wide_graph, module)))
    return with_tensors(graphs, {key: {"": wide(tensor)} for key, tensor in distinct.items()})


def _wide_type(of: ValueType | None) -> ValueType | None:
    if isinstance(of, SequenceType | OptionalType | MapType):
        return dataclasses.replace(of, element=_wide_type(of.element))
    return TensorType(DType.FLOAT32, of.shape) if isinstance(of, TensorType) and of.dtype in NARROW else of


def _narrowed(model: Model, target: DType) -> tuple[Model, dict[str, str]]:
    """Also why each float32 that it left was left, by name."""
    entries, reasons = dict(model.tensors.entries()), _reasons_to_leave(model)
    wide = {
        key: tensor
        for tensor in entries.values()
        if info_of(tensor).dtype is DType.FLOAT32 and (key := identity_of(tensor)) not in reasons
    }
    narrow = {key: origin_of(t) for key, t in wide.items() if info_of(origin_of(t)).dtype is target}
    for key, tensor in fetched_once({key: t for key, t in wide.items() if key not in narrow}).items():
        if any(_overflows(chunk, target) for chunk in value_chunks(tensor)):
            reasons[key] = f"would overflow {target}"
        else:
            narrow[key] = converted(tensor, target)

    graphs = map_graphs(model, lambda graph, module: with_casts(graph, module, narrow))
    result = with_tensors(graphs, {key: {"": t} for key, t in narrow.items()})
    return result, {name: reasons[key] for name, t in entries.items() if (key := identity_of(t)) in reasons}


def _overflows(values: NDArray[Any], target: DType) -> bool:
    with np.errstate(all="ignore"):
        if np.isfinite(np.array([values.min(initial=0), values.max(initial=0)]).astype(target.numpy)).all():
            return False
        return not np.array_equal(np.isfinite(values.astype(target.numpy)), np.isfinite(values))


def _reasons_to_leave(model: Model) -> dict[object, str]:
    reasons = dict.fromkeys(scales_of(model), "are scales")
    for graph, module in graphs_with_modules(model):
        for nested in graph.walk():
            inputs = {value.name for value in nested.inputs}
            for bound in nested.initializers:
                if (tensor := tensor_of(bound, module)) is None or info_of(tensor).dtype is not DType.FLOAT32:
                    continue
                if bound.name in inputs or bound.slot is None:
                    reasons[identity_of(tensor)] = "are a constant, or the default of an input"
                # These are epsilons, frequencies and the like, which cannot spare the precision.
                elif not is_large(tensor) or not (module and module.slot(bound.slot).persistent):
                    reasons[identity_of(tensor)] = "are small, or are computed buffers"
    return reasons


def with_casts(top: Graph, module: Module | None, narrow: Container[object]) -> Graph:
    """The graph reads as float32 those of its weights whose identities are in `narrow`.

    A table that is only looked up is widened after that, so that the engine never holds all of it wide.
    """
    editor = GraphEditor(top)

    def widening(graph: Graph) -> Graph:
        not_tables = {value.name for value in graph.outputs}
        for node in graph.nodes:
            not_tables.update(node.inputs[1:] if _is_gather(node) else used_names(node))  # type: ignore[arg-type]
        casts, initializers, tables = [], [], set()
        for bound in graph.initializers:
            if (tensor := tensor_of(bound, module)) is not None and identity_of(tensor) in narrow:
                if bound.name in not_tables:
                    wide, bound = bound.name, bound._replace(name=editor.fresh(bound.name))
                    casts.append(Node("Cast", (bound.name,), (wide,), _TO_FLOAT32))
                else:
                    tables.add(bound.name)
            initializers.append(bound)

        def widened_rows(node: Node) -> Node:
            if not _is_gather(node) or node.inputs[0] not in tables:
                return node
            editor.append(node._replace(outputs=(rows := (editor.fresh("rows"),))))
            return Node("Cast", rows, node.outputs, _TO_FLOAT32)

        value_info = [value for value in graph.value_info if value.name not in tables]
        graph = graph.replace(nodes=[*casts, *graph.nodes], initializers=initializers, value_info=value_info)
        return editor.rewrite_nodes(widened_rows, graph)

    return map_nested(top, widening)


def _is_gather(node: Node) -> bool:
    return node.op_type == "Gather" and node.domain in ONNX_DOMAINS and bool(node.inputs)
