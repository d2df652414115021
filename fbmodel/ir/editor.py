"""The one way in which passes look into a graph and make a changed copy of it."""

import functools
from collections import Counter
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from fbmodel.ir.builder import as_attributes
from fbmodel.ir.graph import ONNX_DOMAINS, Graph, Initializer, Node
from fbmodel.ir.module import Module
from fbmodel.ir.names import NameSource, all_defined_names, used_names
from fbmodel.ir.tensors import AnyTensor, SparseTensor

# What takes a node's place, or None to drop it. Nodes that the rule adds meanwhile come before that.
Rule = Callable[[Node], Node | None]


class GraphEditor:
    """Collects new `nodes` and `initializers` for `graph`, under names that none of its scopes has.

    With `merges`, a node that is added twice is made once.
    """

    def __init__(self, graph: Graph, *, merges: bool = False) -> None:
        self.graph, self.nodes, self.initializers = graph, list[Node](), list[Initializer]()
        # The node that a rule was given. Added nodes take its scope and source location.
        self._origin = Node("", (), ())
        self._merges, self._made = merges, dict[object, str]()

    @functools.cached_property
    def _names(self) -> NameSource:
        return NameSource(all_defined_names(self.graph))

    def fresh(self, wanted: str) -> str:
        return self._names.fresh(wanted)

    def add(self, op_type: str, /, *inputs: Any, domain: str = "", **attributes: Any) -> str:
        """Append a node, and give its result. An array, an int or a tuple of ints becomes a constant."""
        names = tuple(map(self.operand, inputs))
        key = (op_type, names, *attributes.items()) if self._merges else None
        if key in self._made:
            return self._made[key]
        result, known = self.fresh(op_type.lower()), as_attributes(attributes)
        scope, location = self._origin.scope, self._origin.source_location
        self.append(Node(op_type, names, (result,), known, domain, scope=scope, source_location=location))
        if key:
            self._made[key] = result
        return result

    def append(self, node: Node) -> None:
        self.nodes.append(node)

    def operand(self, given: Any) -> str | None:
        if isinstance(given, int | tuple):
            return self.constant(np.array(given, np.int64), given)
        return self.constant(given) if isinstance(given, np.ndarray) else given

    def constant(self, tensor: AnyTensor, key: object = None) -> str:
        """Constants with the same `key` are made once."""
        if key in self._made:
            return self._made[key]
        self.initializers.append(Initializer(name := self.fresh("constant"), tensor))
        if key is not None:
            self._made[key] = name
        return name

    def newest_as(self, outputs: tuple[str | None, ...]) -> Node:
        """Take back the newest node, with those outputs, so that it can stand in for another."""
        return self.nodes.pop()._replace(outputs=outputs)

    def rewrite(self, rule: Rule, *, nested: bool = False) -> Graph:
        """The graph after `rule`, and with the new initializers. With `nested`, its subgraphs go first."""
        apply = functools.partial(self.rewrite_nodes, rule)
        graph = map_nested(self.graph, apply) if nested else apply(self.graph)
        return graph.replace(initializers=[*graph.initializers, *self.initializers])

    def rewrite_nodes(self, rule: Rule, graph: Graph) -> Graph:
        """Of one graph alone. A rule may call this for the subgraphs of its node."""
        outer, self.nodes = (self.nodes, self._origin), []
        for node in graph.nodes:
            self._origin = node
            if (kept := rule(node)) is not None:
                self.append(kept)
        graph = graph.replace(nodes=self.nodes)
        self.nodes, self._origin = outer
        return graph


def map_nested(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """Apply `change` to each nested graph, and then to this one."""
    inside = functools.partial(map_nested, change=change)
    return change(graph.replace(nodes=[n.map_subgraphs(inside) if n.attributes else n for n in graph.nodes]))


def map_initializers(graph: Graph, change: Callable[[Initializer], Initializer]) -> Graph:
    """In nested graphs too."""
    return map_nested(graph, lambda nested: nested.replace(initializers=map(change, nested.initializers)))


def without_types(graph: Graph, names: Container[str | None]) -> Graph:
    """Forget the types of those inner values, in nested graphs too."""
    return map_nested(graph, lambda g: g.replace(value_info=[v for v in g.value_info if v.name not in names]))


def all_nodes(graph: Graph) -> list[Node]:
    """Its own, and then those of nested graphs."""
    return [node for nested in graph.walk() for node in nested.nodes]


def producers_of(graph: Graph) -> dict[str | None, int]:
    """For each result, the position of the node that makes it."""
    return {name: position for position, node in enumerate(graph.nodes) for name in node.outputs}


def reader_counts(graph: Graph) -> Counter[str | None]:
    """How often each name is an input of a node or an output of a graph, in nested graphs too."""
    readers = Counter[str | None]()
    for nested in graph.walk():
        readers.update([name for node in nested.nodes for name in node.inputs])
        readers.update([value.name for value in nested.outputs])
    return readers


def constants_of(graph: Graph) -> dict[str, AnyTensor]:
    """Its dense initializers, but for those that only name a slot, and the defaults of inputs."""
    inputs = {value.name for value in graph.inputs}
    return {b.name: t for b in graph.initializers if (t := tensor_of(b)) is not None and b.name not in inputs}


def tensor_of(bound: Initializer, module: Module | None = None) -> AnyTensor | None:
    """Its own tensor, or with a `module` that in its slot. None for a sparse one."""
    if bound.slot is not None and module is not None:
        return module.slot(bound.slot).tensor
    return None if isinstance(bound.tensor, SparseTensor) else bound.tensor


def is_plain(node: Node, *op_types: str) -> bool:
    """Whether it is one of these standard operators, and may be rewritten."""
    return node.op_type in op_types and node.domain in ONNX_DOMAINS and not node.pinned and all(node.outputs)


def attribute(node: Node, name: str, default: Any) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def remove_dead_nodes(graph: Graph, keep_pinned: bool = True) -> Graph:
    in_nested = functools.partial(remove_dead_nodes, keep_pinned=keep_pinned)
    nodes = [
        node.map_subgraphs(in_nested) if node.attributes and not (node.pinned and keep_pinned) else node
        for node in graph.nodes
    ]
    producers, needed = producers_of(graph), {value.name for value in graph.outputs}
    live = {position for position, node in enumerate(nodes) if node.pinned and keep_pinned}
    live |= {producers[name] for name in needed if name in producers}
    pending = list(live)
    while pending:
        for name in used_names(nodes[pending.pop()]):
            needed.add(name)
            if name in producers and producers[name] not in live:
                live.add(producers[name])
                pending.append(producers[name])
    needed |= {value.name for value in graph.inputs}
    return graph.replace(
        nodes=[node for position, node in enumerate(nodes) if position in live],
        initializers=[bound for bound in graph.initializers if bound.name in needed],
        value_info=[v for v in graph.value_info if v.name in needed or producers.get(v.name) in live],
    )
