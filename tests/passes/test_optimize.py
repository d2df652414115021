import numpy as np
import pytest

import fbmodel
from fbmodel import GraphBuilder, Module
from fbmodel.passes import optimize_for_inference, prune, substitute_calls
from tests.models import blocks_model, chain, full_model, parent, saved
from tests.support import optional

optional("onnxruntime")


def operators(graph):
    return [node.op_type for nested in graph.walk() for node in nested.nodes]


def wasteful(optimize=True):
    """y = x * -w * (1 + 2), by a long way round."""
    g = GraphBuilder(Module("Wasteful", optimize=optimize))
    x = g.input("x", "float32", ["n", 2])
    g.Exp(x)
    weight = g.Neg(g.parameter("w", np.array([1, 2], "f4")))
    three = g.Add(g.Constant(value_float=1.0), g.Identity(2.0))
    g.output(g.Identity(g.Mul(g.Dropout(g.Mul(g.Identity(x), weight), 0.5, False), three)), "y")
    return g.model()


def test_waste_goes_and_weights_names_and_outputs_stay():
    loaded = fbmodel.load(saved(wasteful(), optimize_for_inference=True))
    assert operators(loaded.graph) == ["Neg", "Mul", "Mul"]
    assert list(loaded.tensors) == ["w"]
    assert loaded.graph.outputs == wasteful().graph.outputs
    assert loaded.graph_compile().run({"x": [[1, 1]]})["y"].tolist() == [[-3, -6]]


def test_what_may_matter_stays():
    g = GraphBuilder()
    x, training = g.input("x", "float32", [2]), g.input("training", "bool", [])
    kept, mask = g.Dropout(x, outputs=2)
    results = [kept, mask, g.Dropout(x, 0.5, True), g.Dropout(x, 0.5, training), g.Identity(x)]
    results += [g.Abs(g.RandomNormal(shape=[2])), g.Abs(g.ConstantOfShape([1000, 1000]))]
    results += [g.Identity(g.Cast(g.Cast([1.0], to=17), to=1))]
    for result in results:
        g.output(result)
    assert operators(optimize_for_inference(g.model()).graph) == operators(g.graph())[:-1]


def test_nested_graphs_are_optimized_too():
    g = GraphBuilder()
    x, two = g.input("x", "float32", [1]), g.constant([2.0])
    yes, no = g.subgraph(), g.subgraph()
    yes.output(yes.Mul(yes.Identity(x), yes.Neg(two)))
    no.output(x)
    g.output(g.If(g.input("flag", "bool", []), then_branch=yes, else_branch=no), "y")
    loaded = fbmodel.load(saved(optimize_for_inference(g.model())))
    assert operators(loaded.graph) == ["If", "Mul", "Identity"]
    run = loaded.graph_compile().run
    assert [run({"x": [3], "flag": flag})["y"].tolist() for flag in (True, False)] == [[-6], [3]]


@pytest.mark.parametrize("inline_first", [False, True])
def test_a_module_that_opts_out_is_left_alone_with_its_children(inline_first):
    guarded = chain(parent("Guarded", child=wasteful().module), "child")
    guarded.optimize = False
    model = fbmodel.Model(module=chain(parent("Net", kept=guarded, free=wasteful().module), "kept", "free"))
    if inline_first:
        model = fbmodel.load(saved(substitute_calls(model))).model
    flat = substitute_calls(optimize_for_inference(model)).graph
    assert operators(flat) == [*operators(wasteful().graph), "Neg", "Mul", "Mul"]


def test_pruning_can_select_an_inner_value_or_a_submodule():
    inner = fbmodel.load(saved(prune(full_model(), ["twice"])))
    assert list(inner.tensors) == ["first.weight", "second.weight"]
    assert inner.graph_compile().run({"x": [[1, 2]]})["twice"].tolist() == [[4, 8]]
    assert list(prune(blocks_model(), method="blocks.1.forward").tensors) == ["blocks.1.conv.weight"]
