"""The tensors that lie in graphs rather than in slots. Some exporters keep their weights there."""

import math
from collections.abc import Iterator
from typing import Any

from fbmodel.inspection.tree import graphs_by_name
from fbmodel.ir.attributes import AttributeKind
from fbmodel.ir.graph import Graph
from fbmodel.ir.model import Model
from fbmodel.ir.names import NameSource
from fbmodel.ir.tensors import AnyTensor, SparseTensor

# A smaller one is a shape or a factor, and is shown with the node that reads it.
# It gets no statistics, since a mask's infinity is ordinary.
SHOWN_ELEMENTS = 8


def constants_of(model: Model) -> dict[str, AnyTensor]:
    """Under names that no other tensor has."""
    graphs: dict[Graph, str] = {}
    for method, graph in graphs_by_name(model).items():
        graphs.setdefault(graph, method)
    held = [
        (f"(constants).{method}.{name}", tensor)
        for graph, method in graphs.items()
        for name, value in _held(graph)
        if (tensor := value.values if isinstance(value, SparseTensor) else value) is not None
        and math.prod(tensor.shape) > SHOWN_ELEMENTS
    ]
    names = NameSource(model.tensors if held else ())
    return {names.fresh(name): tensor for name, tensor in held}


def _held(top: Graph) -> Iterator[tuple[str | None, Any]]:
    for graph in top.walk():
        yield from ((bound.name, bound.tensor) for bound in graph.initializers)
        for node in graph.nodes:
            for attribute in node.attributes.values():
                if attribute.element_kind in (AttributeKind.TENSOR, AttributeKind.SPARSE_TENSOR):
                    yield from ((next(iter(node.outputs), node.op_type), t) for t in attribute.elements)
