"""Tidy one method's graph as the exporter tidies a whole model, so that the engine finds its patterns.

This is also what turns `CastLike` into `Cast`; a leftover one keeps a convolution from fusing.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, rewriter

from fbmodel.ir.graph import CALL_METHOD, OWN_DOMAIN
from fbmodel.ir.names import NameSource

_ROUNDS = 2


def simplify(model: ir.Model) -> Any:
    """A `ModelProto` with the same inputs and outputs. Equal graphs give equal bytes."""
    _rename(model.graph)
    # Not optimizer.optimize, which would merge two calls of a module that draws random numbers.
    for _ in range(_ROUNDS):
        with np.errstate(all="ignore"):  # A model may take the log of 0, and then not use it.
            optimizer.fold_constants_ir(model, onnx_shape_inference=True, should_fold=_should_fold)
        rewriter.rewrite(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.RemoveUnusedNodesPass()(model)
    _rename(model.graph)
    _clear_metadata(model.graph)
    return ir.to_proto(model)


def _should_fold(node: ir.Node) -> bool | None:
    return False if node.domain == OWN_DOMAIN else None


def _rename(graph: ir.Graph) -> None:
    """Name inner values after their operators, in order, rather than after their place in the whole model."""
    fixed = {*graph.inputs, *graph.outputs}
    names = NameSource(str(value.name) for value in fixed)
    for nested in (graph, *graph.subgraphs()):
        constants = list(nested.initializers.values())
        nested.initializers.clear()
        for value in constants:
            if value not in fixed:
                value.name = names.fresh("constant")
            nested.register_initializer(value)
        inner = [(value, "input") for value in nested.inputs]
        inner += [(value, _stem(node)) for node in nested for value in node.outputs]
        for value, stem in inner:
            if value not in fixed and value.name != "":
                value.name = names.fresh(stem)


def _stem(node: ir.Node) -> str:
    if node.domain != OWN_DOMAIN:
        return node.op_type.lower()
    if node.op_type == CALL_METHOD:
        return node.attributes["module"].as_string()
    return node.attributes["function"].as_string().rpartition(".")[2]


def _clear_metadata(graph: ir.Graph) -> None:
    for nested in (graph, *graph.subgraphs()):
        nested.metadata_props.clear()
        location = next((node.doc_string for node in nested if node.doc_string), None)
        for value in (*nested.inputs, *nested.initializers.values()):
            value.metadata_props.clear()
        for node in nested:
            node.name = None
            node.metadata_props.clear()
            if node.op_type != CALL_METHOD:
                # A node that replaced others is taken to come from the same line as its neighbour.
                location = node.doc_string = node.doc_string or location
            for value in node.outputs:
                value.metadata_props.clear()
