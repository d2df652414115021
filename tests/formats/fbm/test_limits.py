import numpy as np
import pytest

import fbmodel
from fbmodel import Attribute, AttributeKind, Graph, LimitError, Limits, Module, Node
from fbmodel.formats.fbm.layout_generated import SlotKind
from tests.hostile import Crafted
from tests.models import full_model, parent, saved

CAPPED = """
    import resource, sys, fbmodel
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + (200 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
    try:
        m = fbmodel.load("bomb")
        list(m.module.named_slots()), str(m.graph), fbmodel.passes.substitute_calls(m.model)
    except fbmodel.LimitError as error:
        print(error)
"""


def nested_graphs(depth):
    graph = Graph([], [])
    for _ in range(depth):
        graph = Graph([], [], [Node("If", (), (), {"body": Attribute(AttributeKind.GRAPH, graph)})])
    return graph


def module_tower(depth, width=1):
    module = Module()
    for _ in range(depth):
        module = parent("Level", **{f"child{n}": module for n in range(width)})
    return module


def nested(wrap, value, depth=100):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("limit", ["index_bytes", "tensors", "nodes", "modules", "rank", "depth"])
def test_each_limit_can_be_lowered(limit):
    with pytest.raises(LimitError, match=f"max_{limit}=1"):
        fbmodel.verify(saved(full_model()), limits=Limits(**{f"max_{limit}": 1}))


@pytest.mark.parametrize(
    ("model", "limit"),
    [
        ({"a": np.zeros((1,) * 33)}, "max_rank"),
        (Graph([fbmodel.Value("x", fbmodel.TensorType("int8", (1,) * 33))], []), "max_rank"),
        (Graph([fbmodel.Value("x", nested(fbmodel.SequenceType, None))], []), "max_depth"),
        (nested_graphs(2000), "max_depth"),
        (module_tower(100), "max_depth"),
        (module_tower(30, width=2), "max_modules"),
        (fbmodel.Model(metadata={"deep": nested(lambda value: [value], 0)}), "max_depth"),
        (Graph([], [], [Node("Op", (), (), doc_string="x" * (1 << 20))] * 1100), "max_index_bytes"),
    ],
    ids=range(8),
)
def test_the_writer_refuses_what_the_default_reader_would(model, limit):
    with pytest.raises(LimitError, match=limit):
        saved(model)


def test_what_is_just_within_the_limits_loads():
    for model in (nested_graphs(63), module_tower(63), {"a": np.zeros((1,) * 32)}):
        assert saved(fbmodel.load(saved(model), verify=True)) == saved(model)
        fbmodel.verify(saved(model))


def shared_subtrees():
    module = Module()
    for _ in range(40):
        module = parent("Level", a=module, b=Module())
    crafted = Crafted(saved(module))
    slots = crafted["slots"]
    assert (slots["kind"] == SlotKind.MODULE).all()
    slots["target"][1::2] = slots["target"][::2]
    return crafted.sealed()


def repeated_long_string():
    nodes = [Node("Op", (), (), doc_string="x" * (1 << 20)), *[Node("Op", (), ())] * 50_000]
    crafted = Crafted(saved(Graph([], [], nodes)))
    crafted["nodes"]["doc_string"] = crafted["nodes"]["doc_string"][0]
    return crafted.sealed()


def doubling_calls():
    module = Module()
    for level in range(40, -1, -1):
        g = fbmodel.GraphBuilder(module)
        for _ in range(2 * (level < 40)):
            g.call("", method=f"level{level + 1}", outputs=0)
        module.add_method(f"level{level}" if level else "forward", g.graph())
    return saved(module)


@pytest.mark.parametrize(
    ("bomb", "limit"),
    [
        (shared_subtrees, "max_modules"),
        (repeated_long_string, "max_index_bytes"),
        (doubling_calls, "max_nodes"),
    ],
)
def test_a_small_file_that_expands_is_refused_under_caps_on_memory_and_time(python, tmp_path, bomb, limit):
    (tmp_path / "bomb").write_bytes(bomb())
    assert limit in python(CAPPED)


@pytest.mark.heavy
def test_a_million_tensors_and_a_million_nodes_work(tmp_path):
    count = 1_000_000
    tensors = dict(zip(map(str, range(count)), np.arange(count, dtype="i4").reshape(-1, 1), strict=True))
    fbmodel.save(tensors, tmp_path / "tensors", alignment=16)
    assert fbmodel.load(tmp_path / "tensors").tensors["765432"].tolist() == [765432]
    assert len(list(fbmodel.load(tmp_path / "tensors").tensors)) == count

    names = [*tensors, "last"]
    nodes = [Node("Neg", (names[n],), (names[n + 1],)) for n in range(count)]
    fbmodel.save(Graph([fbmodel.Value("0")], [fbmodel.Value("last")], nodes), tmp_path / "nodes")
    assert fbmodel.load(tmp_path / "nodes").graph.nodes == tuple(nodes)
