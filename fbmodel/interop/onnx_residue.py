"""The fields of an ONNX message that the IR has no place for, unknown ones included, as bytes."""

import operator

import onnx
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from fbmodel.interop import onnx_fields


class _Residue:
    """Extracts all but the carried fields from messages of one type."""

    def __init__(self, of: onnx_fields.Message) -> None:
        self._carried = of.numbers
        blank = getattr(onnx, of.type_name)()
        others = [field.name for field in blank.DESCRIPTOR.fields if field.name not in of.numbers]
        self._others = operator.attrgetter("DESCRIPTOR", *others)
        self._blanks = self._others(blank)

    def __call__(self, message: Message) -> bytes:
        if not len(UnknownFieldSet(message)) and self._others(message) == self._blanks:
            return b""
        rest = type(message)()
        rest.CopyFrom(message)
        for name in self._carried:
            rest.ClearField(name)
        return bytes(rest.SerializeToString())


of_model = _Residue(onnx_fields.MODEL)
of_graph = _Residue(onnx_fields.GRAPH)
of_function = _Residue(onnx_fields.FUNCTION)
of_node = _Residue(onnx_fields.NODE)
of_attribute = _Residue(onnx_fields.ATTRIBUTE)
of_value = _Residue(onnx_fields.VALUE)
of_initializer = _Residue(onnx_fields.INITIALIZER)
of_tensor = _Residue(onnx_fields.TENSOR)
_of_sparse_tensor = _Residue(onnx_fields.SPARSE_TENSOR)


def sparse_skeleton(sparse: onnx.SparseTensorProto) -> onnx.SparseTensorProto:
    """The message without its data."""
    skeleton: onnx.SparseTensorProto = onnx.SparseTensorProto.FromString(_of_sparse_tensor(sparse))
    skeleton.values.MergeFromString(of_tensor(sparse.values))
    skeleton.indices.MergeFromString(of_tensor(sparse.indices))
    return skeleton
