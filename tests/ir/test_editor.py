"""The editor that all passes share."""

import numpy as np

import fbmodel
from fbmodel.ir.editor import GraphEditor, all_nodes, reader_counts, remove_dead_nodes


def branching():
    g = fbmodel.GraphBuilder()
    x, branch = g.input("x", "float32", [2]), g.subgraph()
    branch.output(branch.Neg(x))
    g.Neg(x)
    g.output(g.If(g.input("flag", "bool", []), then_branch=branch, else_branch=branch), "y")
    return g.graph()


def test_a_rule_replaces_nodes_under_names_that_no_scope_has_and_leaves_the_old_graph():
    graph = branching()
    editor, before = GraphEditor(graph), str(graph)

    def as_product(node):
        if node.op_type != "Neg":
            return node
        editor.add("Mul", editor.add("Neg", node.inputs[0]), editor.constant(np.ones(2, "f4"), "ones"))
        return editor.newest_as(node.outputs)

    edited = editor.rewrite(as_product, nested=True)
    assert [node.op_type for node in all_nodes(edited)] == ["Neg", "Mul", "If", *["Neg", "Mul"] * 2]
    added = [node.outputs[0] for node in all_nodes(edited) if node.op_type == "Neg"]
    assert added == ["neg_4", "neg_2", "neg_3"]
    assert edited.nodes[0].source_location == graph.nodes[0].source_location != ""
    assert ([bound.name for bound in edited.initializers], str(graph)) == (["constant"], before)


def test_a_rule_drops_nodes_and_by_default_stays_out_of_subgraphs():
    edited = GraphEditor(branching()).rewrite(lambda node: None if node.op_type == "Neg" else node)
    assert [node.op_type for node in all_nodes(edited)] == ["If", "Neg", "Neg"]


def test_only_an_editor_that_merges_makes_a_node_once_and_numbers_are_always_shared():
    for merges, count in ((True, 2), (False, 3)):
        editor = GraphEditor(branching(), merges=merges)
        results = {editor.add("Gather", "x", (0,), axis=axis) for axis in (0, 0, -1)}
        assert (len(results), len(editor.nodes), len(editor.initializers)) == (count, count, 1)


def test_readers_in_subgraphs_count():
    graph = branching()
    assert (reader_counts(graph)["x"], reader_counts(remove_dead_nodes(graph))["x"]) == (3, 2)
