"""Flatten graphs into the rows of the index."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fbmodel.formats.fbm.header import NONE
from fbmodel.formats.fbm.layout_generated import AxisKind, InitializerKind, TypeKind
from fbmodel.formats.fbm.strings import StringWriter
from fbmodel.formats.fbm.tensor_table import TensorTable
from fbmodel.ir.attributes import Attribute, AttributeKind
from fbmodel.ir.graph import Graph, Initializer, Node, Value
from fbmodel.ir.tensors import SparseTensor
from fbmodel.ir.types import Dim, MapType, OpaqueType, SequenceType, TensorType, ValueType
from fbmodel.options import Limits


class Rows:
    """The vectors of one table, as lists, and its string pool."""

    def __init__(self, limits: Limits) -> None:
        self.strings = StringWriter(limits)
        self.vectors: dict[str, list[Any]] = defaultdict(list)

    def append(self, field: str, row: Any) -> int:
        self.vectors[field].append(row)
        return len(self.vectors[field]) - 1

    def extend(self, field: str, rows: Sequence[Any]) -> tuple[int, int]:
        """Returns the range that the rows took."""
        vector = self.vectors[field]
        vector += rows
        return len(vector) - len(rows), len(rows)

    def columns(self) -> dict[str, Any]:
        return self.vectors | self.strings.columns()


class GraphWriter:
    def __init__(self, catalog: Rows, tensors: TensorTable, limits: Limits) -> None:
        self.bodies = Rows(limits)
        self._limits = limits
        self._catalog = catalog
        self._tensors = tensors
        self._type_ids: dict[ValueType, int] = {}

    def add_graph(self, graph: Graph) -> int:
        # Nested graphs go first, so that this graph's own rows are contiguous.
        nested = [self._add_subgraphs(node.attributes) if node.attributes else {} for node in graph.nodes]
        nodes = [self._node(node, ids) for node, ids in zip(graph.nodes, nested, strict=True)]
        ends = self.add_values(graph.inputs + graph.outputs)
        row = (
            *self._catalog.strings.add_all((graph.name, graph.doc_string, graph.onnx_extra)),
            ends,
            len(graph.inputs),
            len(graph.outputs),
            *self.bodies.extend("nodes", nodes),
            *self.bodies.extend("initializers", [self._initializer(bound) for bound in graph.initializers]),
            *self.bodies.extend(
                "value_info", [self._value(value, self.bodies) for value in graph.value_info]
            ),
        )
        return self._catalog.append("graphs", row)

    def add_values(self, values: Sequence[Value]) -> int:
        """Returns where they start."""
        return self._catalog.extend("values", [self._value(value, self._catalog) for value in values])[0]

    def add_defaults(self, attributes: Mapping[str, Attribute]) -> tuple[int, int]:
        return self._add_attributes(attributes, self._add_subgraphs(attributes))

    def _add_subgraphs(self, attributes: Mapping[str, Attribute]) -> dict[str, list[int]]:
        return {
            name: [self.add_graph(graph) for graph in attribute.elements]
            for name, attribute in attributes.items()
            if attribute.element_kind == AttributeKind.GRAPH
        }

    def _node(self, node: Node, graph_ids: dict[str, list[int]]) -> tuple[Any, ...]:
        strings = self.bodies.strings
        labels = (node.op_type, node.domain, node.overload, node.name, node.doc_string, node.scope)
        return (
            *strings.add_all((*labels, node.source_location, node.onnx_extra)),
            self.bodies.extend("edges", strings.add_all((*node.inputs, *node.outputs)))[0],
            len(node.inputs),
            len(node.outputs),
            *self._add_attributes(node.attributes, graph_ids),
            node.pinned,
        )

    def _add_attributes(
        self, attributes: Mapping[str, Attribute], graph_ids: dict[str, list[int]]
    ) -> tuple[int, int]:
        rows = [
            (
                *self.bodies.strings.add_all((name, attribute.reference, attribute.onnx_extra)),
                *self.bodies.extend("elements", graph_ids.get(name) or self._elements(attribute)),
                attribute.kind,
            )
            for name, attribute in attributes.items()
        ]
        return self.bodies.extend("attributes", rows)

    def _elements(self, attribute: Attribute) -> Sequence[int]:
        elements = attribute.elements
        match attribute.element_kind:
            case AttributeKind.FLOAT:
                bits: list[int] = np.array(elements, np.float32).view(np.uint32).tolist()
                return bits
            case AttributeKind.STRING:
                return self.bodies.strings.add_all(elements)
            case AttributeKind.TENSOR:
                return [self._tensors.add(tensor) for tensor in elements]
            case AttributeKind.SPARSE_TENSOR:
                return [self._add_sparse(tensor) for tensor in elements]
            case AttributeKind.TYPE:
                return [self._add_type(element) for element in elements]
        return elements

    def _add_sparse(self, tensor: SparseTensor) -> int:
        parts = self._tensors.add(tensor.values), self._tensors.add(tensor.indices)
        return self.bodies.append(
            "sparse_tensors", (*parts, self._tensors.add_shape(tensor.shape), len(tensor.shape))
        )

    def _initializer(self, bound: Initializer) -> tuple[int, ...]:
        labels = self.bodies.strings.add_all((bound.name, bound.onnx_extra))
        if bound.tensor is None:
            return *labels, self.bodies.strings.add(bound.slot or ""), InitializerKind.SLOT
        if isinstance(bound.tensor, SparseTensor):
            return *labels, self._add_sparse(bound.tensor), InitializerKind.SPARSE_TENSOR
        return *labels, self._tensors.add(bound.tensor), InitializerKind.TENSOR

    def _value(self, value: Value, rows: Rows) -> tuple[int, ...]:
        name, doc_string, extra = rows.strings.add_all((value.name, value.doc_string, value.onnx_extra))
        return name, self._add_type(value.type), NONE if value.id is None else value.id, doc_string, extra

    def _add_type(self, of: ValueType | None, depth: int = 1) -> int:
        if of is None:
            return NONE
        self._limits.check("max_depth", depth, "the nesting of a type")
        element = self._add_type(getattr(of, "element", None), depth + 1)
        if of in self._type_ids:
            return self._type_ids[of]
        dtype, shape, labels = None, None, [0, 0]
        if isinstance(of, TensorType):
            kind, dtype, shape = TypeKind.SPARSE_TENSOR if of.sparse else TypeKind.TENSOR, of.dtype, of.shape
            self._limits.check("max_rank", len(shape or ()), "the rank of a type")
        elif isinstance(of, OpaqueType):
            kind, labels = TypeKind.OPAQUE, self._catalog.strings.add_all((of.domain, of.name))
        elif isinstance(of, MapType):
            kind, dtype = TypeKind.MAP, of.key
        else:
            kind = TypeKind.SEQUENCE if isinstance(of, SequenceType) else TypeKind.OPTIONAL
        axes = self._catalog.extend("axes", [self._axis(dim) for dim in shape or ()])
        row = (*axes, element, *labels, dtype.value if dtype else 0, kind, shape is not None)
        return self._type_ids.setdefault(of, self._catalog.append("types", row))

    def _axis(self, dim: Dim) -> tuple[int, int, int]:
        if isinstance(dim, str):
            return 0, self._catalog.strings.add(dim), AxisKind.SYMBOLIC
        return (0, 0, AxisKind.UNKNOWN) if dim is None else (dim, 0, AxisKind.FIXED)
