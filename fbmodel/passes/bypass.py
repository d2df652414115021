"""Take out nodes that only pass their first input on."""

from collections.abc import Callable

from fbmodel.errors import ValidationError
from fbmodel.ir.editor import GraphEditor, all_nodes
from fbmodel.ir.graph import OWN_DOMAIN, SET_GRAD, Graph, Node
from fbmodel.ir.model import Model, map_graphs, top_graphs
from fbmodel.ir.names import rename, used_names, without_shadowing


def is_training_edge(node: Node) -> bool:
    return node.op_type == SET_GRAD and node.domain == OWN_DOMAIN


def identity(source: str, target: str, like: Node) -> Node:
    return Node("Identity", (source,), (target,), scope=like.scope, source_location=like.source_location)


def remove_nodes(model: Model, selected: Callable[[Node], bool]) -> Model:
    """Bypass the selected nodes in every graph. A model without any is returned as it is."""
    if not any(_holds(graph, selected) for graph in top_graphs(model)):
        return model
    return map_graphs(model, lambda graph, _: bypass(graph, selected))


def bypass(graph: Graph, selected: Callable[[Node], bool]) -> Graph:
    """Wire each selected node's first input to the readers of its first output. Outputs keep their names."""
    return _bypass(without_shadowing(graph), selected) if _holds(graph, selected) else graph


def _holds(graph: Graph, selected: Callable[[Node], bool]) -> bool:
    return any(map(selected, all_nodes(graph)))


def _bypass(graph: Graph, selected: Callable[[Node], bool]) -> Graph:
    outputs = {value.name for value in graph.outputs}
    used = outputs.union(*map(used_names, graph.nodes))
    editor = GraphEditor(graph)
    exits: list[tuple[int, Node]] = []
    aliases: dict[str, str] = {}

    def bypassed(node: Node) -> Node | None:
        if not selected(node):
            return node.map_subgraphs(lambda nested: _bypass(nested, selected))
        if not node.inputs or node.inputs[0] is None or used.intersection(node.outputs[1:]):
            raise ValidationError(
                f"cannot bypass a node without an input, or with two results in use: {node}"
            )
        if node.outputs and node.outputs[0] in outputs:
            exits.append((len(editor.nodes), node))
            return identity(node.inputs[0], str(node.outputs[0]), node)
        if node.outputs and node.outputs[0] is not None:
            aliases[node.outputs[0]] = node.inputs[0]
        return None

    kept = editor.rewrite(bypassed).nodes
    _shorten_chains(aliases)

    # Where an output was merely copied from another node's result, that node can write it directly.
    renamable = {name for node in kept if not node.pinned for name in node.outputs} - outputs
    promoted: dict[str, str] = {}
    dropped = set()
    for position, node in exits:
        source = aliases.get(str(node.inputs[0]), str(node.inputs[0]))
        if source in renamable and source not in promoted:
            promoted[source] = str(node.outputs[0])
            dropped.add(position)
    names = {name: promoted.get(source, source) for name, source in aliases.items()} | promoted
    return rename(
        graph.replace(
            nodes=[node for position, node in enumerate(kept) if position not in dropped],
            value_info=[value for value in graph.value_info if value.name not in names],
        ),
        names,
    )


def _shorten_chains(aliases: dict[str, str]) -> None:
    for name in aliases:
        chain = []
        while name in aliases:
            chain.append(name)
            name = aliases[name]
        aliases.update(dict.fromkeys(chain, name))
