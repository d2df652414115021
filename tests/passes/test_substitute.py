import numpy as np
import pytest

import fbmodel
from fbmodel import GraphBuilder, Module, ValidationError
from fbmodel.passes import substitute_calls
from tests.models import blocks_model, chain, full_model, linear, parent, saved
from tests.support import optional

EYE = np.eye(2, dtype="f4")
INTERPOLATE = "torch.nn.functional.interpolate"


def run(model, **inputs):
    optional("onnxruntime")
    return fbmodel.load(saved(model)).graph_compile().run(inputs)


def scopes(module, method="forward"):
    return [
        node.scope
        for node in substitute_calls(fbmodel.Model(module=module), method).module[method].graph.nodes
    ]


def test_calls_are_inlined_with_scopes_and_full_slot_paths():
    model = blocks_model()
    graph = substitute_calls(model).graph
    assert [(node.op_type, node.scope) for node in graph.nodes] == [
        ("MatMul", "Net::/Block::blocks.0/Conv2d::conv"),
        ("MatMul", "Net::/Block::blocks.1/Conv2d::conv"),
    ]
    assert [bound.slot for bound in graph.initializers] == ["blocks.0.conv.weight", "blocks.1.conv.weight"]
    assert graph.outputs == model.graph.outputs
    assert model.graph.nodes[0].op_type == "CallMethod"
    assert scopes(model.module, "blocks.1.forward") == ["Block::blocks.1/Conv2d::conv"]


def test_nested_lists_name_their_children_and_other_modules_do_not():
    grid = parent("torch.nn.ModuleList", **{"1": parent("ModuleList", **{"0": linear(EYE)})})
    net = parent("Net", grid=grid, group=parent("Group", inner=linear(EYE)))
    assert scopes(chain(net, "grid.1.0", "group.inner")) == ["Net::/Linear::grid.1.0", "Net::/Linear::inner"]


def test_class_names_are_cleaned():
    net = parent("__torch__.pkg.___torch_mangle_12.Net", a=linear(EYE, ""))
    assert scopes(chain(net, "a")) == ["pkg.Net::/UNKNOWN_CLASS::a"]


@pytest.mark.parametrize(("method", "scope"), [("helper", "Net::"), ("forward@1", "Net::/Linear::a")])
def test_only_a_forward_pushes_a_scope(method, scope):
    child = linear(EYE)
    child.add_method(method, child["forward"])
    g = GraphBuilder(parent("Net", a=child))
    g.output(g.call("a", g.input("x", "float32"), method=method))
    assert scopes(g.model().module) == [scope]


def test_calls_inside_nested_graphs_are_inlined_and_names_stay_unique():
    g = GraphBuilder(parent("Net", double=linear(EYE * 2)))
    x, flag = g.input("x", "float32", [1, 2]), g.input("flag", "bool", [])
    once, twice = g.subgraph(), g.subgraph()
    once.output(once.call("double", x))
    twice.output(twice.call("double", twice.call("double", x)))
    g.output(g.call("double", g.If(flag, then_branch=once, else_branch=twice)), "y")
    flat = substitute_calls(g.model())
    nodes = [node for graph in flat.graph.walk() for node in graph.nodes]
    assert sorted(node.op_type for node in nodes) == ["If"] + ["MatMul"] * 4
    assert len({node.outputs for node in nodes}) == 5
    assert [run(flat, x=[[1, 2]], flag=flag)["y"].tolist() for flag in (True, False)] == [[[4, 8]], [[8, 16]]]


def test_a_method_may_return_its_argument_a_weight_or_one_value_twice_and_have_defaults():
    inner = GraphBuilder()
    a, factor = inner.input("a", "float32"), inner.input("factor", "float32")
    product, weight = inner.Mul(a, factor), inner.parameter("w", np.array([7], "f4"))
    graph = inner.graph().replace(outputs=[v._replace(id=None) for v in (a, weight, product, product)])
    inner.module.add_method("forward", fbmodel.Method(graph, {"factor": 3}))
    g = GraphBuilder(parent("Net", inner=inner.module))
    for result, name in zip(g.call("inner", g.input("x", "float32", [1]), outputs=4), "abcd", strict=True):
        g.output(result, name)
    assert {k: v.tolist() for k, v in run(g.model(), x=[2]).items()} == {
        "a": [2],
        "b": [7],
        "c": [6],
        "d": [6],
    }


def test_a_function_takes_attributes_from_its_call_or_its_defaults():
    g = GraphBuilder()
    x = g.input("x", "float32", [1])
    g.output(g.call_function("leaky", x), "default")
    g.output(g.call_function("leaky", x, slope=0.5), "given")
    results = run(g.model(functions=full_model().functions), x=[-4])
    assert (results["default"].tolist(), results["given"].tolist()) == ([-4], [-2])


def test_the_table_replaces_a_function_instead_of_inlining_it():
    graph = substitute_calls(full_model(), substitutions={"leaky": "Relu"}).graph
    assert [node.op_type for node in graph.nodes] == ["MatMul", "MatMul", "Relu", "Mul", "If"]

    def custom(call):
        return call._replace(op_type="Gelu", domain="test.ops")

    assert substitute_calls(full_model(), substitutions={"leaky": custom}).graph.nodes[2].domain == "test.ops"


def interpolating(size=None, scale=None, **options):
    g = GraphBuilder()
    g.output(g.call_function(INTERPOLATE, g.input("x", "float32"), size, scale, **options), "y")
    return g.model()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5, 6), {"mode": "nearest"}),
        ((5, 6), {"mode": "nearest-exact"}),
        ((5,), {"mode": "linear"}),
        ((5, 6), {"mode": "bilinear", "align_corners": True}),
        ((5, 6), {"mode": "bilinear", "antialias": True}),
        ((5, 6), {"mode": "bicubic"}),
        ((5, 6), {"mode": "bicubic", "antialias": True}),
        ((5, 6, 4), {"mode": "trilinear"}),
    ],
    ids=str,
)
def test_interpolate_becomes_a_resize_that_matches_pytorch(shape, options):
    torch = optional("torch")
    x = np.random.default_rng(0).normal(size=(1, 2, *shape)).astype("f4")
    size, scale = [8, 4, 7][: len(shape)], [2.0] * len(shape)
    for ours, theirs in (({"size": size}, {"size": size}), ({"scale": scale}, {"scale_factor": scale})):
        model = interpolating(**ours, **options)
        assert [node.op_type for node in substitute_calls(model).graph.nodes] == ["Resize"]
        expected = torch.nn.functional.interpolate(torch.from_numpy(x), **theirs, **options)
        np.testing.assert_allclose(run(model, x=x)["y"], expected, atol=1e-5)


def test_what_cannot_be_substituted_is_refused():
    with pytest.raises(ValidationError, match=r"CallFunction.*at .*test_substitute\.py.*no mode 'area'"):
        substitute_calls(interpolating([2, 2], mode="area"))
    with pytest.raises(ValidationError, match="neither a function of the model nor substituted"):
        substitute_calls(interpolating([2, 2]), substitutions={INTERPOLATE: None})


def test_recursion_is_refused_with_the_call_chain():
    module = Module("Loop")
    for name, callee in (("forward", "ping"), ("ping", "pong"), ("pong", "ping")):
        g = GraphBuilder(module)
        g.call("", method=callee, outputs=0)
        module.add_method(name, g.graph())
    with pytest.raises(ValidationError, match=r"Loop\.forward -> Loop\.ping -> Loop\.pong -> Loop\.ping"):
        substitute_calls(fbmodel.Model(module=module))


def test_runaway_expansion_is_refused_with_the_call_chain():
    module = linear(EYE)
    for _ in range(40):
        module = chain(parent("Twice", child=module), "child", "child")
    with pytest.raises(fbmodel.LimitError, match=r"Twice\.forward -> Twice\.forward.*max_nodes"):
        substitute_calls(fbmodel.Model(module=module))
