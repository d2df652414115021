"""Which names a graph defines and uses, and how to change them without crossing scopes."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from fbmodel.ir.graph import Graph, Node


class NameSource:
    """Hands out names that differ from each other and from those already taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._next_suffix: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._next_suffix[wanted] = suffix = self._next_suffix.get(wanted, 0) + 1
            name = f"{wanted}_{suffix}"
        self._taken.add(name)
        return name


def defined_names(graph: Graph) -> list[str]:
    """The names that the graph itself defines, in order and each once. Nested graphs have their own."""
    names = [value.name for value in graph.inputs] + [bound.name for bound in graph.initializers]
    names += [name for node in graph.nodes for name in node.outputs if name is not None]
    return list(dict.fromkeys(names))


def all_defined_names(graph: Graph) -> set[str]:
    return {name for nested in graph.walk() for name in defined_names(nested)}


def used_names(node: Node) -> Iterator[str]:
    """What a node reads: its inputs, and whatever its nested graphs take from outside."""
    yield from (name for name in node.inputs if name is not None)
    if node.attributes:
        for graph in node.subgraphs():
            yield from free_names(graph)


def free_names(graph: Graph) -> list[str]:
    defined = set(defined_names(graph))
    used = [name for node in graph.nodes for name in used_names(node)] + [v.name for v in graph.outputs]
    return [name for name in dict.fromkeys(used) if name not in defined]


def rename_node(node: Node, names: Mapping[str, str | None]) -> Node:
    """Rename a node's own inputs and outputs. Its nested graphs are left as they are."""
    return node._replace(inputs=renamed_edges(node.inputs, names), outputs=renamed_edges(node.outputs, names))


def renamed_edges(edges: Iterable[str | None], names: Mapping[str, str | None]) -> tuple[str | None, ...]:
    return tuple([name and names.get(name, name) for name in edges])


def rename(graph: Graph, names: Mapping[str, str], nested_name: Callable[[str], str] = str) -> Graph:
    """Apply `names` to definitions and uses. What a nested graph defines goes through `nested_name`."""

    def rename_nested(nested: Graph) -> Graph:
        outer = {name: names[name] for name in free_names(nested) if name in names}
        own = {name: nested_name(name) for name in defined_names(nested)}
        return rename(nested, outer | own, nested_name)

    renamed = {
        field: [item._replace(name=names.get(item.name, item.name)) for item in getattr(graph, field)]
        for field in ("inputs", "outputs", "initializers", "value_info")
    }
    return graph.replace(
        nodes=[rename_node(node, names).map_subgraphs(rename_nested) for node in graph.nodes], **renamed
    )


def without_shadowing(graph: Graph) -> Graph:
    """The same graph, with no name defined in two scopes. Passes can then treat names as global."""
    if not any(node.attributes and node.subgraphs() for node in graph.nodes):
        return graph
    return rename(graph, {}, NameSource(defined_names(graph)).fresh)
