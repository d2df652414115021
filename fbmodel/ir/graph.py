"""Graphs and their parts. All are immutable, and values are linked by name."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from fbmodel.ir.attributes import NO_ATTRIBUTES, Attribute, AttributeKind, Attributes
from fbmodel.ir.stored import check_views
from fbmodel.ir.tensors import AnyTensor, SparseTensor, is_tensor
from fbmodel.ir.text import graph_text, node_text

if TYPE_CHECKING:
    from fbmodel.ir.types import ValueType

# Our own operators. CallMethod has the attributes `module` (a slot path) and `method`;
# CallFunction has `function`; SetGrad passes its first input on, and matters only in training.
OWN_DOMAIN = "ai.fbmodel"
CALL_METHOD = "CallMethod"
CALL_FUNCTION = "CallFunction"
SET_GRAD = "SetGrad"
ONNX_DOMAINS = ("", "ai.onnx")

_GRAPH_KINDS = (AttributeKind.GRAPH, AttributeKind.GRAPHS)


def onnx_opset(opsets: Mapping[str, int]) -> int:
    """The version of the standard operators, under either name of their domain, or 0."""
    return max(opsets.get(domain, 0) for domain in ONNX_DOMAINS)


class Value(NamedTuple):
    """An input, output or inner value of a graph, with its `name`, its `type` if known, and a `doc_string`.

    A graph's inputs and outputs have an `id` that passes and files keep. `onnx_extra` holds the fields of its
    ONNX message that inference does not need.
    """

    name: str
    type: "ValueType | None" = None
    id: int | None = None
    doc_string: str = ""
    onnx_extra: bytes = b""

    def __str__(self) -> str:
        return f"%{self.name}: {self.type}" if self.type else f"%{self.name}"


class Initializer(NamedTuple):
    """Gives the value `name` a constant `tensor`, or the tensor in `slot`, a path from the method's module.

    `onnx_extra` holds the fields of its ONNX message that inference does not need.
    """

    name: str
    tensor: AnyTensor | SparseTensor | None = None
    slot: str | None = None
    onnx_extra: bytes = b""


class Node(NamedTuple):
    """One call of the operator `op_type` of `domain`. Make a changed one with `node._replace(...)`.

    `inputs` and `outputs` are the names of values, with None for an absent one. `attributes` maps names to
    `Attribute`s. `overload` chooses among ONNX functions of one name. `name` and `doc_string` are labels.
    `scope` names the modules that the node was inlined from, and `source_location` is the `path:line` that
    made it. A `pinned` node came from a module with `optimize=False`. `onnx_extra` holds the fields of its
    ONNX message that inference does not need.
    """

    op_type: str
    inputs: tuple[str | None, ...]
    outputs: tuple[str | None, ...]
    attributes: Mapping[str, Attribute] = NO_ATTRIBUTES
    domain: str = ""
    name: str = ""
    doc_string: str = ""
    scope: str = ""
    source_location: str = ""
    overload: str = ""
    pinned: bool = False
    onnx_extra: bytes = b""

    def subgraphs(self) -> list["Graph"]:
        """The graphs among its attributes, such as the branches of an `If`."""
        return [
            graph
            for attribute in self.attributes.values()
            if attribute.kind in _GRAPH_KINDS
            for graph in attribute.elements
        ]

    def map_subgraphs(self, change: Callable[["Graph"], "Graph"]) -> "Node":
        if not self.attributes or not self.subgraphs():
            return self
        attributes = {
            name: old.with_elements(tuple(map(change, old.elements))) if old.kind in _GRAPH_KINDS else old
            for name, old in self.attributes.items()
        }
        return self._replace(attributes=Attributes(attributes))

    def __str__(self) -> str:
        return node_text(self)


class GraphBody(NamedTuple):
    """The part of a graph that grows with the model, and that a file decodes only on first use."""

    nodes: tuple[Node, ...]
    initializers: tuple[Initializer, ...]
    value_info: tuple[Value, ...]


class Graph:
    """An immutable graph of ONNX operators, with a `name` and a `doc_string`.

    `inputs` and `outputs` are `Value`s, and those without an id get one. `print(graph)` lists the nodes.
    `onnx_extra` holds the fields of its ONNX message that inference does not need.
    """

    __slots__ = ("_body", "doc_string", "inputs", "name", "onnx_extra", "outputs")
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    name: str
    doc_string: str
    onnx_extra: bytes
    _body: GraphBody | Callable[[], GraphBody]

    def __init__(
        self,
        inputs: Iterable[Value],
        outputs: Iterable[Value],
        nodes: Iterable[Node] = (),
        *,
        initializers: Iterable[Initializer] = (),
        value_info: Iterable[Value] = (),
        name: str = "",
        doc_string: str = "",
        onnx_extra: bytes = b"",
    ) -> None:
        inputs, outputs = tuple(inputs), tuple(outputs)
        taken = [value.id for value in inputs + outputs if value.id is not None]
        if len(taken) < len(inputs) + len(outputs):
            ids = itertools.count(max(taken, default=-1) + 1)
            inputs, outputs = (
                tuple(value._replace(id=next(ids)) if value.id is None else value for value in values)
                for values in (inputs, outputs)
            )
        assign = super().__setattr__
        assign("inputs", inputs)
        assign("outputs", outputs)
        assign("name", name)
        assign("doc_string", doc_string)
        assign("onnx_extra", onnx_extra)
        assign("_body", GraphBody(tuple(nodes), tuple(initializers), tuple(value_info)))

    def _loaded_body(self) -> GraphBody:
        body = self._body
        if not isinstance(body, GraphBody):
            body = body()
            super().__setattr__("_body", body)
        return body

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The operator calls, in order. A file decodes them when they are first used."""
        return self._loaded_body().nodes

    @property
    def initializers(self) -> tuple[Initializer, ...]:
        """The constants and slots that the nodes read. One with the name of an input is its default."""
        return self._loaded_body().initializers

    @property
    def value_info(self) -> tuple[Value, ...]:
        """The inner values whose types are known."""
        return self._loaded_body().value_info

    def replace(self, **changes: Any) -> "Graph":
        """A graph like this one, with the given constructor arguments changed."""
        return Graph(**self._arguments() | changes)

    def _arguments(self) -> dict[str, Any]:
        fields = ("inputs", "outputs", *GraphBody._fields, "name", "doc_string", "onnx_extra")
        return {field: getattr(self, field) for field in fields}

    def walk(self) -> Iterator["Graph"]:
        """This graph, then every graph nested in it."""
        yield self
        for node in self.nodes:
            if node.attributes:
                for graph in node.subgraphs():
                    yield from graph.walk()

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a graph cannot be changed; make another with graph.replace({name}=...)")

    def __reduce__(self) -> tuple[Any, ...]:
        held: list[Any] = [bound.tensor for bound in self.initializers]
        held += [attribute.value for node in self.nodes for attribute in node.attributes.values()]
        # A copy has no checksums. A sparse tensor, like a list of tensors, is a tuple of them.
        parts = (part for value in held for part in (value if isinstance(value, tuple) else (value,)))
        check_views(filter(is_tensor, parts))
        return _rebuilt, (self._arguments(),)

    def __str__(self) -> str:
        return graph_text(self)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, values)) for values in (self.inputs, self.outputs))
        return f"<Graph {self.name!r} ({inputs}) -> ({outputs})>"


def _rebuilt(arguments: dict[str, Any]) -> Graph:
    return Graph(**arguments)


def with_deferred_body(graph: Graph, load_body: Callable[[], GraphBody]) -> Graph:
    """For codecs: let a new graph get its nodes, initializers and inner types when they are first used."""
    object.__setattr__(graph, "_body", load_body)
    return graph


class Function(NamedTuple):
    """A `graph` that nodes can call: by `CallFunction`, or as the operator `domain`.`name`, as in ONNX.

    `parameters` names its attributes without a default, and `defaults` holds the others. `overload` tells
    apart functions of one name. `opset_imports` pairs domains with versions, and if it is empty the model's
    hold.
    """

    name: str
    graph: Graph
    domain: str = OWN_DOMAIN
    overload: str = ""
    parameters: tuple[str, ...] = ()
    defaults: Mapping[str, Attribute] = NO_ATTRIBUTES
    opset_imports: tuple[tuple[str, int], ...] = ()


class Method(NamedTuple):
    """A `graph` with a signature.

    `defaults` holds values for the inputs that a call may leave out. `output_structure` is how the original
    function arranged its results: output names, nested in lists, tuples and dicts. None means the graph's
    outputs in order. `state` maps an input to the output that feeds it in the next call of a sequence.
    """

    graph: Graph
    defaults: Mapping[str, Any] = NO_ATTRIBUTES
    output_structure: Any = None
    state: Mapping[str, Any] = NO_ATTRIBUTES

    @property
    def arguments(self) -> tuple[Value, ...]:
        """The inputs of the graph."""
        return self.graph.inputs
