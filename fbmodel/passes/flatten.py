"""Turn a method into the one self-contained graph that ONNX needs."""

from collections.abc import Callable
from typing import NamedTuple

from fbmodel.ir.editor import GraphEditor, all_nodes, map_initializers, tensor_of
from fbmodel.ir.graph import OWN_DOMAIN, Function, Graph, Initializer, Node
from fbmodel.ir.model import Model, find_method
from fbmodel.ir.module import join_path
from fbmodel.ir.names import without_shadowing
from fbmodel.ir.tensors import constant_tensor
from fbmodel.passes.exportable import check_exportable


class FlatModel(NamedTuple):
    graph: Graph
    opsets: dict[str, int]
    functions: list[Function]


def flat_model(model: Model, method: str, inlined: Graph) -> FlatModel:
    """Give each initializer its slot's tensor and full path, and each defaulted argument an initializer."""
    path, module, found = find_method(model, method)
    opsets = {domain: v for function in model.functions for domain, v in function.opset_imports}
    # The domains of our own functions matter once those are inlined. An ONNX function keeps its own.
    if added := opsets.keys() - model.opset_imports.keys():
        added &= {node.domain for node in all_nodes(inlined)}
    opsets = dict(model.opset_imports) | {domain: v for domain, v in opsets.items() if domain in added}
    opsets.pop(OWN_DOMAIN, None)
    functions = [function for function in model.functions if function.domain != OWN_DOMAIN]
    check_exportable(inlined, opsets)
    for function in functions:
        check_exportable(function.graph, dict(function.opset_imports) or opsets)

    def with_slot_tensor(bound: Initializer) -> Initializer:
        if not bound.slot:
            return bound
        return Initializer(
            bound.name, tensor_of(bound, module), join_path(path, bound.slot), bound.onnx_extra
        )

    graph = hoist(map_initializers(inlined, with_slot_tensor), lambda bound: bound.slot is not None)
    taken = {bound.name for bound in graph.initializers}
    defaults = [
        Initializer(value.name, constant_tensor(default, getattr(value.type, "dtype", None)))
        for value in graph.inputs
        if (default := found.defaults.get(value.name)) is not None and value.name not in taken
    ]
    return FlatModel(graph.replace(initializers=[*graph.initializers, *defaults]), opsets, functions)


def hoist(graph: Graph, selected: Callable[[Initializer], bool]) -> Graph:
    """Move the selected initializers up to the main graph, since only there can they be external."""
    if not any(selected(bound) for nested in list(graph.walk())[1:] for bound in nested.initializers):
        return graph
    editor = GraphEditor(without_shadowing(graph))
    hoisted = editor.initializers

    def emptied(nested: Graph) -> Graph:
        inputs, outputs = ({value.name for value in values} for values in (nested.inputs, nested.outputs))
        kept, copies = [], []
        for bound in nested.initializers:
            if bound.name in inputs or not selected(bound):
                kept.append(bound)
            elif bound.name in outputs:
                # A nested graph may not return an outer value directly.
                hoisted.append(bound._replace(name=editor.fresh(bound.name)))
                copies.append(Node("Identity", (hoisted[-1].name,), (bound.name,)))
            else:
                hoisted.append(bound)
        nodes = [node.map_subgraphs(emptied) for node in nested.nodes]
        return nested.replace(nodes=copies + nodes, initializers=kept)

    return editor.rewrite(lambda node: node.map_subgraphs(emptied))
