"""A flat graph as the ONNX model that the engine gets: what it computes, and nothing that could say more.

This writes the wire format itself, since importing onnx takes longer than the engine does to compile.
No `onnx_extra` is ever written. Nor are doc strings, scopes and source locations, which the engine ignores.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from fbmodel.errors import ValidationError
from fbmodel.interop import onnx_fields
from fbmodel.interop.onnx_required import completed_info, constant_node, needed_ir_version, unnamed_graph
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

_MODEL, _FUNCTION = onnx_fields.MODEL.numbers, onnx_fields.FUNCTION.numbers
_GRAPH, _NODE = onnx_fields.GRAPH.numbers, onnx_fields.NODE.numbers
_ATTRIBUTE, _VALUE = onnx_fields.ATTRIBUTE.numbers, onnx_fields.VALUE.numbers
_SPARSE_TENSOR, _TENSOR_NAME = onnx_fields.SPARSE_TENSOR.numbers, onnx_fields.INITIALIZER.numbers["name"]
_MAX_MESSAGE_BYTES = (1 << 31) - 1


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
    info = info or ModelInfo()
    writer = _Writer(unnamed_graph(info))
    try:
        parts = _labels(info if info.ir_version else completed_info(info, needed_ir_version(opsets)))
        parts.append(sized_field(_MODEL["graph"], writer.graph(graph, is_external)))
        parts += _opsets(_MODEL["opset_import"], opsets.items())
        parts += [sized_field(_MODEL["functions"], writer.function(f, opsets)) for f in functions]
        if (size := sum(map(len, parts))) > _MAX_MESSAGE_BYTES:
            raise ValueError(f"{size:,} bytes have to be inside its message, which is limited to 2 GiB")
    except (TypeError, ValueError) as error:
        raise ValidationError(f"the model holds a value that ONNX cannot: {error}") from error
    return EngineModel(b"".join(parts), writer.weights)


class _Writer:
    def __init__(self, unnamed_graph: str) -> None:
        self.weights: list[AnyTensor] = []
        self._unnamed_graph = unnamed_graph
        # Nodes share attributes, and values share types. An entry holds its object, to keep the id taken.
        self._shared: dict[int, tuple[bytes, object]] = {}

    def graph(self, graph: Graph, is_external: Callable[[AnyTensor], bool] | None = None) -> bytes:
        parts = self._nodes(_GRAPH["node"], graph.nodes)
        parts += _texts(_GRAPH, name=graph.name or self._unnamed_graph)
        parts += [self._initializer(bound, is_external) for bound in graph.initializers]
        parts += self._values(_GRAPH["input"], graph.inputs)
        parts += self._values(_GRAPH["output"], graph.outputs)
        parts += self._values(_GRAPH["value_info"], graph.value_info)
        return b"".join(parts)

    def function(self, function: Function, opsets: Mapping[str, int]) -> bytes:
        graph = function.graph
        parts = _texts(_FUNCTION, name=function.name, domain=function.domain, overload=function.overload)
        parts += [text_field(_FUNCTION["input"], value.name) for value in graph.inputs]
        parts += [text_field(_FUNCTION["output"], value.name) for value in graph.outputs]
        parts += [text_field(_FUNCTION["attribute"], name) for name in function.parameters]
        parts.append(self._attributes(_FUNCTION["attribute_proto"], function.defaults))
        parts += self._nodes(_FUNCTION["node"], [*map(constant_node, graph.initializers), *graph.nodes])
        parts += self._values(_FUNCTION["value_info"], graph.value_info)
        parts += _opsets(_FUNCTION["opset_import"], function.opset_imports or opsets.items())
        return b"".join(parts)

    def _nodes(self, number: int, nodes: Iterable[Node]) -> list[bytes]:
        inputs, outputs, op_types = (_TextFields(_NODE[field]) for field in ("input", "output", "op_type"))
        fields = []
        for node in nodes:
            if _names_a_file(node):
                raise ValidationError(
                    f"this would make the engine open a file that is not the model's: {node}"
                )
            parts = [*map(inputs.__getitem__, node.inputs), *map(outputs.__getitem__, node.outputs)]
            if node.name:  # The engine's errors quote it.
                parts.append(text_field(_NODE["name"], node.name))
            if node.op_type:
                parts.append(op_types[node.op_type])
            if attributes := node.attributes:
                if id(attributes) not in self._shared:
                    self._shared[id(attributes)] = (
                        self._attributes(_NODE["attribute"], attributes),
                        attributes,
                    )
                parts.append(self._shared[id(attributes)][0])
            if node.domain or node.overload:
                parts += _texts(_NODE, domain=node.domain, overload=node.overload)
            fields.append(sized_field(number, b"".join(parts)))
        return fields

    def _values(self, number: int, values: Iterable[Value]) -> list[bytes]:
        fields = []
        for value in values:
            content = text_field(_VALUE["name"], value.name) if value.name else b""
            if (of := value.type) is not None:
                if id(of) not in self._shared:
                    self._shared[id(of)] = type_field(_VALUE["type"], of), of
                content += self._shared[id(of)][0]
            fields.append(sized_field(number, content))
        return fields

    def _initializer(self, bound: Initializer, is_external: Callable[[AnyTensor], bool] | None) -> bytes:
        name, tensor = text_field(_TENSOR_NAME, bound.name), bound.tensor
        assert tensor is not None
        if isinstance(tensor, SparseTensor):
            return sized_field(_GRAPH["sparse_initializer"], _sparse_tensor(tensor, name))
        if is_external and (info := info_of(tensor)).dtype is not DType.STRING and is_external(tensor):
            content = external_tensor(info, str(len(self.weights)))
            self.weights.append(tensor)
        else:
            content = inline_tensor(tensor)
        return sized_field(_GRAPH["initializer"], name + content)

    def _attributes(self, number: int, attributes: Mapping[str, Attribute]) -> bytes:
        return b"".join([sized_field(number, self._attribute(*item)) for item in attributes.items()])

    def _attribute(self, name: str, attribute: Attribute) -> bytes:
        head = integer_field(_ATTRIBUTE["type"], attribute.kind)
        if name:
            head += text_field(_ATTRIBUTE["name"], name)
        if attribute.reference:
            return head + text_field(_ATTRIBUTE["ref_attr_name"], attribute.reference)
        number = _ATTRIBUTE[onnx_fields.ATTRIBUTE_FIELDS[attribute.kind]]
        if encode := _NUMBERS.get(attribute.kind):
            return head + encode(number, attribute.value)
        encode_element = _ELEMENTS.get(attribute.element_kind, self.graph)
        return head + b"".join([sized_field(number, encode_element(item)) for item in attribute.elements])


class _TextFields(dict[str | None, bytes]):
    """One field's encoding of each text, made once. None is the empty name of an absent value."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __missing__(self, text: str | None) -> bytes:
        field = self[text] = text_field(self._number, text or "")
        return field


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


def _sparse_tensor(sparse: SparseTensor, name: bytes = b"") -> bytes:
    return (
        sized_field(_SPARSE_TENSOR["values"], name + inline_tensor(sparse.values))
        + sized_field(_SPARSE_TENSOR["indices"], inline_tensor(sparse.indices))
        + integers_field(_SPARSE_TENSOR["dims"], sparse.shape)
    )


def _string(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else str.encode(text)


_NUMBERS: dict[AttributeKind, Callable[[int, Any], bytes]] = {
    AttributeKind.FLOAT: float_field,
    AttributeKind.FLOATS: floats_field,
    AttributeKind.INT: integer_field,
    AttributeKind.INTS: integers_field,
}
# A graph is the only other kind.
_ELEMENTS: dict[AttributeKind, Callable[[Any], bytes]] = {
    AttributeKind.STRING: _string,
    AttributeKind.TENSOR: inline_tensor,
    AttributeKind.SPARSE_TENSOR: _sparse_tensor,
    AttributeKind.TYPE: encoded_type,
}


def _names_a_file(node: Node) -> bool:
    """Two operators can. A reference to a function's attribute counts, as it could stand for anything."""
    if node.op_type == "EPContext":
        embedded = node.attributes.get("embed_mode")
        return embedded is not None and embedded.value != 1
    if node.op_type == "StringNormalizer" and (locale := node.attributes.get("locale")):
        return not isinstance(locale.value, str) or "/" in locale.value
    return False
