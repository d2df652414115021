"""The fields of ONNX's messages that the IR holds itself. All others travel in `onnx_extra`.

Their numbers are here so that the core can check a model without onnx. A test holds them against it.
"""

from fbmodel.ir.attributes import AttributeKind


class Message:
    """`numbers` has the fields that the IR carries."""

    def __init__(self, type_name: str, /, **numbers: int) -> None:
        self.type_name, self.numbers = type_name, numbers
        self.names = {number: field for field, number in numbers.items()}


# fmt: off
TENSOR = Message(
    "TensorProto", dims=1, data_type=2, float_data=4, int32_data=5, string_data=6, int64_data=7, raw_data=9,
    double_data=10, uint64_data=11, external_data=13, data_location=14,
)
INITIALIZER = Message("TensorProto", name=8, **TENSOR.numbers)
SPARSE_TENSOR = Message("SparseTensorProto", values=1, indices=2, dims=3)
VALUE = Message("ValueInfoProto", name=1, type=2, doc_string=3)
ATTRIBUTE = Message(
    "AttributeProto", name=1, f=2, i=3, s=4, t=5, g=6, floats=7, ints=8, strings=9, tensors=10, graphs=11,
    tp=14, type_protos=15, type=20, ref_attr_name=21, sparse_tensor=22, sparse_tensors=23,
)
NODE = Message(
    "NodeProto", input=1, output=2, name=3, op_type=4, attribute=5, doc_string=6, domain=7, overload=8
)
GRAPH = Message(
    "GraphProto", node=1, name=2, initializer=5, doc_string=10, input=11, output=12, value_info=13,
    sparse_initializer=15,
)
FUNCTION = Message(
    "FunctionProto", name=1, input=4, output=5, attribute=6, node=7, doc_string=8, opset_import=9, domain=10,
    attribute_proto=11, value_info=12, overload=13,
)
MODEL = Message(
    "ModelProto", ir_version=1, producer_name=2, producer_version=3, domain=4, model_version=5, doc_string=6,
    graph=7, opset_import=8, metadata_props=14, functions=25,
)
TRAINING = Message("TrainingInfoProto", initialization=1, algorithm=2)
# fmt: on

# Where an attribute of each kind has its value.
ATTRIBUTE_FIELDS = {
    AttributeKind.FLOAT: "f",
    AttributeKind.INT: "i",
    AttributeKind.STRING: "s",
    AttributeKind.TENSOR: "t",
    AttributeKind.GRAPH: "g",
    AttributeKind.SPARSE_TENSOR: "sparse_tensor",
    AttributeKind.TYPE: "tp",
    AttributeKind.FLOATS: "floats",
    AttributeKind.INTS: "ints",
    AttributeKind.STRINGS: "strings",
    AttributeKind.TENSORS: "tensors",
    AttributeKind.GRAPHS: "graphs",
    AttributeKind.SPARSE_TENSORS: "sparse_tensors",
    AttributeKind.TYPES: "type_protos",
}


def _holding(message: Message, **inner: Message) -> dict[int, tuple[str, Message]]:
    return {message.numbers[name]: (name, of) for name, of in inner.items()}


# Every way in which a message leads to a graph, a typed value or a tensor: the field's name and message.
NESTED = {
    MODEL: _holding(MODEL, graph=GRAPH, functions=FUNCTION) | {20: ("training_info", TRAINING)},
    TRAINING: _holding(TRAINING, initialization=GRAPH, algorithm=GRAPH),
    FUNCTION: _holding(FUNCTION, node=NODE, attribute_proto=ATTRIBUTE, value_info=VALUE),
    GRAPH: _holding(GRAPH, node=NODE, initializer=TENSOR, sparse_initializer=SPARSE_TENSOR)
    | _holding(GRAPH, input=VALUE, output=VALUE, value_info=VALUE),
    NODE: _holding(NODE, attribute=ATTRIBUTE),
    ATTRIBUTE: _holding(ATTRIBUTE, t=TENSOR, tensors=TENSOR, g=GRAPH, graphs=GRAPH)
    | _holding(ATTRIBUTE, sparse_tensor=SPARSE_TENSOR, sparse_tensors=SPARSE_TENSOR),
    SPARSE_TENSOR: _holding(SPARSE_TENSOR, values=TENSOR, indices=TENSOR),
}
