"""Take out the small nodes that tracing leaves. Each costs time at every start and for every token."""

from typing import Any

from fbmodel.interop.engine import ENGINE_DOMAIN
from fbmodel.ir.attributes import NO_ATTRIBUTES
from fbmodel.ir.editor import GraphEditor, attribute, is_plain, remove_dead_nodes
from fbmodel.ir.graph import Graph, Node
from fbmodel.ir.model import Model, map_graphs
from fbmodel.passes.bypass import bypass


def tidied(model: Model, fused: bool) -> Model:
    """Only a model that is `fused` already gets more of the engine's own operators."""
    return map_graphs(model, lambda graph, module: graph if module is None else _Tidier(graph).tidied(fused))


def _swaps_heads(node: Node) -> bool:
    return is_plain(node, "Transpose") and attribute(node, "perm", None) == (0, 2, 1, 3)


class _Tidier(GraphEditor):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        values = (*graph.inputs, *graph.outputs, *graph.value_info)
        self._shapes: dict[str | None, Any] = {v.name: getattr(v.type, "shape", None) for v in values}
        self._producers: dict[str | None, Node] = {}

    def tidied(self, fused: bool) -> Graph:
        graph = self.rewrite(lambda node: (fused and self._rotation(node)) or self._division(node))
        return remove_dead_nodes(bypass(graph, lambda node: is_plain(node, "Identity")))

    def append(self, node: Node) -> None:
        super().append(node := self._reshape(node) if is_plain(node, "Reshape") else node)
        self._producers[node.outputs[0] if node.outputs else None] = node

    def _made_by(self, name: str | None, op_type: str) -> Node | None:
        node = self._producers.get(name) if name else None
        return node if node and is_plain(node, op_type) else None

    def _reshape(self, node: Node) -> Node:
        """Where the open sizes keep their places, a 0 stands for each, and no shape has to be computed."""
        source, wanted = node.inputs[0], self._shapes.get(node.outputs[0])
        if self._is_guard(node):
            return node
        while earlier := self._made_by(source, "Reshape") or self._made_by(source, "Identity"):
            if self._is_guard(earlier):
                break
            source = earlier.inputs[0]
        if (known := self._shapes.get(source)) is None or wanted is None or None in wanted or 0 in wanted:
            return node
        if known == wanted:
            return node._replace(op_type="Identity", inputs=(source,), attributes=NO_ATTRIBUTES)
        if any(isinstance(dim, str) and (dim,) != known[axis : axis + 1] for axis, dim in enumerate(wanted)):
            return node
        shape = tuple(0 if isinstance(dim, str) else dim for dim in wanted)
        return node._replace(inputs=(source, self.operand(shape)), attributes=NO_ATTRIBUTES)

    def _is_guard(self, node: Node) -> bool:
        """Whether the node's shape waits for a check of sizes, which is the only node that has a name."""
        check = self._made_by(self._inputs_of(node.inputs[-1], "Tile")[0], "Reshape")
        return bool(node.name or (check and check.name))

    def _inputs_of(self, name: str | None, op_type: str) -> tuple[Any, ...]:
        """Two Nones unless such a node makes it."""
        return node.inputs if (node := self._made_by(name, op_type)) else (None, None)

    def _rotation(self, node: Node) -> Node | None:
        """Rotary positions: x * cos + [-second half, first half] * sin, between two swaps of the heads."""
        straight, turned = self._inputs_of(node.inputs[0], "Add") if _swaps_heads(node) else (None, None)
        (x, cos), (halves, sin) = self._inputs_of(straight, "Mul"), self._inputs_of(turned, "Mul")
        negated, first, *_ = *self._inputs_of(halves, "Concat"), None
        second, swap = self._inputs_of(negated, "Neg")[0], self._made_by(x, "Transpose")
        if (
            not swap
            or not _swaps_heads(swap)
            or any(self._inputs_of(h, "Slice")[0] != x for h in (first, second))
        ):
            return None
        tables = [self._inputs_of(part, "Unsqueeze")[0] for part in (cos, sin)]
        match self._shapes.get(swap.inputs[0]):
            case [str(batch), str(length), int(heads), int(width)] if all(
                self._shapes.get(table) == (batch, length, width) for table in tables
            ):
                add = self.add
            case _:
                return None
        # The operator looks its angles up by position, so each token gets a row of its own.
        rows = [
            add("Reshape", add("Slice", table, (0,), (width // 2,), (2,)), (-1, width // 2))
            for table in tables
        ]
        sizes = add("Shape", tables[0], end=2)
        positions = add("Reshape", add("Range", 0, add("ReduceProd", sizes, keepdims=0), 1), sizes)
        flat = batch, length, heads * width
        # The shape has to be known before the node is appended, so that earlier reshapes merge into it.
        joined_shape = self.operand((0, 0, flat[2]))
        self._shapes[joined := self.fresh("reshape")] = flat
        location = node.source_location
        self.append(Node("Reshape", (swap.inputs[0], joined_shape), (joined,), source_location=location))
        self._shapes[rotated := add("RotaryEmbedding", joined, positions, *rows, domain=ENGINE_DOMAIN)] = flat
        inputs = rotated, self.operand((0, 0, heads, width))
        return node._replace(op_type="Reshape", inputs=inputs, attributes=NO_ATTRIBUTES)

    def _division(self, node: Node) -> Node:
        """The engine knows an RMS norm only when it divides by its root."""
        if is_plain(node, "Mul") and (inverse := self._made_by(node.inputs[1], "Reciprocal")):
            return node._replace(op_type="Div", inputs=(node.inputs[0], inverse.inputs[0]))
        return node
