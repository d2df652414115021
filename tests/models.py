"""Models that several tests share, and a plain form in which any two can be compared."""

import io

import ml_dtypes
import numpy as np

import fbmodel
from fbmodel import Attribute, AttributeKind, DType, GraphBuilder, Module, PackedTensor, TensorType, Value
from fbmodel.ir.literals import encode_literal
from fbmodel.ir.tensors import identity_of, info_of, is_tensor, stored_bytes


def linear(weight, class_name="Linear", optimize=True):
    g = GraphBuilder(Module(class_name, optimize=optimize))
    x = g.input("x", "float32", ["n", weight.shape[0]])
    g.output(g.MatMul(x, g.parameter("weight", weight)), "y", "float32", ["n", weight.shape[1]])
    g.module.add_method("forward", g.graph())
    return g.module


def chain(module, *paths, size=2):
    """Give `module` a forward that calls the children at `paths` in turn."""
    g = GraphBuilder(module)
    x = g.input("x", "float32", ["n", size])
    for path in paths:
        x = g.call(path, x)
    g.output(x, "y", "float32", ["n", size])
    module.add_method("forward", g.graph())
    return module


def parent(class_name, **children):
    module = Module(class_name)
    for name, child in children.items():
        module.add_module(name, child)
    return module


def blocks_model():
    """Net calls blocks.0 and blocks.1, which multiply by 2 and by 3."""
    blocks = {
        str(index): chain(parent("Block", conv=linear(np.eye(2, dtype="f4") * scale, "Conv2d")), "conv")
        for index, scale in enumerate((2, 3))
    }
    net = parent("Net", blocks=parent("ModuleList", **blocks))
    return fbmodel.Model(module=chain(net, "blocks.0", "blocks.1"))


def tensor_of(dtype):
    """Fixed bytes of any dtype."""
    if dtype is DType.STRING:
        return np.array([["", "naïve"], ["a\0b", "z"]], "T")
    shape = (1, dtype.block_size) if dtype.block_size > 1 else (3,)
    data = (np.arange(dtype.nbytes(shape)) % (2 if dtype is DType.BOOL else 61)).astype(np.uint8)
    return PackedTensor(dtype, shape, data) if dtype.is_packed else data.view(dtype.numpy)


def _attribute_node():
    sparse = fbmodel.SparseTensor(np.array([1.5], "f4"), np.array([2]), (2, 2))
    empty = fbmodel.Graph([], [], name="empty")
    one_of_each = {
        AttributeKind.FLOAT: 0.25,
        AttributeKind.INT: -(2**63),
        AttributeKind.STRING: b"\xff\0",
        AttributeKind.TENSOR: np.array([7], "i2"),
        AttributeKind.GRAPH: empty,
        AttributeKind.SPARSE_TENSOR: sparse,
        AttributeKind.TYPE: fbmodel.MapType(DType.INT64, fbmodel.SequenceType(TensorType("float32"))),
    }
    attributes = {kind.name.lower(): Attribute(kind, value) for kind, value in one_of_each.items()}
    for kind, value in one_of_each.items():
        attributes[kind.name.lower() + "s"] = Attribute(AttributeKind[kind.name + "S"], (value,))
    labels = ("test.ops", "all", "doc", "Net::", "net.py:3", "v2", True, b"J\x06\n\x01k\x12\x01v")
    return fbmodel.Node("Everything", ("x", None), (None, "unused"), attributes, *labels), sparse


def full_model(dtypes=(DType.INT4, DType.STRING, DType.BFLOAT16, DType.Q4_0)):
    """Every feature of the format. `forward` gives 4 * x * scale if `flag` is set, else -4 * x * scale."""
    shared = linear(np.eye(2, dtype="f4") * 2, optimize=False)
    root = parent("__torch__.Net", first=shared, second=shared)
    root.add_attribute("mask", np.array([True, False]), persistent=False)
    root.add_attribute("config", {"sizes": [1, 2.5, None], "name": "net"})
    root.add_attribute("long", "x" * 1030)
    alpha = {"alpha": Attribute(AttributeKind.FLOAT, None, "slope")}
    leaky = fbmodel.Graph([Value("a")], [Value("b")], [fbmodel.Node("LeakyRelu", ("a",), ("b",), alpha)])
    defaults = {"slope": Attribute(AttributeKind.FLOAT, 1.0)}
    function = fbmodel.Function(
        "leaky", leaky, parameters=("other",), defaults=defaults, opset_imports=(("", 21),)
    )

    x, flag = (
        Value("x", TensorType("float32", ("n", 2)), doc_string="rows"),
        Value("flag", TensorType("bool", ())),
    )

    def call(op_type, source, target, **attributes):
        named = {name: Attribute(AttributeKind.STRING, value) for name, value in attributes.items()}
        return fbmodel.Node(op_type, (source,), (target,), named, "ai.fbmodel")

    def branch(name, sign):
        product = fbmodel.Node("Mul", ("scaled", "sign"), (name,))
        constant = fbmodel.Initializer("sign", np.array(sign, "f4"))
        graph = fbmodel.Graph([], [Value(name, x.type)], [product], initializers=[constant], name=name)
        return Attribute(AttributeKind.GRAPH, graph)

    root.add_parameter("scale", np.array([1, 10], "f4"))
    nodes = [
        call("CallMethod", "x", "once", module="first", method="forward"),
        call("CallMethod", "once", "twice", module="second", method="forward"),
        call("CallFunction", "twice", "same", function="leaky"),
        fbmodel.Node("Mul", ("same", "scale"), ("scaled",)),
        fbmodel.Node(
            "If", ("flag",), ("y",), {"then_branch": branch("up", 1), "else_branch": branch("down", -1)}
        ),
    ]
    forward = fbmodel.Graph(
        [x, flag],
        [Value("y", x.type, id=40)],
        nodes,
        initializers=[fbmodel.Initializer("scale", slot="scale")],
        value_info=[Value("scaled", TensorType("float32", (None, 2)))],
        name="main",
        doc_string="The entry point.",
    )
    root.add_method("forward", fbmodel.Method(forward, {"flag": True}, {"result": ("y",)}))

    node, sparse = _attribute_node()
    types = (
        fbmodel.OptionalType(TensorType("int8", (1,), sparse=True)),
        fbmodel.OpaqueType("test", "handle"),
    )
    inputs = [Value("x"), *(Value(f"in{index}", of) for index, of in enumerate(types))]
    root.add_method(
        "other", fbmodel.Graph(inputs, [], [node], initializers=[fbmodel.Initializer("s", sparse)])
    )

    tensors = {str(dtype): tensor_of(dtype) for dtype in dtypes}
    tensors |= {"tied": root["scale"], "empty": np.zeros((0, 3), "u1"), "scalar": np.array(3.0)}
    metadata = {"rev": 3, "raw": b"\0\xff", "half": np.float16(1.5), "nan": float("nan")}
    metadata |= {"array": np.array([[1, 2]], ml_dtypes.bfloat16)}
    return fbmodel.Model(
        tensors,
        module=root,
        functions=[function],
        opset_imports={"": 21, "test.ops": 1},
        metadata=metadata,
        assets={"tokenizer.json": b"{}"},
        info=fbmodel.ModelInfo("tests", "1", "test", -5, "A model.", 10, False, b"\xd2\x01\x03\n\x01c"),
    )


def plain(model):
    """Everything in a model as nested lists, ties and shared modules included."""
    numbers = {}

    def number(key, keep):
        return numbers.setdefault(key, (len(numbers), keep))[0]

    def form(value):
        if is_tensor(value):
            return ["tensor", str(info_of(value)), stored_bytes(value).tobytes().hex()]
        if isinstance(value, Module):
            contents = [
                [
                    name,
                    str(c.entity_type),
                    c.persistent,
                    form(c.value) if _is_structure(c) else _literal(c.value),
                ]
                for name, c in value.contents.items()
            ]
            return [number(value, value), value.class_name, value.optimize, contents]
        if isinstance(value, fbmodel.Method):
            return [form(value.graph), _literal([dict(value.defaults), value.output_structure])]
        if isinstance(value, fbmodel.Graph):
            parts = (
                "name",
                "doc_string",
                "onnx_extra",
                "inputs",
                "outputs",
                "nodes",
                "initializers",
                "value_info",
            )
            return [form(getattr(value, part)) for part in parts]
        if isinstance(value, dict):
            return [[key, form(item)] for key, item in value.items()]
        return [form(item) for item in value] if isinstance(value, tuple | list) else repr(value)

    return {
        "tensors": [[name, number(identity_of(t), t), form(t)] for name, t in model.tensors.entries()],
        "module": form(model.module),
        "functions": form(model.functions),
        "opsets": form(dict(model.opset_imports)),
        "info": form(model.info),
        "metadata": [[key, _literal(value)] for key, value in model.metadata.items()],
        "assets": form(dict(model.assets)),
    }


def _is_structure(content):
    return content.entity_type is not fbmodel.EntityType.ATTRIBUTE or is_tensor(content.value)


def _literal(value):
    return encode_literal(value).decode()


def saved(model, **options):
    file = io.BytesIO()
    fbmodel.save(model, file, **options)
    return file.getvalue()
