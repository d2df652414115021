"""The engine's model is written without onnx, and must be the message that onnx would have made."""

import warnings

import numpy as np
import pytest

import fbmodel
from fbmodel import Attribute, AttributeKind, DType, Graph, Initializer, Node, TensorType, Value
from fbmodel.interop import onnx_required
from fbmodel.interop.external import is_large
from fbmodel.interop.for_engine import for_engine
from fbmodel.ir.model import find_method
from fbmodel.ir.tensors import as_tensor, info_of
from fbmodel.passes.flatten import flat_model
from fbmodel.passes.substitute import inlined_graph
from tests.models import blocks_model, full_model, tensor_of
from tests.support import optional

onnx = optional("onnx")

from fbmodel.interop.onnx_tensors import mark_external  # noqa: E402
from fbmodel.interop.to_onnx import ProtoWriter  # noqa: E402

OPSETS = {"": 21}


class WithoutExtras(ProtoWriter):
    def _start(self, proto, extra, of):
        pass


def drop_labels(message):
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for inner in value if field.is_repeated else [value]:
                drop_labels(inner)


def assert_same(graph, opsets=OPSETS, info=None, functions=(), is_external=is_large):
    weights = []

    def place(proto, tensor, bound):
        if not any(bound is own for own in graph.initializers) or not is_external(tensor):
            return False
        mark_external(proto, str(len(weights)), 0, info_of(tensor).nbytes)
        weights.append(tensor)
        return True

    expected = WithoutExtras(place).model(graph, opsets, info, functions)
    drop_labels(expected)
    written = for_engine(graph, opsets, info, functions, is_external=is_external)
    # As bytes, so that NaNs are equal, and an unset field differs from a default.
    assert onnx.load_from_string(written.graph).SerializeToString() == expected.SerializeToString()
    assert list(map(id, written.weights)) == list(map(id, weights))


def assert_same_method(model, method="forward", **options):
    flat = flat_model(model, method, inlined_graph(model, method))
    assert_same(flat.graph, flat.opsets, model.info, flat.functions, **options)


def holding(kind, value):
    return Graph([], [], [Node("Op", (), (), {"a": Attribute(AttributeKind[kind], value)})])


def test_every_node_case():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in cases:
        assert_same_method(fbmodel.load(case.model.SerializeToString()).model)
    assert len(cases) >= 2228


@pytest.mark.parametrize("is_external", [is_large, lambda tensor: True])
def test_the_rich_models(is_external):
    assert_same_method(blocks_model(), is_external=is_external)
    for method in ("forward", "other"):
        assert_same_method(full_model(), method, is_external=is_external)


def test_functions():
    model = full_model()
    other = find_method(model, "other")[2].graph
    other = other.replace(
        outputs=[Value("unused")],
        initializers=[*other.initializers, Initializer("w", np.zeros(1024, "f4"))],
        value_info=[Value("w", TensorType("float32"))],
    )
    functions = [*model.functions, fbmodel.Function("f", other, "local", "v2")]
    assert_same(Graph([], []), model.opset_imports, None, functions)


@pytest.mark.parametrize("is_external", [is_large, lambda tensor: True])
def test_every_dtype_and_layout(is_external):
    tensors = [as_tensor(tensor_of(dtype)) for dtype in DType if dtype.onnx]
    tensors += [np.zeros((0, 300), "u1"), np.array(3.0), np.arange(6, dtype=">i4").reshape(2, 3).T]
    tensors += [fbmodel.LazyTensor("float32", (2,), lambda: np.ones(2, "f4"))]
    bound = [Initializer(f"t{position}", tensor) for position, tensor in enumerate(tensors)]
    assert_same(Graph([], [], initializers=bound), is_external=is_external)


def test_only_the_main_graphs_weights_are_external():
    inner = Graph([], [], initializers=[Initializer("inner", np.zeros(1024, "f4"))])
    graph = holding("GRAPH", inner).replace(initializers=[Initializer("outer", np.ones(1024, "f4"))])
    assert_same(graph)
    assert len(for_engine(graph, OPSETS, is_external=is_large).weights) == 1
    assert not for_engine(graph, OPSETS).weights


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("INTS", (0, 127, 128, 16383, 16384, -1, 2**63 - 1, -(2**63), np.int32(5))),
        ("FLOATS", (0.1, -0.0, 1e300, -1e300, 1e-300, float("nan"), float("inf"), 2, np.float16(1.5))),
        ("STRINGS", ("", "naïve", b"\xff", *("x" * size for size in (127, 128, 20_000)))),
        *((kind, ()) for kind in ("INTS", "FLOATS", "STRINGS", "TENSORS", "GRAPHS", "TYPES")),
        *[("INT", 0), ("FLOAT", 0.0), ("STRING", ""), ("TYPE", None)],
        ("TYPES", (None, TensorType(None), TensorType("bool", ()), TensorType("int8", (0, -1, "", None)))),
        ("TYPES", (fbmodel.SequenceType(None), fbmodel.OptionalType(None), fbmodel.MapType(None, None))),
        ("TYPE", fbmodel.OpaqueType("", "")),
    ],
)
def test_values_at_the_edges(kind, value):
    assert_same(holding(kind, value))


@pytest.mark.parametrize(
    "graph",
    [
        *(holding("INT", value) for value in (2**63, -(2**63) - 1, 1.5, "1", None)),
        *(holding("FLOAT", value) for value in ("1", None)),
        *(holding("STRING", value) for value in (5, None, "\ud800")),
        holding("INTS", 5),
        holding("TENSOR", tensor_of(DType.Q4_0)),
        Graph([Value("\ud800")], []),
        Graph([Value("x", TensorType("float32", (2**63,)))], []),
        Graph([Value("x", TensorType(DType.Q4_0))], []),
        Graph([], [], [Node("Relu", (5,), ("y",))]),
    ],
)
def test_what_onnx_cannot_hold_is_refused(graph):
    for write in (ProtoWriter().model, for_engine):
        with pytest.raises(fbmodel.ValidationError, match="ONNX"):
            write(graph, OPSETS)


def test_a_message_that_is_too_long_is_refused(monkeypatch):
    monkeypatch.setattr("fbmodel.interop.for_engine._MAX_MESSAGE_BYTES", 1000)
    with pytest.raises(fbmodel.ValidationError, match="2 GiB"):
        for_engine(holding("TENSOR", np.zeros(1000, "u1")), OPSETS)


def test_the_ir_version_is_onnxs_choice():
    newest = {domain: max(versions) for domain, versions in onnx_required.IR_VERSIONS.items()}
    for domain in {"", "local", *(domain for domain, _ in onnx.helper.OP_SET_ID_VERSION_MAP)}:
        for version in range(1, newest.get(domain, 3) + 1):
            assert_same(Graph([], []), {domain: version})
    assert_same(Graph([], []), {"": 19, "ai.onnx.ml": 5})
    assert_same(Graph([], []), {})


def test_a_direct_compile_and_folding_need_no_onnx(python):
    printed = python("""
        import sys
        sys.modules["onnx"] = sys.modules["google.protobuf"] = None
        import numpy as np, fbmodel, tests.models

        x = np.ones((1, 2), "f4")
        print(fbmodel.compile(tests.models.blocks_model()).run({"x": x})["y"])
        g = fbmodel.GraphBuilder()
        g.output(g.Add(g.input("x", "float32", [1, 2]), g.Neg(x)))
        folded = fbmodel.passes.optimize_for_inference(g.model())
        print([node.op_type for node in folded.module["forward"].graph.nodes])
    """)
    assert printed.splitlines() == ["[[6. 6.]]", "['Add']"]
