"""The one writer of ONNX: a flat graph as a serialized ModelProto.

It writes the wire format itself, since importing onnx takes longer than the engine does to compile.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from fbmodel.errors import ValidationError
from fbmodel.interop import onnx_fields
from fbmodel.interop.onnx_wire import encoded_type, external_tensor, inline_tensor, type_field
from fbmodel.interop.protobuf import (
    float_field,
    floats_field,
    integer_field,
    integers_field,
    sized_field,
    text_field,
)
from fbmodel.ir.attributes import Attribute, AttributeKind
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Function, Graph, Initializer, Node, Value
from fbmodel.ir.model import ModelInfo
from fbmodel.ir.tensors import AnyTensor, SparseTensor, info_of
from fbmodel.version import __version__

_MODEL, _FUNCTION = onnx_fields.MODEL.numbers, onnx_fields.FUNCTION.numbers
_GRAPH, _NODE = onnx_fields.GRAPH.numbers, onnx_fields.NODE.numbers
_ATTRIBUTE, _VALUE = onnx_fields.ATTRIBUTE.numbers, onnx_fields.VALUE.numbers
_SPARSE_TENSOR, _TENSOR_NAME = onnx_fields.SPARSE_TENSOR.numbers, onnx_fields.INITIALIZER.numbers["name"]
_MAX_MESSAGE_BYTES = (1 << 31) - 1
# The first IR version with local functions.
_LEAST_IR_VERSION = 8
# The IR version that came with each opset, where it is later than that. A test holds these against onnx.
_STANDARD = {19: 9, 20: 9, 21: 10, 22: 10, 23: 11, 24: 12, 25: 13, 26: 13, 27: 13, 28: 14, 29: 14}
IR_VERSIONS = {"": _STANDARD, "ai.onnx": _STANDARD, "ai.onnx.preview": _STANDARD, "ai.onnx.ml": {4: 9, 5: 10}}


class EngineModel(NamedTuple):
    """A serialized ModelProto. Its only external data is `weights`, each with its position as location."""

    graph: bytes
    weights: list[AnyTensor]


def for_engine(
    graph: Graph,
    opsets: Mapping[str, int],
    info: ModelInfo | None = None,
    functions: Iterable[Function] = (),
    *,
    is_external: Callable[[AnyTensor], bool] | None = None,
) -> EngineModel:
    """`is_external` is asked of the main graph's dense initializers, except those that hold strings."""
    writer = OnnxWriter(is_external)
    return EngineModel(writer.model(graph, opsets, info or ModelInfo(), functions), writer.weights)


class OnnxWriter:
    """Writes what a model computes, and nothing that could tell the engine more. An export adds `notes`."""

    def __init__(self, is_external: Callable[[AnyTensor], bool] | None = None) -> None:
        self.weights: list[AnyTensor] = []
        self._is_external, self._unnamed_graph = is_external, ""
        # Nodes share attributes, and values share types. An entry holds its object, to keep the id taken.
        self._shared: dict[int, tuple[bytes, object]] = {}

    def model(
        self, graph: Graph, opsets: Mapping[str, int], info: ModelInfo, functions: Iterable[Function]
    ) -> bytes:
        """Every initializer must hold its tensor, even one that names a slot too."""
        if not info.ir_version:  # It did not come from ONNX, and so has no blanks to be faithful to.
            self._unnamed_graph = "main"
            info = info._replace(ir_version=max(self.ir_version(opsets), _LEAST_IR_VERSION))
            if not info.producer_name:
                info = info._replace(producer_name="fbmodel", producer_version=__version__)
        try:
            parts = [self.notes(info, onnx_fields.MODEL), *_labels(info)]
            parts.append(sized_field(_MODEL["graph"], self._graph(graph, is_main=True)))
            parts += _opsets(_MODEL["opset_import"], opsets.items())
            parts += [sized_field(_MODEL["functions"], self._function(f, opsets)) for f in functions]
            if (size := sum(map(len, parts))) > _MAX_MESSAGE_BYTES:
                raise ValueError(f"{size:,} bytes have to be inside its message, which is limited to 2 GiB")
        except (TypeError, ValueError) as error:
            raise ValidationError(f"the model holds a value that ONNX cannot: {error}") from error
        return b"".join(parts)

    def ir_version(self, opsets: Mapping[str, int]) -> int:
        """An opset that is unknown to this release asks for none."""
        return max((IR_VERSIONS.get(domain, {}).get(n, 0) for domain, n in opsets.items()), default=0)

    def notes(self, item: Any, of: onnx_fields.Message) -> bytes:
        """What the message of `item` starts with. The engine is given no `onnx_extra` and no doc string."""
        return b""

    def node_notes(self, node: Node) -> bytes:
        if _names_a_file(node):
            raise ValidationError(f"this would make the engine open a file that is not the model's: {node}")
        return b""

    def tensor(
        self, tensor: AnyTensor, initializer: Initializer | None = None, is_main: bool = False
    ) -> bytes:
        info = info_of(tensor)
        if not (
            is_main and self._is_external and info.dtype is not DType.STRING and self._is_external(tensor)
        ):
            return inline_tensor(tensor)
        self.weights.append(tensor)
        return external_tensor(info, str(len(self.weights) - 1))

    def value(self, value: Value) -> bytes:
        name = text_field(_VALUE["name"], value.name) if value.name else b""
        if (of := value.type) is None:
            return name
        if id(of) not in self._shared:
            self._shared[id(of)] = type_field(_VALUE["type"], of), of
        return name + self._shared[id(of)][0]

    def attribute(self, name: str, attribute: Attribute) -> bytes:
        head = integer_field(_ATTRIBUTE["type"], attribute.kind)
        if name:
            head += text_field(_ATTRIBUTE["name"], name)
        if attribute.reference:
            return head + text_field(_ATTRIBUTE["ref_attr_name"], attribute.reference)
        number = _ATTRIBUTE[onnx_fields.ATTRIBUTE_FIELDS[attribute.kind]]
        if encode := _NUMBERS.get(attribute.kind):
            return head + encode(number, attribute.value)
        kind = attribute.element_kind
        return head + b"".join([sized_field(number, self._element(kind, e)) for e in attribute.elements])

    def _element(self, kind: AttributeKind, element: Any) -> bytes:
        match kind:
            case AttributeKind.STRING:
                return element if isinstance(element, bytes) else str.encode(element)
            case AttributeKind.TENSOR:
                return self.tensor(element)
            case AttributeKind.SPARSE_TENSOR:
                return self._sparse_tensor(element)
        return encoded_type(element) if kind is AttributeKind.TYPE else self._graph(element)

    def _graph(self, graph: Graph, is_main: bool = False) -> bytes:
        parts = [self.notes(graph, onnx_fields.GRAPH), *self._nodes(_GRAPH["node"], graph.nodes)]
        parts += _texts(_GRAPH, name=graph.name or self._unnamed_graph)
        parts += [self._initializer(bound, is_main) for bound in graph.initializers]
        for field, values in (
            ("input", graph.inputs),
            ("output", graph.outputs),
            ("value_info", graph.value_info),
        ):
            parts += [sized_field(_GRAPH[field], self.value(value)) for value in values]
        return b"".join(parts)

    def _function(self, function: Function, opsets: Mapping[str, int]) -> bytes:
        graph = function.graph
        parts = [self.notes(graph, onnx_fields.FUNCTION)]
        parts += _texts(_FUNCTION, name=function.name, domain=function.domain, overload=function.overload)
        parts += [text_field(_FUNCTION["input"], value.name) for value in graph.inputs]
        parts += [text_field(_FUNCTION["output"], value.name) for value in graph.outputs]
        parts += [text_field(_FUNCTION["attribute"], name) for name in function.parameters]
        parts.append(self._attributes(_FUNCTION["attribute_proto"], function.defaults))
        parts += self._nodes(_FUNCTION["node"], [*map(_constant_node, graph.initializers), *graph.nodes])
        parts += [sized_field(_FUNCTION["value_info"], self.value(value)) for value in graph.value_info]
        parts += _opsets(_FUNCTION["opset_import"], function.opset_imports or opsets.items())
        return b"".join(parts)

    def _nodes(self, number: int, nodes: Iterable[Node]) -> list[bytes]:
        fields, (takes, gives, op_type) = [], map(_NODE.__getitem__, ("input", "output", "op_type"))
        for node in nodes:
            parts = [self.node_notes(node)]
            for name in node.inputs:
                parts.append(text_field(takes, name or ""))
            for name in node.outputs:
                parts.append(text_field(gives, name or ""))
            if node.name:  # The engine's errors quote it.
                parts.append(text_field(_NODE["name"], node.name))
            if node.op_type:
                parts.append(text_field(op_type, node.op_type))
            if attributes := node.attributes:
                if id(attributes) not in self._shared:
                    encoded = self._attributes(_NODE["attribute"], attributes)
                    self._shared[id(attributes)] = encoded, attributes
                parts.append(self._shared[id(attributes)][0])
            if node.domain or node.overload:
                parts += _texts(_NODE, domain=node.domain, overload=node.overload)
            fields.append(sized_field(number, b"".join(parts)))
        return fields

    def _initializer(self, bound: Initializer, is_main: bool) -> bytes:
        name, tensor = text_field(_TENSOR_NAME, bound.name), bound.tensor
        assert tensor is not None
        if isinstance(tensor, SparseTensor):
            content = self.notes(bound, onnx_fields.SPARSE_TENSOR) + self._sparse_tensor(tensor, name)
            return sized_field(_GRAPH["sparse_initializer"], content)
        content = self.notes(bound, onnx_fields.INITIALIZER) + name + self.tensor(tensor, bound, is_main)
        return sized_field(_GRAPH["initializer"], content)

    def _sparse_tensor(self, sparse: SparseTensor, name: bytes = b"") -> bytes:
        return (
            sized_field(_SPARSE_TENSOR["values"], name + self.tensor(sparse.values))
            + sized_field(_SPARSE_TENSOR["indices"], self.tensor(sparse.indices))
            + integers_field(_SPARSE_TENSOR["dims"], sparse.shape)
        )

    def _attributes(self, number: int, attributes: Mapping[str, Attribute]) -> bytes:
        return b"".join([sized_field(number, self.attribute(*item)) for item in attributes.items()])


def _labels(info: ModelInfo) -> list[bytes]:
    parts = [integer_field(_MODEL["ir_version"], info.ir_version)]
    parts += _texts(
        _MODEL, producer_name=info.producer_name, producer_version=info.producer_version, domain=info.domain
    )
    if info.model_version:
        parts.append(integer_field(_MODEL["model_version"], info.model_version))
    return parts


def _texts(numbers: Mapping[str, int], /, **texts: str) -> list[bytes]:
    return [text_field(numbers[field], text) for field, text in texts.items() if text]


def _opsets(number: int, opsets: Iterable[tuple[str, int]]) -> list[bytes]:
    return [sized_field(number, text_field(1, domain) + integer_field(2, v)) for domain, v in opsets]


_NUMBERS: dict[AttributeKind, Callable[[int, Any], bytes]] = {
    AttributeKind.FLOAT: float_field,
    AttributeKind.FLOATS: floats_field,
    AttributeKind.INT: integer_field,
    AttributeKind.INTS: integers_field,
}


def _constant_node(bound: Initializer) -> Node:
    """An ONNX function has no initializers."""
    if isinstance(bound.tensor, SparseTensor):
        attributes = {"sparse_value": Attribute(AttributeKind.SPARSE_TENSOR, bound.tensor)}
    else:
        attributes = {"value": Attribute(AttributeKind.TENSOR, bound.tensor)}
    return Node("Constant", (), (bound.name,), attributes)


def _names_a_file(node: Node) -> bool:
    """Two operators can. A reference to a function's attribute counts, as it could stand for anything."""
    if node.op_type == "EPContext":
        embedded = node.attributes.get("embed_mode")
        return embedded is not None and embedded.value != 1
    if node.op_type == "StringNormalizer" and (locale := node.attributes.get("locale")):
        return not isinstance(locale.value, str) or "/" in locale.value
    return False
