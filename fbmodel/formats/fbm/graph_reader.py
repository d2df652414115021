"""Decode graphs: inputs and outputs from the catalog at once, and the bodies on first use."""

import functools
from typing import TYPE_CHECKING, Any

from fbmodel.formats.fbm.header import NONE
from fbmodel.formats.fbm.index import CatalogStrings
from fbmodel.formats.fbm.table import Cursor
from fbmodel.formats.fbm.tensor_store import TensorStore
from fbmodel.formats.fbm.type_reader import read_types
from fbmodel.ir.attributes import Attributes
from fbmodel.ir.graph import Graph, GraphBody, Value, with_deferred_body

if TYPE_CHECKING:
    from fbmodel.formats.fbm.body_reader import BodyReader
    from fbmodel.ir.types import ValueType


class GraphReader:
    def __init__(self, store: TensorStore) -> None:
        self.store = store
        self.index = index = store.index
        self.catalog = catalog = CatalogStrings(index)
        index.check_limit("max_nodes", index.span("graphs")[1], "the number of graphs")
        index.check_limit("max_nodes", index.span("values")[1], "the number of inputs and outputs")
        self._types = read_types(index, catalog.text)
        self._owners: dict[int, object] = {}
        self._bodies: BodyReader | None = None
        self._headers = []
        values = Cursor(index, "values")
        for name, doc_string, extra, start, input_count, output_count, *ranges in index.rows("graphs"):
            ends = [
                Value(catalog.text(label), self.type(of), id, catalog.text(doc), catalog.raw(value_extra))
                for label, of, id, doc, value_extra in values.take(start, input_count + output_count)
            ]
            labels: dict[str, Any] = {"name": catalog.text(name), "doc_string": catalog.text(doc_string)}
            labels |= {"onnx_extra": catalog.raw(extra)}
            self._headers.append((ends[:input_count], ends[input_count:], labels, ranges))

    def type(self, position: int) -> "ValueType | None":
        return None if position == NONE else self.index.item(self._types, position, "type")

    def top_graph(self, graph: int) -> Graph:
        return self.graph(graph, owner=object(), depth=1)

    def graph(self, graph: int, owner: object, depth: int) -> Graph:
        """One owner for each graph rules out both cycles and exponential sharing."""
        inputs, outputs, labels, ranges = self.index.item(self._headers, graph, "graph")
        if self._owners.setdefault(graph, owner) != owner:
            raise self.index.corrupt(f"graph {graph:,} has two owners, or contains itself")
        self.index.check_limit("max_depth", depth, "the nesting of graphs")
        load_body = functools.partial(self._body, ranges, depth)
        return with_deferred_body(Graph(inputs, outputs, **labels), load_body)

    def function_defaults(self, start: int, count: int) -> Attributes:
        return self._body_reader().function_defaults(self, start, count)

    def _body(self, ranges: list[int], depth: int) -> GraphBody:
        with self.index.in_use():
            return self._body_reader().body(self, ranges, depth)

    def _body_reader(self) -> "BodyReader":
        if self._bodies is None:
            from fbmodel.formats.fbm.body_reader import BodyReader  # A prepared file runs without it.

            self._bodies = BodyReader(self.store)
        return self._bodies
