"""A method's state, from call to call."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fbmodel
from fbmodel import Method
from tests.models import saved
from tests.support import optional

optional("onnxruntime")


def remembering(state=None, **defaults):
    """`y` is the sum of all rows so far, which `present` keeps, and `calls` counts on from `count`."""
    g = fbmodel.GraphBuilder()
    x, past = g.input("x", "float32", ["batch", "new"]), g.input("past", "float32", ["batch", "length"])
    present, count = g.Concat(past, x, axis=1), g.input("count", "int64", [])
    g.output(g.ReduceSum(present, np.array([1]), keepdims=0), "y", "float32", ["batch"])
    g.output(present, "present", "float32", ["batch", None])
    g.output(counted := g.Add(count, 1), "counted", "int64", [])
    g.output(counted, "calls", "int64", [])
    g.module.add_method(
        "forward", Method(g.graph(), defaults, state=state or {"past": "present", "count": "counted"})
    )
    return fbmodel.Model(module=g.module)


def cached(tmp_path):
    fbmodel.save(remembering(), tmp_path / "m.fbm")
    assert fbmodel.load(tmp_path / "m.fbm").graph_compile_ahead()
    return tmp_path / "m.fbm"


@pytest.mark.parametrize(
    "route",
    [
        lambda _: remembering(),
        lambda _: saved(remembering()),
        lambda _: saved(remembering(), prepare=True),
        cached,
    ],
    ids=["in memory", "saved", "prepared", "cached"],
)
def test_state_starts_empty_and_passes_from_call_to_call(tmp_path, route):
    executable = fbmodel.compile(route(tmp_path))
    sequence = executable.start()
    assert [value.name for value in executable.inputs] == ["x", "past", "count"]
    for calls, (x, y) in enumerate([([[1, 2], [3, 4]], [3, 7]), ([[10], [20]], [13, 27])], start=1):
        assert {name: value.tolist() for name, value in sequence.run({"x": x}).items()} == {
            "y": y,
            "calls": calls,
        }


def test_the_engine_reads_the_very_arrays_that_it_made():
    executable, fed = fbmodel.compile(remembering()), []
    run = executable._session.run
    executable._session.run = lambda names, feed, _: fed.append((feed, run(names, feed))) or fed[-1][1]
    sequence = executable.start()
    sequence.run({"x": [[1]]}), sequence.run({"x": [[2]]})
    assert fed[1][0]["past"] is fed[0][1][1]
    assert not fed[0][1][1].flags.owndata


def test_a_state_can_be_given_or_defaulted_and_survives_a_failed_call():
    sequence = fbmodel.compile(remembering(count=40)).start()
    assert sequence.run({"x": [[1]], "past": [[5, 5]]}) == {"y": [11], "calls": 41}
    for bad in ({"x": [[1], [2]]}, {"z": 1}, [1]):
        with pytest.raises(fbmodel.ExecutionError):
            sequence.run(bad)
    assert sequence.run({"x": [[1]]}) == {"y": [12], "calls": 42}


def test_sequences_are_independent_across_threads():
    executable = fbmodel.compile(remembering())

    def total(step):
        sequence = executable.start()
        return [sequence.run({"x": [[step]]})["y"][0] for _ in range(200)][-1]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(total, range(16))) == [200 * step for step in range(16)]


def test_state_follows_the_outputs_that_are_kept():
    model = remembering()
    assert dict(fbmodel.passes.prune(model, ["y", "present"]).module["forward"].state) == {"past": "present"}
    sequence = fbmodel.compile(model, outputs=["y", "present"]).start()
    assert [sequence.run({"x": [[2]]})["y"][0] for _ in range(2)] == [2, 4]
    stripped = fbmodel.load(
        saved(model, keep_var_name=False, keep_param_name=False, optimize_for_inference=True)
    )
    assert stripped.module["forward"].state == model.module["forward"].state
    assert fbmodel.diff(model, remembering({"past": "present"})).modules[0].name == "forward state count"


def test_a_state_that_starts_from_a_weight_keeps_its_name_when_weights_lose_theirs():
    g = fbmodel.GraphBuilder()
    x, total = g.input("x", "float32", [1]), g.parameter("total", np.array([10], "f4"))
    g.output(g.Neg(g.output(g.Add(x, total), "next")), "y")
    g.module.add_method("forward", Method(g.graph().replace(inputs=[x, total]), state={"total": "next"}))
    sequence = fbmodel.compile(saved(g.module, keep_param_name=False)).start()
    assert [sequence.run({"x": [1]})["y"][0] for _ in range(2)] == [-11, -12]


@pytest.mark.parametrize(
    ("state", "message"),
    [({"present": "past"}, "must map one of its inputs"), ({"past": "counted"}, r"is float32.*is fed int64")],
)
def test_a_state_that_cannot_be_fed_is_refused(state, message):
    with pytest.raises(fbmodel.ValidationError, match=message):
        saved(remembering(state))


def test_a_method_is_a_record_of_four_whose_loaded_state_is_fixed():
    method = fbmodel.load(saved(remembering())).module["forward"]
    graph, defaults, structure, state = method
    assert method == Method(graph, defaults, structure, state) != Method(graph, defaults, structure)
    assert pickle.loads(pickle.dumps(method)).state == state == {"past": "present", "count": "counted"}
    with pytest.raises(TypeError, match="cannot be changed"):
        state["past"] = "counted"
