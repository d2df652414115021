import numpy as np
import pytest

import fbmodel
from fbmodel import Attribute, AttributeKind, Graph, GraphBuilder, Initializer, Node, ValidationError, Value
from tests.models import linear, parent, saved
from tests.support import optional


def graph(*nodes, **options):
    return Graph([Value("x", fbmodel.TensorType("float32"))], [Value("y")], nodes, **options)


def neg(source, target):
    return Node("Neg", (source,), (target,))


def holding(nested, target):
    return Node("If", ("x",), (target,), {"then_branch": Attribute(AttributeKind.GRAPH, nested)})


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (graph(neg("nope", "y")), "reads 'nope', which nothing defines"),
        (graph(neg("x", "z")), "returns 'y', which nothing defines"),
        (graph(neg("x", "y"), neg("x", "y")), "defines 'y' a second time"),
        (graph(neg("x", "x")), "defines 'x' a second time"),
        (graph(neg("a", "y"), neg("y", "a")), "cycle of 2 nodes"),
        (graph(holding(Graph([], [Value("z")], [neg("y", "z")]), "y")), "cycle of 1 nodes"),
        (graph(holding(Graph([], [Value("z")], [neg("x", "z")]), "a"), neg("z", "y")), "reads 'z'"),
        (graph(neg("w", "y"), initializers=[Initializer("w", slot="w")]), "slot 'w', which holds no tensor"),
        (graph(neg("w", "y"), initializers=[Initializer("w")]), "one of a tensor and a slot"),
        (graph(Node("Neg", ("x",), ("y",), {"axis": 1})), "not an Attribute"),
        (graph(Node("Neg", ("x",), ("y",), domain="ai.fbmodel")), "not one of fbmodel's operators"),
        (graph(neg("x", ""), neg("x", "y")), "empty name"),
        (Graph([Value("x"), Value("z")], [Value("x", id=5), Value("z", id=5)]), "one id"),
    ],
    ids=range(13),
)
def test_a_malformed_graph_is_refused_before_it_is_dumped(bad, message):
    with pytest.raises(ValidationError, match=message):
        saved(bad)


def test_nodes_out_of_order_are_accepted_as_the_engine_accepts_them():
    optional("onnxruntime")
    loaded = fbmodel.load(saved(graph(neg("a", "y"), neg("x", "a")), optimize_for_inference=True))
    assert loaded.graph_compile().run({"x": [2]})["y"].tolist() == [2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, x: g.call("child", x, x), "passes 2 arguments, and forward takes 1"),
        (lambda g, x: g.call("child"), "passes nothing for 'x'"),
        (lambda g, x: g.call("child", x, outputs=2), "expects 2 results, and forward gives 1"),
        (lambda g, x: g.call("child", x, method="back"), r"methods of child are \['forward'\]"),
        (lambda g, x: g.call("child.weight", x), "not a submodule"),
    ],
)
def test_a_bad_call_is_refused(call, message):
    g = GraphBuilder(parent("Net", child=linear(np.eye(2, dtype="f4"))))
    call(g, g.input("x", "float32"))
    with pytest.raises(ValidationError, match=message):
        fbmodel.passes.validate(g.model())


def with_operator(op_type, domain, **opsets):
    inner = GraphBuilder(fbmodel.Module("Inner"))
    inner.output(inner.Relu(inner.op(op_type, inner.Abs(inner.input("x", "float32")), domain=domain)))
    inner.module.add_method("forward", inner.graph())
    g = GraphBuilder(parent("Net", inner=inner.module))
    g.output(g.call("inner", g.input("x", "float32", [1])), "y", "float32", [1])
    return fbmodel.load(saved(g.model(opset_imports=opsets)))


@pytest.mark.parametrize(
    ("op_type", "domain", "reason"),
    [
        ("PythonOp", "prim", "Python operator"),
        ("CppOp", "", "native operator"),
        ("expand", "aten", "left untranslated"),
        ("aten::expand", "", "left untranslated"),
        ("PackPadded", "prim", "packed sequences"),
        ("PadPacked", "", "packed sequences"),
        ("Fancy", "unimported", "does not import the domain"),
    ],
)
def test_export_and_compile_refuse_what_onnx_cannot_express(op_type, domain, reason):
    optional("onnxruntime")
    loaded = with_operator(op_type, domain, aten=1)
    for use in (fbmodel.export_onnx, fbmodel.LoadResult.graph_compile):
        with pytest.raises(ValidationError, match=reason) as raised:
            use(loaded)
        headline, before, marked, after = str(raised.value).splitlines()
        assert f"{op_type} in Net::/Inner::inner at " in headline
        assert "test_validation.py:" in headline
        assert ("Abs" in before, marked[:3], "Relu" in after) == (True, "-->", True)


def test_an_imported_custom_domain_passes_through():
    optional("onnx")
    assert fbmodel.export_onnx(with_operator("Fancy", "custom", custom=1)).graph.node[1].domain == "custom"
