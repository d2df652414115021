"""Decode nodes, attributes and initializers, a column at a time."""

import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fbmodel.formats.fbm.bulk import as_tuples, collector_paused
from fbmodel.formats.fbm.header import NONE
from fbmodel.formats.fbm.layout_generated import InitializerKind
from fbmodel.formats.fbm.strings import StringReader
from fbmodel.formats.fbm.tensor_store import TensorStore
from fbmodel.ir.attributes import (
    ELEMENT_KINDS,
    NO_ATTRIBUTES,
    Attribute,
    AttributeKind,
    Attributes,
    text_or_bytes,
)
from fbmodel.ir.graph import Graph, GraphBody, Initializer, Node, Value
from fbmodel.ir.tensors import SparseTensor
from fbmodel.ir.types import ValueType

_KINDS = {kind.value: kind for kind in AttributeKind}
_NODE_TEXTS = ("domain", "name", "doc_string", "scope", "source_location", "overload")
# Going through numpy costs as much for one record as for fifty, and a module tree is many small graphs.
# So their records are decoded a chunk at a time.
_CHUNK_RECORDS = 512


class Graphs(Protocol):
    """What nodes refer to in the catalog."""

    def type(self, position: int) -> ValueType | None: ...

    def graph(self, graph: int, owner: object, depth: int) -> Graph: ...


class BodyReader:
    """Checks every range and string id of the `Bodies` table once, so that decoding need not."""

    def __init__(self, store: TensorStore) -> None:
        self._store = store
        self._table = table = store.index.bodies()
        self._strings = StringReader(table)
        self._nodes, self._edges = table.vector("nodes"), table.vector("edges")
        self._attributes, self._elements = table.vector("attributes"), table.vector("elements")
        self._initializers, self._value_info = table.vector("initializers"), table.vector("value_info")
        self._sparse_tensors = table.rows("sparse_tensors")
        self._records = {field: table.vector(field) for field in GraphBody._fields}
        self._chunks: dict[tuple[str, int], tuple[Any, ...] | None] = {}
        for field in GraphBody._fields:
            store.index.check_limit("max_nodes", table.span(field)[1], f"the number of {field}")
        if not store.bodies_are_checked:
            store.check_placement()
            self._check_ranges()
            self._strings.check_expansion(self._string_columns(), store.index.limits)
            store.bodies_are_checked = True

    def body(self, graphs: Graphs, ranges: list[int], depth: int) -> GraphBody:
        with collector_paused():
            return GraphBody(
                self._decoded("nodes", ranges[0:2], lambda part: self._read_nodes(graphs, part, depth)),
                self._decoded("initializers", ranges[2:4], self._read_initializers),
                self._decoded("value_info", ranges[4:6], lambda part: self._read_values(graphs, part)),
            )

    def function_defaults(self, graphs: Graphs, start: int, count: int) -> Attributes:
        return self._read_attributes(graphs, np.array([start]), np.array([count]), 1)[0]

    def _decoded(
        self, field: str, span: list[int], read: Callable[[NDArray[Any]], Iterable[Any]]
    ) -> tuple[Any, ...]:
        start, count = span
        if not count:
            return ()
        records, (chunk, place) = self._records[field], divmod(start, _CHUNK_RECORDS)
        if place + count <= _CHUNK_RECORDS:
            if (field, chunk) not in self._chunks:
                whole = records[start - place : start - place + _CHUNK_RECORDS]
                # A nested graph has its owner's depth, and would tie this reader into a reference cycle.
                is_shared = field != "nodes" or not self._hold_graphs(whole)
                self._chunks[field, chunk] = tuple(read(whole)) if is_shared else None
            if decoded := self._chunks[field, chunk]:
                return decoded[place : place + count]
        return tuple(read(records[start : start + count]))

    def _hold_graphs(self, nodes: NDArray[Any]) -> bool:
        starts, counts = nodes["attributes_start"], nodes["attributes_count"]
        kinds = self._attributes["kind"][int(starts[0]) : int(starts[-1]) + int(counts[-1])]
        return bool(_are_graphs(kinds).any())

    def _read_nodes(self, graphs: Graphs, records: NDArray[Any], depth: int) -> tuple[Node, ...]:
        input_counts, output_counts = records["input_count"], records["output_count"]
        first = int(records["edges_start"][0])
        starts = records["edges_start"].astype(np.int64) - first
        edges = self._edges[first : first + starts[-1] + input_counts[-1] + output_counts[-1]]
        names = self._strings.text_array(edges)
        names[edges == 0] = None

        attributes = np.empty(len(records), object)
        attributes.fill(NO_ATTRIBUTES)
        (holders,) = records["attributes_count"].nonzero()
        if len(holders):
            ranges = records["attributes_start"][holders], records["attributes_count"][holders]
            attributes[holders] = np.fromiter(self._read_attributes(graphs, *ranges, depth), object)

        columns = zip(
            self._strings.texts(records["op_type"]),
            as_tuples(names, starts, input_counts).tolist(),
            as_tuples(names, starts + input_counts, output_counts).tolist(),
            attributes.tolist(),
            *(self._texts(records[field]) for field in _NODE_TEXTS),
            (records["pinned"] != 0).tolist(),
            self._extras(records),
            strict=False,
        )
        # tuple.__new__ skips Node's constructor, which runs in Python.
        return tuple(map(tuple.__new__, repeat(Node), columns))

    def _read_attributes(
        self, graphs: Graphs, starts: NDArray[Any], counts: NDArray[Any], depth: int
    ) -> list[Attributes]:
        """The attributes in each of some ascending ranges. They repeat, and equal ones are decoded once."""
        first = int(starts[0])
        records = self._attributes[first : int(starts[-1]) + int(counts[-1])]
        element_starts = records["elements_start"]
        # A graph's position is its owner, and keeps it from being shared.
        owners = element_starts * _are_graphs(records["kind"])
        rows = zip(
            *(records[field].tolist() for field in ("name", "onnx_extra", "kind", "reference")),
            as_tuples(self._elements, element_starts, records["elements_count"]).tolist(),
            owners.tolist(),
            strict=True,
        )

        @functools.cache
        def decoded(group: tuple[Any, ...]) -> Attributes:
            attributes = Attributes(
                (self._strings.text(name), self._attribute(graphs, depth, self._strings.raw(extra), *row))
                for name, extra, *row in group
            )
            if len(attributes) != len(group):
                raise self._table.corrupt("a node has the same attribute twice")
            return attributes

        return list(map(decoded, as_tuples(np.fromiter(rows, object), starts - first, counts).tolist()))

    def _attribute(
        self,
        graphs: Graphs,
        depth: int,
        extra: bytes,
        code: int,
        reference: int,
        elements: tuple[Any, ...],
        owner: int,
    ) -> Attribute:
        kind = _KINDS.get(code)
        if kind is None or not (reference or kind in ELEMENT_KINDS or len(elements) == 1):
            raise self._table.corrupt("an attribute is of an unknown kind, or has the wrong number of values")
        if reference:
            return Attribute(kind, None, self._strings.text(reference), extra)
        match ELEMENT_KINDS.get(kind, kind):
            case AttributeKind.FLOAT:
                elements = tuple(np.array(elements, np.int64).astype(np.uint32).view(np.float32).tolist())
            case AttributeKind.STRING:
                elements = tuple(text_or_bytes(self._strings.raw(string)) for string in elements)
            case AttributeKind.TENSOR:
                elements = tuple(map(self._store.entry, elements))
            case AttributeKind.SPARSE_TENSOR:
                elements = tuple(map(self._sparse_tensor, elements))
            case AttributeKind.TYPE:
                elements = tuple(map(graphs.type, elements))
            case AttributeKind.GRAPH:
                elements = tuple(
                    graphs.graph(id, place, depth + 1) for place, id in enumerate(elements, owner)
                )
        return Attribute(kind, elements if kind in ELEMENT_KINDS else elements[0], "", extra)

    def _sparse_tensor(self, position: int) -> SparseTensor:
        values, indices, dims_start, rank = self._table.item(self._sparse_tensors, position, "sparse tensor")
        store = self._store
        return SparseTensor(store.entry(values), store.entry(indices), store.shape(dims_start, rank))

    def _read_initializers(self, records: NDArray[Any]) -> Iterator[Initializer]:
        names = self._strings.texts(records["name"])
        for name, (_, _, target, kind), extra in zip(
            names, records.tolist(), self._extras(records), strict=False
        ):
            match kind:
                case InitializerKind.SLOT:
                    yield Initializer(name, None, self._strings.text(target), extra)
                case InitializerKind.TENSOR:
                    yield Initializer(name, self._store.entry(target), None, extra)
                case InitializerKind.SPARSE_TENSOR:
                    yield Initializer(name, self._sparse_tensor(target), None, extra)
                case _:
                    raise self._table.corrupt(f"an initializer is of the unknown kind {kind}")

    def _read_values(self, graphs: Graphs, records: NDArray[Any]) -> Iterator[Value]:
        return map(
            Value,
            self._strings.texts(records["name"]),
            map(graphs.type, records["type"].tolist()),
            (None if id == NONE else id for id in records["id"].tolist()),
            self._texts(records["doc_string"]),
            self._extras(records),
        )

    def _texts(self, strings: NDArray[Any]) -> Iterator[str]:
        return iter(self._strings.texts(strings)) if strings.any() else repeat("")

    def _extras(self, records: NDArray[Any]) -> Iterator[bytes]:
        strings = records["onnx_extra"]
        return map(self._strings.raw, strings.tolist()) if strings.any() else repeat(b"")

    def _check_ranges(self) -> None:
        nodes, table, index = self._nodes, self._table, self._store.index
        edge_counts = nodes["input_count"].astype(np.int64) + nodes["output_count"]
        table.check_ranges(nodes["edges_start"], edge_counts, len(self._edges), "edges")
        for records, field, vector in (
            (nodes, "attributes", self._attributes),
            (index.vector("functions"), "defaults", self._attributes),
            (self._attributes, "elements", self._elements),
            (index.vector("graphs"), "nodes", nodes),
            (index.vector("graphs"), "initializers", self._initializers),
            (index.vector("graphs"), "value_info", self._value_info),
        ):
            table.check_ranges(records[f"{field}_start"], records[f"{field}_count"], len(vector), field)

    def _string_columns(self) -> list[NDArray[Any]]:
        attributes, initializers = self._attributes, self._initializers
        kinds = attributes["kind"]
        textual = attributes[(kinds == AttributeKind.STRING.value) | (kinds == AttributeKind.STRINGS.value)]
        counts = textual["elements_count"].astype(np.int64)
        positions = np.repeat(textual["elements_start"] - (counts.cumsum() - counts), counts)
        return [
            self._edges,
            self._elements[positions + np.arange(len(positions))],
            initializers["target"][initializers["kind"] == InitializerKind.SLOT],
            *(self._nodes[field] for field in ("op_type", "onnx_extra", *_NODE_TEXTS)),
            *(attributes[field] for field in ("name", "reference", "onnx_extra")),
            *(initializers[field] for field in ("name", "onnx_extra")),
            *(self._value_info[field] for field in ("name", "doc_string", "onnx_extra")),
        ]


def _are_graphs(kinds: NDArray[Any]) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = (kinds == AttributeKind.GRAPH.value) | (kinds == AttributeKind.GRAPHS.value)
    return found
