"""A flat graph as an ONNX ModelProto."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from fbmodel.errors import ValidationError
from fbmodel.interop import onnx_fields as messages
from fbmodel.interop.onnx_extras import check_extra
from fbmodel.interop.onnx_fields import ATTRIBUTE_FIELDS
from fbmodel.interop.onnx_required import completed_info, constant_node, unnamed_graph
from fbmodel.interop.onnx_tensors import describe_tensor, fill_tensor
from fbmodel.interop.onnx_types import fill_type
from fbmodel.ir.attributes import ELEMENT_KINDS, Attribute, AttributeKind
from fbmodel.ir.graph import Function, Graph, Initializer, Node, Value
from fbmodel.ir.model import ModelInfo
from fbmodel.ir.tensors import AnyTensor, SparseTensor

SCOPE_KEY = "fbmodel.scope"

# Given a message that describes a tensor, and its initializer if it has one: store the data elsewhere, mark
# the message so and return True, or return False to have the data put inline.
Placer = Callable[[onnx.TensorProto, AnyTensor, Initializer | None], bool]


class ProtoWriter:
    """Each message starts from its `onnx_extra`, and the IR's fields are filled in on top."""

    def __init__(self, place: Placer | None = None) -> None:
        self._place = place
        self._unnamed_graph = ""

    def model(
        self,
        graph: Graph,
        opsets: Mapping[str, int],
        info: ModelInfo | None = None,
        functions: Iterable[Function] = (),
    ) -> onnx.ModelProto:
        """Every initializer must hold its tensor, even one that names a slot too."""
        info = info or ModelInfo()
        self._unnamed_graph = unnamed_graph(info)
        if not info.ir_version:
            imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
            info = completed_info(info, onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True))
        proto = onnx.ModelProto()
        try:
            self._start(proto, info.onnx_extra, messages.MODEL)
            # An extra keeps imports that the model's own override. Any other would take effect.
            for entry in [entry for entry in proto.opset_import if entry.domain not in opsets]:
                proto.opset_import.remove(entry)
            names = (
                "ir_version",
                "producer_name",
                "producer_version",
                "domain",
                "model_version",
                "doc_string",
            )
            _assign(proto, **{name: getattr(info, name) for name in names})
            _add_opsets(proto, opsets.items())
            self._graph(proto.graph, graph)
            for function in functions:
                self._function(proto.functions.add(), function, opsets)
        except (DecodeError, TypeError, ValueError) as error:
            raise ValidationError(f"the model holds a value that ONNX cannot: {error}") from error
        return proto

    def _start(self, proto: Message, extra: bytes, of: messages.Message) -> None:
        if extra:
            check_extra(extra, of, must_parse=True)
            proto.MergeFromString(extra)

    def _graph(self, proto: onnx.GraphProto, graph: Graph) -> None:
        self._start(proto, graph.onnx_extra, messages.GRAPH)
        self._body(proto, graph)
        _assign(proto, name=graph.name or self._unnamed_graph)
        for values, field in ((graph.inputs, proto.input), (graph.outputs, proto.output)):
            for value in values:
                self._value(field.add(), value)
        for bound in graph.initializers:
            assert bound.tensor is not None
            if isinstance(bound.tensor, SparseTensor):
                sparse = proto.sparse_initializer.add()
                self._start(sparse, bound.onnx_extra, messages.SPARSE_TENSOR)
                sparse.values.name = bound.name
                self._sparse(sparse, bound.tensor)
            else:
                dense = proto.initializer.add()
                self._start(dense, bound.onnx_extra, messages.INITIALIZER)
                dense.name = bound.name
                self._tensor(dense, bound.tensor, bound)

    def _function(self, proto: onnx.FunctionProto, function: Function, opsets: Mapping[str, int]) -> None:
        graph = function.graph
        constants = [constant_node(bound) for bound in graph.initializers]
        self._start(proto, graph.onnx_extra, messages.FUNCTION)
        self._body(proto, graph.replace(nodes=[*constants, *graph.nodes]))
        _assign(proto, name=function.name, domain=function.domain, overload=function.overload)
        proto.input.extend(value.name for value in graph.inputs)
        proto.output.extend(value.name for value in graph.outputs)
        proto.attribute.extend(function.parameters)
        for name, attribute in function.defaults.items():
            self._attribute(proto.attribute_proto.add(), name, attribute)
        _add_opsets(proto, function.opset_imports or opsets.items())

    def _body(self, proto: onnx.GraphProto | onnx.FunctionProto, graph: Graph) -> None:
        _assign(proto, doc_string=graph.doc_string)
        for node in graph.nodes:
            self._node(proto.node.add(), node)
        for value in graph.value_info:
            self._value(proto.value_info.add(), value)

    def _node(self, proto: onnx.NodeProto, node: Node) -> None:
        if node.onnx_extra:
            self._start(proto, node.onnx_extra, messages.NODE)
        notes = node.doc_string or node.source_location
        _assign(
            proto,
            op_type=node.op_type,
            domain=node.domain,
            overload=node.overload,
            name=node.name,
            doc_string=notes,
        )
        proto.input.extend([name or "" for name in node.inputs])
        proto.output.extend([name or "" for name in node.outputs])
        for name, attribute in node.attributes.items():
            self._attribute(proto.attribute.add(), name, attribute)
        if node.scope:
            proto.metadata_props.add(key=SCOPE_KEY, value=node.scope)

    def _attribute(self, proto: onnx.AttributeProto, name: str, attribute: Attribute) -> None:
        self._start(proto, attribute.onnx_extra, messages.ATTRIBUTE)
        _assign(proto, name=name, type=int(attribute.kind), ref_attr_name=attribute.reference)
        if attribute.reference:
            return
        field, elements = ATTRIBUTE_FIELDS[attribute.kind], attribute.elements
        is_list = attribute.kind in ELEMENT_KINDS
        fill: Any = {
            AttributeKind.TENSOR: self._tensor,
            AttributeKind.GRAPH: self._graph,
            AttributeKind.SPARSE_TENSOR: self._sparse,
            AttributeKind.TYPE: fill_type,
        }.get(attribute.element_kind)
        if fill is None:
            plain = [element.encode() if isinstance(element, str) else element for element in elements]
            getattr(proto, field).extend(plain) if is_list else setattr(proto, field, plain[0])
        elif is_list:
            filled = getattr(proto, field)
            del filled[len(elements) :]
            for position, element in enumerate(elements):
                fill(filled[position] if position < len(filled) else filled.add(), element)
        else:
            getattr(proto, field).SetInParent()
            fill(getattr(proto, field), elements[0])

    def _value(self, proto: onnx.ValueInfoProto, value: Value) -> None:
        self._start(proto, value.onnx_extra, messages.VALUE)
        _assign(proto, name=value.name, doc_string=value.doc_string)
        fill_type(proto.type, value.type)

    def _tensor(self, proto: onnx.TensorProto, tensor: AnyTensor, bound: Initializer | None = None) -> None:
        describe_tensor(proto, tensor)
        if proto.data_type == onnx.TensorProto.STRING or not (
            self._place and self._place(proto, tensor, bound)
        ):
            fill_tensor(proto, tensor)

    def _sparse(self, proto: onnx.SparseTensorProto, sparse: SparseTensor) -> None:
        proto.dims[:] = sparse.shape
        self._tensor(proto.values, sparse.values)
        self._tensor(proto.indices, sparse.indices)


def _add_opsets(proto: onnx.ModelProto | onnx.FunctionProto, opsets: Iterable[tuple[str, int]]) -> None:
    for domain, version in opsets:
        proto.opset_import.add(domain=domain, version=version)


def _assign(proto: Message, **fields: Any) -> None:
    for name, value in fields.items():
        if value:
            setattr(proto, name, value)
