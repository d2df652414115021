"""Remove what inference does not need, and compute what it needs only once."""

import numpy as np

from fbmodel.ir.editor import constants_of, reader_counts, remove_dead_nodes
from fbmodel.ir.graph import ONNX_DOMAINS, Graph, Node
from fbmodel.ir.model import Model, map_graphs
from fbmodel.ir.module import EntityType, Module, distinct_modules
from fbmodel.ir.names import without_shadowing
from fbmodel.ir.tensors import to_array
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.passes.bypass import bypass, is_training_edge
from fbmodel.passes.folding import fold_constants
from fbmodel.passes.validation import validate
from fbmodel.storage.in_use import using_files


@using_files
def optimize_for_inference(model: Model, *, limits: Limits = DEFAULT_LIMITS) -> Model:
    """Drop dead nodes, Identity and inference-mode Dropout, and fold constants, in every method.

    The module tree and all slots stay, and so do the outputs' names, order and ids. A module with
    `optimize=False`, and all below it, is left alone. Folding needs the extra [onnx]. It leaves slots'
    tensors, random operators, DequantizeLinear, and nodes whose results are over 64 KiB larger than their
    inputs.
    """
    validate(model, limits=limits)
    protected = protected_modules(model.module) if model.module else set()

    def optimize(graph: Graph, module: Module | None) -> Graph:
        # A function may be called from a protected module, and its attributes are not yet known.
        if module is None or module in protected:
            return graph
        graph = remove_dead_nodes(without_shadowing(graph))
        graph = fold_constants(graph, model.opset_imports)
        return remove_dead_nodes(_without_copies(graph))

    return map_graphs(model, optimize)


def protected_modules(root: Module) -> set[Module]:
    protected = set()
    for module in reversed(distinct_modules(root)):
        if not module.optimize or module in protected:
            children = (c.value for c in module.contents.values() if c.entity_type is EntityType.MODULE)
            protected |= {module, *children}
    return protected


def _without_copies(graph: Graph) -> Graph:
    """Bypass each node whose first output is just its first input. No name may be shadowed."""
    constants = {name: t for nested in graph.walk() for name, t in constants_of(nested).items()}
    used = reader_counts(graph).keys() - {None}

    def may_train(dropout: Node) -> bool:
        mode = (*dropout.inputs, None, None)[2]
        return mode is not None and (mode not in constants or bool(np.any(to_array(constants[mode]))))

    def is_copy(node: Node) -> bool:
        if is_training_edge(node):
            return True
        if node.pinned or node.domain not in ONNX_DOMAINS or not node.inputs or node.inputs[0] is None:
            return False
        passes_on = node.op_type == "Identity" or (node.op_type == "Dropout" and not may_train(node))
        return passes_on and used.isdisjoint(node.outputs[1:])

    return bypass(graph, is_copy)
