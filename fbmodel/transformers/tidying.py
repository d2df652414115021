"""Take out the small nodes that tracing leaves. Each costs time at every start and for every token."""

from typing import Any

import numpy as np

from fbmodel.ir.attributes import NO_ATTRIBUTES
from fbmodel.ir.graph import Graph, Initializer, Node
from fbmodel.ir.model import Model, map_graphs
from fbmodel.ir.names import NameSource, all_defined_names
from fbmodel.passes.bypass import bypass
from fbmodel.passes.matrices import is_plain
from fbmodel.passes.prune import remove_dead_nodes


def tidied(model: Model) -> Model:
    return map_graphs(model, lambda graph, module: graph if module is None else _Tidier(graph).graph())


class _Tidier:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._names = graph, NameSource(all_defined_names(graph))
        values = (*graph.inputs, *graph.outputs, *graph.value_info)
        self._shapes: dict[str | None, Any] = {v.name: getattr(v.type, "shape", None) for v in values}
        self._makers: dict[str | None, Node] = {}
        self._constants: dict[tuple[int, ...], Initializer] = {}

    def graph(self) -> Graph:
        nodes = []
        for node in self._graph.nodes:
            node = self._reshape(node) if is_plain(node, "Reshape") else self._division(node)
            self._makers[node.outputs[0] if node.outputs else None] = node
            nodes.append(node)
        initializers = [*self._graph.initializers, *self._constants.values()]
        graph = self._graph.replace(nodes=nodes, initializers=initializers)
        return remove_dead_nodes(bypass(graph, lambda node: is_plain(node, "Identity")))

    def _made_by(self, name: str | None, op_type: str) -> Node | None:
        node = self._makers.get(name) if name else None
        return node if node and is_plain(node, op_type) else None

    def _reshape(self, node: Node) -> Node:
        """Where the open sizes keep their places, a 0 stands for each, and no shape has to be computed."""
        source, wanted = node.inputs[0], self._shapes.get(node.outputs[0])
        while earlier := self._made_by(source, "Reshape") or self._made_by(source, "Identity"):
            source = earlier.inputs[0]
        if (known := self._shapes.get(source)) is None or wanted is None or None in wanted or 0 in wanted:
            return node
        if known == wanted:
            return node._replace(op_type="Identity", inputs=(source,), attributes=NO_ATTRIBUTES)
        if any(isinstance(dim, str) and (dim,) != known[axis : axis + 1] for axis, dim in enumerate(wanted)):
            return node
        shape = tuple(0 if isinstance(dim, str) else dim for dim in wanted)
        if shape not in self._constants:
            self._constants[shape] = Initializer(self._names.fresh("shape"), np.array(shape, np.int64))
        return node._replace(inputs=(source, self._constants[shape].name), attributes=NO_ATTRIBUTES)

    def _division(self, node: Node) -> Node:
        """The engine knows an RMS norm only when it divides by its root."""
        if is_plain(node, "Mul") and (inverse := self._made_by(node.inputs[1], "Reciprocal")):
            return node._replace(op_type="Div", inputs=(node.inputs[0], inverse.inputs[0]))
        return node
