"""The fields of an ONNX message that the IR has no place for, unknown ones included, as bytes."""

from typing import Any

import onnx
from google.protobuf.unknown_fields import UnknownFieldSet

_TENSOR_DATA = (
    *("dims", "data_type", "raw_data", "external_data", "data_location"),
    *("float_data", "int32_data", "string_data", "int64_data", "double_data", "uint64_data"),
)


class Residue:
    """Extracts all but the `carried` fields from messages of one type."""

    def __init__(self, message_type: Any, *carried: str) -> None:
        self._carried = carried
        self._others = [field.name for field in message_type.DESCRIPTOR.fields if field.name not in carried]
        self._blank = message_type()

    def __call__(self, message: Any) -> bytes:
        if not len(UnknownFieldSet(message)) and all(
            getattr(message, name) == getattr(self._blank, name) for name in self._others
        ):
            return b""
        rest = type(message)()
        rest.CopyFrom(message)
        for name in self._carried:
            rest.ClearField(name)
        return bytes(rest.SerializeToString())


of_model = Residue(
    onnx.ModelProto,
    *("ir_version", "opset_import", "producer_name", "producer_version", "domain", "model_version"),
    *("doc_string", "graph", "metadata_props", "functions"),
)
of_graph = Residue(
    onnx.GraphProto,
    *("node", "name", "initializer", "sparse_initializer", "doc_string", "input", "output", "value_info"),
)
of_function = Residue(
    onnx.FunctionProto,
    *("name", "input", "output", "attribute", "attribute_proto", "node", "doc_string", "opset_import"),
    *("domain", "overload", "value_info"),
)
of_node = Residue(
    onnx.NodeProto, "input", "output", "name", "op_type", "domain", "overload", "attribute", "doc_string"
)
of_attribute = Residue(
    onnx.AttributeProto,
    *("name", "ref_attr_name", "type", "f", "i", "s", "t", "g", "sparse_tensor", "tp"),
    *("floats", "ints", "strings", "tensors", "graphs", "sparse_tensors", "type_protos"),
)
of_value = Residue(onnx.ValueInfoProto, "name", "type", "doc_string")
of_initializer = Residue(onnx.TensorProto, "name", *_TENSOR_DATA)
of_tensor = Residue(onnx.TensorProto, *_TENSOR_DATA)
_of_sparse_tensor = Residue(onnx.SparseTensorProto, "values", "indices", "dims")


def sparse_skeleton(sparse: onnx.SparseTensorProto) -> onnx.SparseTensorProto:
    """The message without its data."""
    skeleton: onnx.SparseTensorProto = onnx.SparseTensorProto.FromString(_of_sparse_tensor(sparse))
    skeleton.values.MergeFromString(of_tensor(sparse.values))
    skeleton.indices.MergeFromString(of_tensor(sparse.indices))
    return skeleton
