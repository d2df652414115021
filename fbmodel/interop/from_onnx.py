"""An ONNX ModelProto as a `Model`. Nothing is dropped: what has no place travels in `onnx_extra`."""

from collections.abc import Callable, Iterable
from typing import Any

import onnx

from fbmodel.errors import ValidationError
from fbmodel.interop import onnx_residue as residue
from fbmodel.interop.onnx_fields import ATTRIBUTE_FIELDS
from fbmodel.interop.onnx_tensors import fill_tensor, tensor_from_proto, tensors_in
from fbmodel.interop.onnx_types import text, type_from_proto
from fbmodel.interop.onnx_wire import encoded_type
from fbmodel.interop.to_onnx import SCOPE_KEY
from fbmodel.ir.attributes import (
    ELEMENT_KINDS,
    NO_ATTRIBUTES,
    Attribute,
    AttributeKind,
    Attributes,
    text_or_bytes,
)
from fbmodel.ir.graph import Function, Graph, Initializer, Node, Value
from fbmodel.ir.model import Model, ModelInfo
from fbmodel.ir.module import Module, copy_tree
from fbmodel.ir.names import NameSource
from fbmodel.ir.tensors import AnyTensor, SparseTensor
from fbmodel.ir.types import ValueType
from fbmodel.options import NO_LIMITS, Limits

External = Callable[[onnx.TensorProto], AnyTensor]


def model_from_proto(
    proto: onnx.ModelProto, external: External | None = None, limits: Limits = NO_LIMITS
) -> Model:
    """The root module gets a slot for each initializer of the main graph, and the graph as `forward`.

    `external` supplies the tensors whose data lies outside the message.
    """
    reader = _ProtoReader(external, limits)
    graph = reader.graph(proto.graph)
    root, slot_names, initializers = Module(), NameSource(["forward"]), []
    for bound in graph.initializers:
        if not isinstance(bound.tensor, SparseTensor):
            slot = root.add_parameter(slot_names.fresh(bound.name), bound.tensor)
            bound = bound._replace(tensor=None, slot=slot.name)
        initializers.append(bound)
    root.add_method("forward", graph.replace(initializers=initializers))

    rest = onnx.ModelProto.FromString(residue.of_model(proto))
    for tensor in tensors_in(rest):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = reader.tensor(tensor)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
            fill_tensor(tensor, data)
    opsets = _last_of_each(proto.opset_import, "domain", rest.opset_import)
    metadata = _last_of_each(proto.metadata_props, "key", rest.metadata_props)
    return Model(
        module=copy_tree(root),  # A copy counts as unmodified.
        functions=map(reader.function, proto.functions),
        opset_imports={domain: entry.version for domain, entry in opsets.items()},
        metadata={key: text(entry.value) for key, entry in metadata.items()},
        info=ModelInfo(
            producer_name=text(proto.producer_name),
            producer_version=text(proto.producer_version),
            domain=text(proto.domain),
            model_version=proto.model_version,
            doc_string=text(proto.doc_string),
            ir_version=proto.ir_version,
            onnx_extra=rest.SerializeToString(),
        ),
    )


def program_from_proto(proto: onnx.ModelProto, external: External) -> tuple[Graph, list[Function]]:
    """Only what a model computes, with its tensors as constants."""
    reader = _ProtoReader(external, NO_LIMITS)
    return reader.graph(proto.graph), list(map(reader.function, proto.functions))


def _last_of_each(entries: Iterable[Any], key: str, overridden: Any) -> dict[str, Any]:
    """A dict holds one entry for each key. Earlier ones go to `overridden`, so that they are kept."""
    kept: dict[str, Any] = {}
    for entry in entries:
        if (name := text(getattr(entry, key))) in kept:
            overridden.append(kept.pop(name))
        kept[name] = entry
    return kept


class _ProtoReader:
    def __init__(self, external: External | None, limits: Limits) -> None:
        self._external, self._limits = external, limits
        self._node_count = self._tensor_count = 0
        self._types: dict[bytes, tuple[ValueType | None, bool]] = {}

    def graph(self, proto: onnx.GraphProto) -> Graph:
        dense = [
            Initializer(text(tensor.name), self.tensor(tensor), None, residue.of_initializer(tensor))
            for tensor in proto.initializer
        ]
        sparse = [
            Initializer(
                text(s.values.name), self._sparse(s), None, residue.sparse_skeleton(s).SerializeToString()
            )
            for s in proto.sparse_initializer
        ]
        return Graph(
            map(self._value, proto.input),
            map(self._value, proto.output),
            self._nodes(proto.node),
            initializers=dense + sparse,
            value_info=map(self._value, proto.value_info),
            name=text(proto.name),
            doc_string=text(proto.doc_string),
            onnx_extra=residue.of_graph(proto),
        )

    def function(self, proto: onnx.FunctionProto) -> Function:
        graph = Graph(
            (Value(text(name)) for name in proto.input),
            (Value(text(name)) for name in proto.output),
            self._nodes(proto.node),
            value_info=map(self._value, proto.value_info),
            doc_string=text(proto.doc_string),
            onnx_extra=residue.of_function(proto),
        )
        return Function(
            text(proto.name),
            graph,
            text(proto.domain),
            text(proto.overload),
            tuple(map(text, proto.attribute)),
            self._attributes(proto.attribute_proto),
            tuple((text(entry.domain), entry.version) for entry in proto.opset_import),
        )

    def tensor(self, proto: onnx.TensorProto) -> AnyTensor:
        self._tensor_count += 1
        self._limits.check("max_tensors", self._tensor_count, "the number of tensors")
        self._limits.check("max_rank", len(proto.dims), "the rank of a tensor")
        try:
            if proto.data_location != onnx.TensorProto.EXTERNAL:
                return tensor_from_proto(proto)
            if self._external is None:
                raise ValidationError("its data is external; load the model by its path")
            return self._external(proto)
        except ValidationError as error:
            raise ValidationError(f"tensor {proto.name!r}: {error}") from None

    def _sparse(self, proto: onnx.SparseTensorProto) -> SparseTensor:
        return SparseTensor(self.tensor(proto.values), self.tensor(proto.indices), tuple(proto.dims))

    def _nodes(self, protos: Any) -> list[Node]:
        self._node_count += len(protos)
        self._limits.check("max_nodes", self._node_count, "the number of nodes")
        return [self._node(proto) for proto in protos]

    def _node(self, proto: onnx.NodeProto) -> Node:
        extra, scope = residue.of_node(proto), ""
        if extra and proto.metadata_props and proto.metadata_props[-1].key == SCOPE_KEY:
            rest = onnx.NodeProto.FromString(extra)
            scope, extra = text(rest.metadata_props.pop().value), rest.SerializeToString()
        # A slice of a repeated field is much quicker than iterating over it.
        return Node(
            text(proto.op_type),
            tuple([text(name) or None for name in proto.input[:]]),
            tuple([text(name) or None for name in proto.output[:]]),
            self._attributes(proto.attribute),
            text(proto.domain),
            text(proto.name),
            text(proto.doc_string),
            scope,
            overload=text(proto.overload),
            onnx_extra=extra,
        )

    def _attributes(self, protos: Any) -> Attributes:
        if not protos:
            return NO_ATTRIBUTES
        attributes = Attributes((text(proto.name), self._attribute(proto)) for proto in protos)
        if len(attributes) != len(protos):
            raise ValidationError(f"a node has an attribute twice, among {list(attributes)}")
        return attributes

    def _attribute(self, proto: onnx.AttributeProto) -> Attribute:
        kind, extra = _kind_of(proto), residue.of_attribute(proto)
        if proto.ref_attr_name:
            return Attribute(kind, None, text(proto.ref_attr_name), extra)
        field = ATTRIBUTE_FIELDS[kind]
        elements = tuple(getattr(proto, field)) if kind in ELEMENT_KINDS else (getattr(proto, field),)
        skeletons: list[Any] = []
        match ELEMENT_KINDS.get(kind, kind):
            case AttributeKind.STRING:
                elements = tuple(map(text_or_bytes, elements))
            case AttributeKind.GRAPH:
                elements = tuple(map(self.graph, elements))
            case AttributeKind.TENSOR:
                skeletons = [onnx.TensorProto.FromString(residue.of_tensor(tensor)) for tensor in elements]
                elements = tuple(map(self.tensor, elements))
            case AttributeKind.SPARSE_TENSOR:
                skeletons = [residue.sparse_skeleton(tensor) for tensor in elements]
                elements = tuple(map(self._sparse, elements))
            case AttributeKind.TYPE:
                skeletons = [] if all(self._type(of)[1] for of in elements) else list(elements)
                elements = tuple(self._type(of)[0] for of in elements)
        if any(skeleton.ByteSize() for skeleton in skeletons):
            # Serialized messages merge when they are joined.
            value: Any = skeletons if kind in ELEMENT_KINDS else skeletons[0]
            extra += onnx.AttributeProto(**{field: value}).SerializeToString()
        return Attribute(kind, None, "", extra).with_elements(elements)

    def _value(self, proto: onnx.ValueInfoProto) -> Value:
        (of, complete), extra = self._type(proto.type), residue.of_value(proto)
        if not complete:
            extra += onnx.ValueInfoProto(type=proto.type).SerializeToString()
        return Value(text(proto.name), of, None, text(proto.doc_string), extra)

    def _type(self, proto: onnx.TypeProto) -> tuple[ValueType | None, bool]:
        """The type, and whether it says all that the message does."""
        key = proto.SerializeToString()
        if key not in self._types:
            of = type_from_proto(proto)
            self._types[key] = of, onnx.TypeProto.FromString(encoded_type(of)) == proto
        return self._types[key]


def _kind_of(proto: onnx.AttributeProto) -> AttributeKind:
    if proto.type:
        return AttributeKind(proto.type)
    # The first IR version had no `type`.
    present = {field.name for field, _ in proto.ListFields()}
    for kind, field in ATTRIBUTE_FIELDS.items():
        if field in present:
            return kind
    raise ValidationError(f"the attribute {proto.name!r} has neither a type nor a value")
