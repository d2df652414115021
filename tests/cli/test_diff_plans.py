from pathlib import Path

import numpy as np
import pytest

import fbmodel
from fbmodel import Value
from fbmodel.ir.plan import PlanWeight, Use
from tests.formats.fbm.planned import ELSEWHERE, prepared, small_model, small_plans, written


def changed(first, second, **options):
    return [change.name for change in fbmodel.diff(first, second, **options).plans]


def test_a_prepared_file_differs_from_the_unprepared_one_only_in_its_plans(cli):
    fbmodel.save(small_model(), "a.fbm")
    Path("b.fbm").write_bytes(prepared())
    assert cli.lines("diff", "a.fbm", "b.fbm", status=1)[3:] == [
        "Plans 2 added",
        f"+ forward {ELSEWHERE}",
        f"+ other {ELSEWHERE}",
        "",
        "5 of 5 tensors equal",
    ]
    report = cli.json("diff", "b.fbm", "a.fbm", status=1)
    assert report["plans"][0] == {"name": "forward", "first": str(ELSEWHERE), "second": None}
    assert "plans" not in cli.json("diff", "a.fbm", "b.fbm", "--tensors-only")
    assert cli.json("diff", "b.fbm", "b.fbm")["plans"] == []


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"platform": ELSEWHERE._replace(lanes=8)}, "platform"),
        ({"platform": ELSEWHERE._replace(engine_version="0.2")}, "platform"),
        ({"platform": ELSEWHERE._replace(lowering=4)}, "platform"),
        ({"platform": ELSEWHERE._replace(kernel=False)}, "platform"),
        ({"graph": np.frombuffer(b"Forward", np.uint8)}, "graph"),
        ({"finished": False}, "optimized"),
        ({"inputs": (Value("x"),)}, "input 0"),
        ({"optional": ()}, "optional input 0"),
        ({"ignored": (Value("else"),)}, "ignored input 0"),
        ({"outputs": ()}, "output 0"),
        ({"weights": ()}, "weights"),
    ],
)
def test_each_part_of_a_plan_counts(change, part):
    found = fbmodel.diff(prepared(), prepared(**change))
    assert (found.same, [change.name for change in found.plans]) == (False, [f"forward: {part}"])


def test_weights_are_known_by_name_layout_and_use_or_else_by_value():
    def using(tensor, use=Use.STREAMED, scale=1):
        model = small_model()
        model.tensors["plain"][:] *= scale
        weight = PlanWeight(model.tensors[tensor] if isinstance(tensor, str) else tensor, None, use)
        return written(model, [small_plans(model)[0]._replace(weights=(weight,))])

    assert changed(using("plain"), using("plain", scale=2)) == []
    assert changed(using(np.ones(2)), using(np.ones(2))) == []
    for first, second in (
        (using("plain"), using("padded")),
        (using("plain"), using("plain", Use.PACKED)),
        (using(np.ones(2)), using(np.zeros(2))),
    ):
        assert changed(first, second) == ["forward: weights"]
    assert changed(prepared(), prepared(interleaved=False)) == ["forward: weights", "other: weights"]


def test_a_loaded_model_has_its_plans_until_its_tree_changes():
    loaded = fbmodel.load(prepared())
    assert changed(loaded.model, prepared()) == ["forward", "other"]
    loaded.metadata["rev"] = 2
    assert changed(loaded, prepared()) == []
    loaded.module["padded"] = np.zeros((3, 5), "f4")
    assert changed(loaded, prepared()) == ["forward", "other"]
    assert changed(loaded, prepared(), tensors_only=True) == []
