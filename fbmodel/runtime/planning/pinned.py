"""Hide the nodes of a module with `optimize=False` while the engine rewrites the rest.

Each waits in an If whose condition is unknown. No rewrite crosses that, and types still do.
"""

from fbmodel.ir.attributes import Attributes
from fbmodel.ir.builder import as_attribute
from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import GraphEditor, all_nodes
from fbmodel.ir.graph import Graph, Node, Value
from fbmodel.ir.names import NameSource, used_names
from fbmodel.ir.types import TensorType


class HiddenNodes:
    """`graph` is what the engine may rewrite, and `read` is what the hidden nodes read."""

    def __init__(self, graph: Graph) -> None:
        self._original = self.graph = graph
        self._hidden: dict[str, Node] = {}
        self._editor, self._labels = GraphEditor(graph), NameSource(node.name for node in graph.nodes)
        self._condition = Value(self._editor.fresh("unknown"), TensorType(DType.BOOL, ()))
        edited = self._editor.rewrite(lambda node: self._hide(node) if _holds_pinned(node) else node)
        self.read = {name for node in self._hidden.values() for name in used_names(node)}
        if self._hidden:
            # The engine keeps outputs, and their names.
            ends = self.read.union(*(filter(None, node.outputs) for node in self._hidden.values()))
            kept = sorted(ends - {value.name for value in graph.outputs})
            self.graph = edited.replace(
                inputs=[*graph.inputs, self._condition], outputs=[*graph.outputs, *map(Value, kept)]
            )

    def restored(self, rewritten: Graph) -> Graph:
        graph = GraphEditor(rewritten).rewrite(lambda node: self._hidden.get(node.name, node))
        return graph.replace(
            inputs=[value for value in rewritten.inputs if value.name != self._condition.name],
            outputs=rewritten.outputs[: len(self._original.outputs)],
        )

    def _hide(self, node: Node) -> Node:
        inner = tuple(name and self._editor.fresh(name) for name in node.outputs)
        branch = as_attribute(
            Graph((), map(Value, filter(None, inner)), [node._replace(outputs=inner)], name="b")
        )
        self._hidden[label := self._labels.fresh("hidden")] = node
        branches = Attributes(then_branch=branch, else_branch=branch)
        return Node("If", (self._condition.name,), tuple(filter(None, node.outputs)), branches, name=label)


def _holds_pinned(node: Node) -> bool:
    return node.pinned or any(inner.pinned for nested in node.subgraphs() for inner in all_nodes(nested))
