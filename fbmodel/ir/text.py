"""Graphs as readable text. Arguments are untyped because `graph` imports this module."""

from collections.abc import Iterable
from typing import Any

from fbmodel.ir.attributes import ELEMENT_KINDS, Attribute, AttributeKind
from fbmodel.ir.tensors import SparseTensor, info_of, is_tensor

_SHOWN_ELEMENTS = 8


def graph_text(graph: Any) -> str:
    return "\n".join(_graph_lines(graph, f"graph {graph.name}".rstrip(), ""))


def operator_text(node: Any) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else str(node.op_type)


def node_text(node: Any) -> str:
    """One line. Nested graphs appear by name only."""
    arguments = _names(node.inputs) + [f"{name}={attribute_text(a)}" for name, a in node.attributes.items()]
    notes = " ".join(filter(None, (node.name, node.scope, node.source_location)))
    call = f"{', '.join(_names(node.outputs))} = {operator_text(node)}({', '.join(arguments)})"
    return f"{call}  # {notes}" if notes else call


def _graph_lines(graph: Any, title: str, indent: str) -> Iterable[str]:
    yield f"{indent}{title}({', '.join(map(str, graph.inputs))}):"
    for bound in graph.initializers:
        source = _element(bound.tensor) if bound.slot is None else f"self.{bound.slot}"
        yield f"{indent}  %{bound.name} = {source}"
    for node in graph.nodes:
        yield f"{indent}  {node_text(node)}"
        for name, attribute in node.attributes.items():
            if attribute.element_kind is AttributeKind.GRAPH:
                for nested in attribute.elements:
                    yield from _graph_lines(nested, name, indent + "    ")
    yield f"{indent}  return {', '.join(map(str, graph.outputs))}"


def _names(names: Iterable[str | None]) -> list[str]:
    return ["_" if name is None else f"%{name}" for name in names]


def attribute_text(attribute: object) -> str:
    if not isinstance(attribute, Attribute):
        return repr(attribute)  # Validation prints the node that it refuses.
    if attribute.reference:
        return f"@{attribute.reference}"
    elements = attribute.elements
    if attribute.element_kind is AttributeKind.GRAPH:
        shown = ["<graph>"] * min(len(elements), _SHOWN_ELEMENTS)
    else:
        shown = [_element(element) for element in elements[:_SHOWN_ELEMENTS]]
    if len(elements) > _SHOWN_ELEMENTS:
        shown.append(f"... {len(elements):,} in all")
    return f"[{', '.join(shown)}]" if attribute.kind in ELEMENT_KINDS else shown[0]


def _element(value: Any) -> str:
    if isinstance(value, SparseTensor):
        return f"<sparse {info_of(value.values).dtype}{list(value.shape)}>"
    if is_tensor(value):
        return f"<{info_of(value)}>"
    if isinstance(value, float):
        return f"{value:.7g}"
    return repr(value) if isinstance(value, str | bytes) else str(value)
