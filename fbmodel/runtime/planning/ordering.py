"""The engine leaves a convolution's blocks in the order of its own addresses. A plan must not show that."""

from collections.abc import Collection

from fbmodel.ir.graph import Graph
from fbmodel.ir.names import used_names


def in_fixed_order(graph: Graph, kept_names: Collection[str]) -> Graph:
    """Depth first from the outputs, as the engine runs it. Nodes lose the names that it numbered."""
    nodes = graph.nodes
    makers = {name: place for place, node in enumerate(nodes) for name in node.outputs}
    ends = [makers[value.name] for value in graph.outputs if value.name in makers]
    pending, entered, order = [*ends, *range(len(nodes))][::-1], set(), dict[int, None]()
    while pending:
        if (place := pending[-1]) in entered:
            order.setdefault(pending.pop())
        else:
            entered.add(place)
            pending += [makers[name] for name in used_names(nodes[place]) if name in makers][::-1]
    return graph.replace(
        nodes=[
            node._replace(name=node.name if node.name in kept_names else "").map_subgraphs(
                lambda nested: in_fixed_order(nested, kept_names)
            )
            for node in (nodes[place] for place in order)
        ]
    )
