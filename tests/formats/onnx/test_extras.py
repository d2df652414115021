"""`onnx_extra` can never change what runs, and the engine opens no file that it was not given."""

import numpy as np
import pytest

import fbmodel
from fbmodel import (
    Attribute,
    AttributeKind,
    Function,
    Graph,
    Initializer,
    Node,
    SparseTensor,
    TensorType,
    Value,
)
from fbmodel.interop import onnx_fields
from fbmodel.serializer import dumper
from tests.models import saved
from tests.support import optional

onnx = optional("onnx")
optional("onnxruntime")

SECRET = b"SECRET!!"
OWN = np.frombuffer(b"harmless", np.uint8)
SPARSE = SparseTensor(OWN, np.arange(8), (8,))
Y = Value("y", TensorType("uint8", (8,)))


@pytest.fixture(autouse=True)
def _secret_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "note.txt").write_bytes(SECRET)


def external(**fields):
    entry = onnx.StringStringEntryProto(key="location", value="note.txt")
    return onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL, external_data=[entry], **fields)


def whole_external(name="w"):
    return external(name=name, data_type=onnx.TensorProto.UINT8, dims=[8])


def constant_proto(name):
    return onnx.helper.make_node("Constant", [], [name], value=whole_external())


def extra(message):
    return message.SerializeToString()


def copying(name="w", node_extra=b"", **arguments):
    return Graph([], [Y], [Node("Identity", (name,), ("y",), onnx_extra=node_extra)], **arguments)


def constant(name, kind, value, onnx_extra):
    node = Node("Constant", (), ("w",), {name: Attribute(kind, value, "", extra(onnx_extra))})
    return Graph([], [Y], [node, Node("Identity", ("w",), ("y",))])


def in_branch(graph):
    inner = graph.replace(
        outputs=[Y._replace(name="z")], nodes=[*graph.nodes, Node("Identity", ("y",), ("z",))]
    )
    branches = dict.fromkeys(("then_branch", "else_branch"), Attribute(AttributeKind.GRAPH, inner))
    choice = Node("If", ("flag",), ("out",), branches)
    return Graph([], [Y._replace(name="out")], [choice], initializers=[Initializer("flag", np.array(True))])


def model_of(graph, **arguments):
    root = fbmodel.Module()
    root.add_method("forward", graph)
    return fbmodel.Model(module=root, opset_imports={"": 21, "local": 1}, **arguments)


def in_function(graph, **arguments):
    function = Function("F", graph, "local", opset_imports=(("", 21),), **arguments)
    return model_of(Graph([], [Y], [Node("F", (), ("y",), domain="local")]), functions=[function])


PLAIN = [Initializer("w", OWN)]
GRAPHS = {
    "initializer": copying(initializers=[Initializer("w", OWN, None, extra(external()))]),
    "sparse initializer": copying(
        initializers=[Initializer("w", SPARSE, None, extra(onnx.SparseTensorProto(values=external())))]
    ),
    "sparse indices": copying(
        initializers=[Initializer("w", SPARSE, None, extra(onnx.SparseTensorProto(indices=external())))]
    ),
    "tensor attribute": constant("value", AttributeKind.TENSOR, OWN, onnx.AttributeProto(t=external())),
    "list of tensors": constant(
        "value", AttributeKind.TENSOR, OWN, onnx.AttributeProto(tensors=[external()])
    ),
    "sparse attribute": constant(
        "sparse_value",
        AttributeKind.SPARSE_TENSOR,
        SPARSE,
        onnx.AttributeProto(sparse_tensor=onnx.SparseTensorProto(values=external())),
    ),
    "attribute's graph": constant(
        "value", AttributeKind.TENSOR, OWN, onnx.AttributeProto(g=onnx.GraphProto(name="g"))
    ),
    "node's attribute": copying(
        node_extra=extra(onnx.NodeProto(attribute=constant_proto("x").attribute)), initializers=PLAIN
    ),
    "node's input": copying(node_extra=extra(onnx.NodeProto(input=["other"])), initializers=PLAIN),
    "value's name": copying(
        initializers=PLAIN, value_info=[Value("w", onnx_extra=extra(onnx.ValueInfoProto(name="other")))]
    ),
}
MODELS = {
    **{name: model_of(graph) for name, graph in GRAPHS.items()},
    **{f"{name} in a branch": model_of(in_branch(graph)) for name, graph in GRAPHS.items()},
    **{f"{name} in a function": in_function(graph) for name, graph in GRAPHS.items()},
    "graph's initializer": model_of(
        copying(initializers=PLAIN, onnx_extra=extra(onnx.GraphProto(initializer=[whole_external("v")])))
    ),
    "branch's node": model_of(
        in_branch(copying(initializers=PLAIN, onnx_extra=extra(onnx.GraphProto(node=[constant_proto("v")]))))
    ),
    "function's node": in_function(
        copying(initializers=PLAIN, onnx_extra=extra(onnx.FunctionProto(node=[constant_proto("v")])))
    ),
    "function's default": in_function(
        copying(initializers=PLAIN),
        defaults={"a": Attribute(AttributeKind.TENSOR, OWN, "", extra(onnx.AttributeProto(t=external())))},
    ),
    "graph in a function's default": in_function(
        copying(initializers=PLAIN), defaults={"a": Attribute(AttributeKind.GRAPH, GRAPHS["initializer"])}
    ),
    **{
        f"model's {name}": model_of(
            copying(initializers=PLAIN),
            info=fbmodel.ModelInfo(onnx_extra=extra(onnx.ModelProto(**{name: part}))),
        )
        for name, part in {
            "graph": onnx.GraphProto(initializer=[whole_external("v")]),
            "functions": [onnx.FunctionProto(name="Identity")],
            "training_info": [{"algorithm": onnx.GraphProto(node=[constant_proto("v")])}],
        }.items()
    },
}


@pytest.mark.parametrize("case", MODELS)
def test_a_meaningful_extra_is_refused_everywhere(case, monkeypatch):
    with pytest.raises(fbmodel.ValidationError, match="onnx_extra sets"):
        saved(MODELS[case])
    with monkeypatch.context() as patch:
        patch.setattr(dumper, "validate", lambda model, limits: None)
        data = saved(MODELS[case])
    with pytest.raises(fbmodel.CorruptFileError, match="onnx_extra sets"):
        fbmodel.verify(data)
    model = fbmodel.load(data).model
    for use in (fbmodel.compile, fbmodel.passes.optimize_for_inference, fbmodel.export_onnx):
        with pytest.raises(fbmodel.ValidationError, match="onnx_extra sets"):
            use(model)


@pytest.mark.parametrize("case", ["initializer", "tensor attribute in a branch", "initializer in a function"])
def test_a_group_hides_nothing(case):
    group = b"\xa3\x06\xa4\x06"

    def hidden(record):
        return record._replace(onnx_extra=group + record.onnx_extra) if record.onnx_extra else record

    def hide_in(graph):
        nodes = [n._replace(attributes={k: hidden(a) for k, a in n.attributes.items()}) for n in graph.nodes]
        initializers = map(hidden, graph.initializers)
        return graph.replace(nodes=[node.map_subgraphs(hide_in) for node in nodes], initializers=initializers)

    model = fbmodel.ir.model.map_graphs(MODELS[case], lambda graph, _: hide_in(graph))
    with pytest.raises(fbmodel.ValidationError, match="would change what the model computes"):
        fbmodel.compile(model)


def test_an_extra_cannot_import_a_domain():
    imports = onnx.ModelProto(
        opset_import=[{"domain": "ai.onnx", "version": 7}, {"domain": "", "version": 9}]
    )
    model = model_of(copying(initializers=PLAIN), info=fbmodel.ModelInfo(onnx_extra=extra(imports)))
    assert {entry.domain: entry.version for entry in fbmodel.export_onnx(model).opset_import} == {
        "": 21,
        "local": 1,
    }


def _bare_models():
    helper, output = onnx.helper, [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.UINT8, None)]
    copy, flag = helper.make_node("Identity", ["w"], ["y"]), onnx.numpy_helper.from_array(np.array(True), "c")
    branch = helper.make_graph([copy], "g", [], output, [whole_external()])
    sparse = helper.make_sparse_tensor(whole_external(), onnx.numpy_helper.from_array(np.arange(8)), [8])
    choice = helper.make_node("If", ["c"], ["out"], then_branch=branch, else_branch=branch)
    graphs = [
        branch,
        helper.make_graph([constant_proto("w"), copy], "g", [], output),
        helper.make_graph([copy], "g", [], output, sparse_initializer=[sparse]),
        helper.make_graph([choice], "g", [], [onnx.ValueInfoProto(name="out")], [flag]),
    ]
    return [helper.make_model(g, opset_imports=[helper.make_opsetid("", 21)], ir_version=10) for g in graphs]


@pytest.mark.parametrize("proto", _bare_models(), ids=["initializer", "attribute", "sparse", "branch"])
def test_our_sessions_cannot_open_a_file_that_a_plain_session_reads(proto):
    from fbmodel.interop.engine import CPU, confined_options, engine, open_session

    serialized = proto.SerializeToString()
    assert engine().InferenceSession(serialized).run(None, {})[0].tobytes() == SECRET
    with pytest.raises(Exception, match=r"null?[/\\]+note\.txt"):
        open_session(serialized, confined_options(rewrite=True, threads=1), [CPU]).run(None, {})


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("EPContext", {"domain": "com.microsoft", "embed_mode": 0, "ep_cache_context": "note.txt"}),
        ("StringNormalizer", {"locale": "/some/folder"}),
    ],
)
def test_an_operator_that_names_a_file_is_not_run(op_type, attributes):
    g = fbmodel.GraphBuilder()
    g.output(g.op(op_type, g.input("x", "string", [1]), **attributes))
    with pytest.raises(fbmodel.ValidationError, match="open a file"):
        fbmodel.compile(g.model(opset_imports={"com.microsoft": 1}))


@pytest.mark.parametrize("producer", ["FBM1", "ORTM", "abcdmgv2"])
def test_a_producer_that_spells_another_magic(producer):
    model = model_of(copying(initializers=PLAIN), info=fbmodel.ModelInfo(producer_name=producer))
    data = saved(model, format="onnx")
    assert producer.encode() == data[4 : 4 + len(producer)]
    assert fbmodel.identify(data).kind == "onnx"
    assert fbmodel.compile(data).run({})["y"].tobytes() == OWN.tobytes()


def test_our_field_numbers_are_onnxs():
    messages = [value for value in vars(onnx_fields).values() if isinstance(value, onnx_fields.Message)]
    for message in messages:
        fields = getattr(onnx, message.type_name).DESCRIPTOR.fields
        assert message.numbers.items() <= {field.name: field.number for field in fields}.items()
        holders = ("GraphProto", "NodeProto", "AttributeProto", "TensorProto", "SparseTensorProto")
        holders += ("FunctionProto", "TrainingInfoProto", "ValueInfoProto")
        expected = {
            field.number: (field.name, field.message_type.name)
            for field in fields
            if field.message_type and field.message_type.name in holders
        }
        nested = onnx_fields.NESTED.get(message, {}).items()
        assert {number: (name, inner.type_name) for number, (name, inner) in nested} == expected
