"""Graphs in the form that the page draws. Those that are alike, such as a model's layers, are kept once.

A graph is its values, inputs, outputs, nodes and groups. Texts that repeat are positions in `strings`.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fbmodel.inspection.summary import operator_name
from fbmodel.inspection.view.constants import SHOWN_ELEMENTS
from fbmodel.inspection.view.grouping import NodeRow, grouped
from fbmodel.inspection.view.scopes import scopes_and_source
from fbmodel.ir.attributes import Attribute, AttributeKind
from fbmodel.ir.graph import CALL_FUNCTION, ONNX_DOMAINS, Graph, Node
from fbmodel.ir.model import Model
from fbmodel.ir.module import Module
from fbmodel.ir.names import free_names
from fbmodel.ir.tensors import AnyTensor, SparseTensor, info_of, is_tensor
from fbmodel.ir.text import attribute_text
from fbmodel.passes.calls import function_table, is_call

_TEXT_CHARACTERS = 500
_MAIN_OPERATORS = {"Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "Softmax"}

# A function's position in its model, by its domain, name and overload, and by its name alone.
Functions = Mapping[Any, int]


class _Value(NamedTuple):
    """A weight has a `slot`, and a constant its `text`. A large constant has its table name as `slot`."""

    name: str
    type: int = 0
    slot: str | None = None
    text: int = 0

    @property
    def is_fixed(self) -> bool:
        return self.slot is not None or bool(self.text)


class GraphTables:
    def __init__(self, constants: Iterable[Mapping[str, AnyTensor]]) -> None:
        """`constants` has each model's, under their names in its table."""
        self._listed = {id(tensor): name for named in constants for name, tensor in named.items()}
        self.strings: dict[str, int] = {"": 0}
        self._graphs: dict[tuple[Any, ...], int] = {}
        self._seen: dict[Graph, int] = {}

    @property
    def graphs(self) -> list[tuple[Any, ...]]:
        return list(self._graphs)

    def string_id(self, text: str) -> int:
        if len(text) > _TEXT_CHARACTERS:
            text = text[:_TEXT_CHARACTERS] + "..."
        return self.strings.setdefault(text, len(self.strings))

    @staticmethod
    def functions_of(model: Model) -> Functions:
        whole = {(f.domain, f.name, f.overload): number for number, f in enumerate(model.functions)}
        called = function_table(model.functions).items()
        return {**{name: whole[f.domain, f.name, f.overload] for name, f in called}, **whole}

    def methods_of(self, module: Module, functions: Functions) -> list[tuple[str, int]]:
        return [(name, self.add(method.graph, functions)) for name, method in module.methods.items()]

    def add(self, graph: Graph, functions: Functions, outer: Mapping[str, _Value] | None = None) -> int:
        """Its position in `graphs`. A nested graph reads the `outer` values too."""
        if graph not in self._seen:
            self._seen[graph] = self._graphs.setdefault(
                self._table(graph, functions, outer), len(self._graphs)
            )
        return self._seen[graph]

    def _table(
        self, graph: Graph, functions: Functions, outer: Mapping[str, _Value] | None
    ) -> tuple[Any, ...]:
        taken = [] if outer is None else free_names(graph)
        values = self._described_values(graph) | {
            name: (outer or {}).get(name, _Value(name)) for name in taken
        }
        numbers = {name: number for number, name in enumerate(values)}

        def numbered(names: Iterable[str | None]) -> tuple[int, ...]:
            return tuple([numbers.setdefault(name, len(numbers)) if name else -1 for name in names])

        inputs = [
            name for name in (*(value.name for value in graph.inputs), *taken) if not values[name].is_fixed
        ]
        nodes, paths, is_prominent = list[NodeRow](), [], []
        for node in (node for node in graph.nodes if _constant_of(node) is None):
            (path, source), targets = scopes_and_source(node), self._targets(node, functions, values)
            captured = dict.fromkeys(name for nested in node.subgraphs() for name in free_names(nested))
            attributes = tuple(
                (self.string_id(key), self.string_id(_attribute(a))) for key, a in node.attributes.items()
            )
            read, made = numbered([*node.inputs, *captured]), numbered(node.outputs)
            operator = self.string_id(operator_name(node))
            notes = attributes, self.string_id(source), targets
            nodes.append(NodeRow(operator, node.name, read, made, *notes, len(node.inputs)))
            paths.append(path)
            is_prominent.append(
                bool(targets) or node.domain not in ONNX_DOMAINS or node.op_type in _MAIN_OPERATORS
            )
        ends = numbered(inputs), numbered(value.name for value in graph.outputs)
        slots = {numbers[name]: value.slot for name, value in values.items() if value.slot is not None}
        groups = grouped(nodes, paths, is_prominent, slots)
        return (
            tuple(values.get(name, (name,)) for name in numbers),
            *ends,
            tuple(nodes),
            tuple((label, self.string_id(kind), members) for label, kind, members in groups),
        )

    def _described_values(self, graph: Graph) -> dict[str, _Value]:
        typed = (*graph.value_info, *graph.outputs, *graph.inputs)
        values: dict[str, _Value] = {}
        for value in typed:
            if value.type or value.name not in values:
                values[value.name] = _Value(value.name, self.string_id(str(value.type or "")))
        for bound in graph.initializers:
            if bound.slot is None:
                values[bound.name] = self._constant(bound.name, bound.tensor, _tensor(bound.tensor))
            else:
                values[bound.name] = _Value(bound.name, slot=bound.slot)
        for name, attribute in filter(None, map(_constant_of, graph.nodes)):
            values[name] = self._constant(name, attribute.value, _attribute(attribute))
        return values

    def _constant(self, name: str, held: object, text: str) -> _Value:
        tensor = held.values if isinstance(held, SparseTensor) else held
        return _Value(name, slot=self._listed.get(id(tensor)), text=self.string_id(text))

    def _targets(
        self, node: Node, functions: Functions, values: Mapping[str, _Value]
    ) -> tuple[tuple[Any, ...], ...]:
        """What a node opens into: a method, a function, or its own graphs."""
        if is_call(node) and node.op_type != CALL_FUNCTION:
            return (("method", _text(node, "module", ""), _text(node, "method", "forward")),)
        key = _text(node, "function", "") if is_call(node) else (node.domain, node.op_type, node.overload)
        if key in functions:
            return (("function", functions[key]),)
        return tuple(
            ("graph", name, self.add(nested, functions, values))
            for name, attribute in node.attributes.items()
            if attribute.element_kind is AttributeKind.GRAPH
            for nested in attribute.elements
        )


def _text(node: Node, name: str, default: str) -> str:
    """A page is drawn of a faulty graph too."""
    return str(node.attributes[name].value) if name in node.attributes else default


def _constant_of(node: Node) -> tuple[str, Attribute] | None:
    """The output and value of a Constant node, which is shown where it is used."""
    if node.op_type != "Constant" or node.domain not in ONNX_DOMAINS or len(node.attributes) != 1:
        return None
    [attribute] = node.attributes.values()
    return (node.outputs[0], attribute) if len(node.outputs) == 1 and node.outputs[0] else None


def _attribute(attribute: Attribute) -> str:
    return (
        _tensor(attribute.value)
        if attribute.kind is AttributeKind.TENSOR and not attribute.reference
        else attribute_text(attribute)
    )


def _tensor(tensor: Any) -> str:
    """With its values, if they are few and at hand: a shape or a factor, and no weights."""
    if isinstance(tensor, SparseTensor):
        return f"sparse {info_of(tensor.values).dtype}{list(tensor.shape)}"
    if isinstance(tensor, np.ndarray) and tensor.size <= SHOWN_ELEMENTS and tensor.ndim < 2:
        listed = ", ".join(
            f"{n:.7g}" if isinstance(n, float) else str(n) for n in tensor.reshape(-1).tolist()
        )
        return f"{info_of(tensor).dtype} {f'[{listed}]' if tensor.ndim else listed}"
    return str(info_of(tensor)) if is_tensor(tensor) else "?"
