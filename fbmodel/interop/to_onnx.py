"""An export: what the writer gives the engine, with all notes, and with its tensors' data put in last."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from fbmodel.errors import ValidationError
from fbmodel.interop import onnx_fields as messages
from fbmodel.interop.onnx_extras import check_extra
from fbmodel.interop.onnx_tensors import tensors_in
from fbmodel.interop.onnx_types import type_from_proto
from fbmodel.interop.onnx_wire import external_entry, tensor_description
from fbmodel.interop.onnx_writer import OnnxWriter
from fbmodel.interop.protobuf import sized_field, text_field
from fbmodel.ir.attributes import ELEMENT_KINDS, Attribute, AttributeKind
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Function, Graph, Initializer, Node, Value
from fbmodel.ir.model import ModelInfo
from fbmodel.ir.tensors import AnyTensor, info_of

SCOPE_KEY = "fbmodel.scope"
_NODE_METADATA = onnx.NodeProto.DESCRIPTOR.fields_by_name["metadata_props"].number


class EmptyTensor(NamedTuple):
    """`proto` describes `tensor`, and has yet to get its data or to be told where that is."""

    proto: onnx.TensorProto
    tensor: AnyTensor
    initializer: Initializer | None


def weightless_proto(
    graph: Graph, opsets: Mapping[str, int], info: ModelInfo, functions: Iterable[Function] = ()
) -> tuple[onnx.ModelProto, list[EmptyTensor]]:
    """Only strings have their data. Any other would be copied once for each message around it."""
    writer = _ExportWriter()
    try:
        proto = onnx.ModelProto.FromString(writer.model(graph, opsets, info, functions))
    except DecodeError as error:
        raise ValidationError(f"the model holds a value that ONNX cannot: {error}") from error
    # An extra keeps imports that the model's own override. Any other would take effect.
    for entry in [entry for entry in proto.opset_import if entry.domain not in opsets]:
        proto.opset_import.remove(entry)
    # Looking into every node is slow, and most models have no tensors there.
    empty, are_all_main = [], all(is_main for *_, is_main in writer.withheld)
    for message in proto.graph.initializer if are_all_main else tensors_in(proto):
        if message.external_data:
            tensor, initializer, _ = writer.withheld[int(message.external_data[0].value)]
            empty.append(EmptyTensor(message, tensor, initializer))
            message.ClearField("external_data")
    return proto, empty


class _ExportWriter(OnnxWriter):
    """Each message starts with its `onnx_extra`, so the IR's fields win when it is parsed."""

    def __init__(self) -> None:
        super().__init__()
        self.withheld: list[tuple[AnyTensor, Initializer | None, bool]] = []

    def ir_version(self, opsets: Mapping[str, int]) -> int:
        """The installed onnx may know later opsets than we do."""
        imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
        return onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)

    def notes(self, item: Any, of: messages.Message) -> bytes:
        if extra := item.onnx_extra:
            check_extra(extra, of, must_parse=True)
        text = getattr(item, "doc_string", "")
        return bytes(extra + text_field(of.numbers["doc_string"], text) if text else extra)

    def node_notes(self, node: Node) -> bytes:
        extra = node.onnx_extra and self.notes(node._replace(doc_string=""), messages.NODE)
        return extra + _node_labels(node.doc_string or node.source_location, node.scope)

    def tensor(
        self, tensor: AnyTensor, initializer: Initializer | None = None, is_main: bool = False
    ) -> bytes:
        if (info := info_of(tensor)).dtype is DType.STRING:
            return super().tensor(tensor)
        self.withheld.append((tensor, initializer, is_main))
        return tensor_description(info) + external_entry("", str(len(self.withheld) - 1))

    def value(self, value: Value) -> bytes:
        notes = self.notes(value, messages.VALUE)
        if value.onnx_extra:
            rest = onnx.ValueInfoProto.FromString(notes)
            if type_from_proto(rest.type) == value.type:  # The extra's may have denotations too.
                return notes + super().value(value._replace(type=None))
            rest.ClearField("type")
            notes = rest.SerializeToString()
        return notes + super().value(value)

    def attribute(self, name: str, attribute: Attribute) -> bytes:
        """An extra has the names of tensors and the denotations of types, each at its element's place."""
        content = super().attribute(name, attribute)
        if not attribute.onnx_extra:
            return content
        rest, own = map(onnx.AttributeProto.FromString, (self.notes(attribute, messages.ATTRIBUTE), content))
        field = messages.ATTRIBUTE_FIELDS[attribute.kind]
        if attribute.elements and field in (noted.name for noted, _ in rest.ListFields()):
            olds, news = getattr(rest, field), getattr(own, field)
            for old, new in (
                zip(olds, news, strict=False) if attribute.kind in ELEMENT_KINDS else [(olds, news)]
            ):
                if attribute.element_kind is not AttributeKind.TYPE:
                    new.MergeFrom(old)
                elif type_from_proto(old) == type_from_proto(new):
                    new.CopyFrom(old)
        if not attribute.reference:
            rest.ClearField(field)
        return bytes(rest.SerializeToString() + own.SerializeToString())


@functools.lru_cache(maxsize=1024)  # Many nodes come from one line, or one module.
def _node_labels(text: str, scope: str) -> bytes:
    labels = text_field(messages.NODE.numbers["doc_string"], text) if text else b""
    if scope:
        labels += sized_field(_NODE_METADATA, text_field(1, SCOPE_KEY) + text_field(2, scope))
    return labels
