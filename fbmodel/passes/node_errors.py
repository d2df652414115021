"""Errors that show where in a graph the fault lies."""

from fbmodel.errors import ValidationError
from fbmodel.ir.graph import Graph
from fbmodel.ir.text import operator_text

_NEIGHBOURS = 2
_LINE_LENGTH = 200


def node_error(problem: str, graph: Graph, position: int, where: str = "") -> ValidationError:
    """Names the operator, its scope and source location, and lists the nodes around it."""
    node = graph.nodes[position]
    places = [f"in {node.scope or where}" if node.scope or where else ""]
    places.append(f"at {node.source_location}" if node.source_location else "")
    lines = [" ".join(filter(None, [operator_text(node), *places])) + f": {problem}"]
    for near in range(max(position - _NEIGHBOURS, 0), min(position + _NEIGHBOURS + 1, len(graph.nodes))):
        lines.append(f"{'-->' if near == position else '   '} {graph.nodes[near]}"[:_LINE_LENGTH])
    return ValidationError("\n".join(lines))
