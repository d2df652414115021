import copy
import inspect
import pickle

import numpy as np
import pytest

import fbmodel
from fbmodel import AttributeKind, GraphBuilder, ValidationError
from tests.models import saved
from tests.support import ROOT


def test_a_graph_reads_well_and_knows_the_line_of_each_node(monkeypatch):
    monkeypatch.chdir(ROOT)
    g = GraphBuilder()
    x = g.input("x", "float32", ["n", 2])
    line = inspect.currentframe().f_lineno + 1
    clipped = g.Clip(g.Mul(x, g.parameter("w", np.ones(2, "f4"))), None, 6.0, name="clip")
    g.output(clipped, "y")
    assert str(fbmodel.load(saved(g.model())).graph).splitlines() == [
        "graph main(%x: float32[n, 2]):",
        "  %w = self.w",
        "  %constant = <float32[]>",
        f"  %mul = Mul(%x, %w)  # tests/ir/test_builder.py:{line}",
        f"  %y = Clip(%mul, _, %constant)  # clip tests/ir/test_builder.py:{line}",
        "  return %y",
    ]


def test_a_source_outside_the_working_folder_is_only_a_file_name(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    g = GraphBuilder()
    g.Relu(g.input("x", "float32"))
    assert g.graph().nodes[0].source_location.startswith("test_builder.py:")


def test_attribute_kinds_are_inferred():
    g = GraphBuilder()
    g.Op(i=True, f=0.1, s="a", t=np.zeros(1), ints=[], floats=[1, 0.5], strings=["a"], g=g.subgraph())
    kinds = [attribute.kind.name for attribute in g.graph().nodes[0].attributes.values()]
    assert kinds == ["INT", "FLOAT", "STRING", "TENSOR", "INTS", "FLOATS", "STRINGS", "GRAPH"]
    assert g.graph().nodes[0].attributes["floats"] == fbmodel.Attribute(AttributeKind.FLOATS, (1.0, 0.5))
    with pytest.raises(ValidationError, match="of one kind"):
        g.Op(mixed=[1, "a"])


def test_an_input_or_a_repeated_value_can_be_an_output():
    g = GraphBuilder()
    x = g.input("x", "float32", [1])
    y = g.Neg(x)
    declared = [g.output(x, "same"), g.output(y, "a"), g.output(y, "b")]
    loaded = fbmodel.load(saved(g.model()))
    assert loaded.output_var_list == declared
    assert loaded.output_var_map_id[y.id].name == "a"
    with pytest.raises(ValidationError, match="already has a value named 'x'"):
        g.input("x", "int8")


def test_a_declared_output_can_feed_later_nodes():
    g = GraphBuilder()
    first = g.output(g.Neg(g.input("x", "float32", [1])), "first")
    g.output(g.Relu(first), "second")
    g.output(first, "third")
    graph = fbmodel.load(saved(g.model())).graph
    assert [node.inputs for node in graph.nodes] == [("x",), ("first",), ("first",)]


def test_graphs_cannot_be_changed_but_can_be_copied():
    g = GraphBuilder()
    g.output(g.Elu(g.input("x", "float32"), alpha=2.0))
    graph = fbmodel.load(saved(g.model())).graph
    with pytest.raises(AttributeError, match="replace"):
        graph.name = "other"
    with pytest.raises(TypeError, match="_replace"):
        graph.nodes[0].attributes["alpha"] = 1
    assert copy.deepcopy(graph).nodes == pickle.loads(pickle.dumps(graph)).nodes == graph.nodes
