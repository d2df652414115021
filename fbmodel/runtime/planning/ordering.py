"""The engine de-interleaves results in the order of its own addresses. A plan must not show that."""

import functools
from collections.abc import Collection

from fbmodel.ir.editor import producers_of
from fbmodel.ir.graph import Graph
from fbmodel.ir.names import used_names


def in_fixed_order(graph: Graph, kept_names: Collection[str]) -> Graph:
    """Depth first from the outputs, as the engine runs it. Nodes lose the names that it numbered."""
    nodes, producers = graph.nodes, producers_of(graph)
    ends = [producers[value.name] for value in graph.outputs if value.name in producers]
    pending, entered, order = [*ends, *range(len(nodes))][::-1], set(), dict[int, None]()
    while pending:
        if (place := pending[-1]) in entered:
            order.setdefault(pending.pop())
        else:
            entered.add(place)
            pending += [producers[name] for name in used_names(nodes[place]) if name in producers][::-1]
    inside = functools.partial(in_fixed_order, kept_names=kept_names)
    ordered = (nodes[place].map_subgraphs(inside) for place in order)
    return graph.replace(nodes=[n if n.name in kept_names else n._replace(name="") for n in ordered])
