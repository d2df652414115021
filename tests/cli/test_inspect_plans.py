from pathlib import Path

import numpy as np
import pytest

import fbmodel
from fbmodel.ir.plan import PlanWeight, Platform, Use
from tests.formats.fbm.planned import prepared, small_model, small_plans, written
from tests.models import linear
from tests.support import optional

INSPECT = """
    import json, sys
    from click.testing import CliRunner
    from fbmodel.cli import main
    def inspect(*flags):
        result = CliRunner().invoke(main, ["inspect", "m.fbm", *flags], catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout
"""


def test_a_file_without_plans_is_inspected_without_the_engine(cli, network, python):
    assert cli.json("inspect", network)["plans"] == []
    assert "Plans" not in cli.lines("inspect", network)
    assert python(INSPECT + "    inspect(); print('onnxruntime' in sys.modules)") == "False"


def test_it_says_which_kernel_would_run_a_graph(cli, network, monkeypatch, tmp_path):
    def facts(file):
        lines = [line for line in cli.lines("inspect", file) if line.startswith("kernel ")]
        return cli.json("inspect", file)["kernel"], lines

    fbmodel.save({"w": np.ones(2)}, "weights.fbm")
    assert facts("weights.fbm") == (None, [])
    monkeypatch.setenv("FBMODEL_KERNELS", "portable")
    assert facts(network) == ({"path": "portable", "reason": None}, ["kernel portable"])
    monkeypatch.setenv("FBMODEL_KERNELS", "none")
    assert facts(network) == (
        {"path": None, "reason": "FBMODEL_KERNELS is none"},
        ["kernel none, so each process copies the matrices: FBMODEL_KERNELS is none"],
    )
    monkeypatch.delenv("FBMODEL_KERNELS")
    monkeypatch.setattr("fbmodel.runtime.kernels.library.LIBRARY", str(tmp_path / "absent"))
    assert facts(network)[0]["reason"].startswith("it was not built; install fbmodel again")


def test_a_file_that_was_prepared_here_fits(cli):
    engine = optional("onnxruntime")
    fbmodel.save(linear(np.ones((32, 32), "f4")), "plain.fbm")
    cli("convert", "plain.fbm", "m.fbm", "--prepare")
    [plan] = cli.json("inspect", "m.fbm")["plans"]
    assert (plan["engine_version"], plan["fits"], plan["reason"]) == (engine.__version__, True, None)
    assert any(
        line.startswith("forward ONNX") and "fits here" in line for line in cli.lines("inspect", "m.fbm")
    )
    cli("convert", "m.fbm", "back.fbm")
    assert Path("back.fbm").read_bytes() == Path("plain.fbm").read_bytes()


def test_plans_for_another_machine_and_the_weights_that_are_packed(cli):
    optional("onnxruntime")
    Path("m.fbm").write_bytes(prepared())
    forward, other = cli.json("inspect", "m.fbm")["plans"]
    assert forward.pop("reason").startswith("it is for ONNX Runtime 0.1 on vax")
    assert forward == {"method": "forward", "engine_version": "0.1", "machine": "vax", "block": 4} | {
        "lowering": 3,
        "kernel": True,
        "fits": False,
        "finished": True,
        "runs_in_place": True,
        "packed": [],
    }
    assert other["packed"] == [
        {"name": "plain", "dtype": "float32", "shape": [3, 5], "bytes": 60},
        {"name": None, "dtype": "float32", "shape": [2], "bytes": 8},
    ]
    lines, platform = cli.lines("inspect", "m.fbm"), "ONNX Runtime 0.1 on vax with 4 lanes, lowering 3"
    assert [line.partition(": this is ONNX")[0] for line in lines[lines.index("Plans") + 1 :][:6]] == [
        f"forward {platform} does not fit",
        f"other {platform} optimized at each start; 2 weights packed, 68 B does not fit",
        "",
        "Weights that do not run in place",
        "other plain float32 [3, 5] 60 B",
        "other (constant) float32 [2] 8 B",
    ]


def test_without_the_engine_the_fit_is_unknown(cli, python):
    Path("m.fbm").write_bytes(prepared())
    script = """    sys.modules["onnxruntime"] = None
    print([plan["fits"] for plan in json.loads(inspect("--json"))["plans"]], inspect())"""
    printed = python(INSPECT + script)
    assert printed.startswith("[None, None]")
    assert "fit unknown: onnxruntime is not installed" in printed


@pytest.mark.parametrize(
    "command", [["inspect", "m.fbm"], ["diff", "m.fbm", "other.fbm"]], ids=lambda c: c[0]
)
def test_the_text_in_a_plan_is_inert(cli, command):
    text, weight = "\x1b[2J[red]", PlanWeight(np.zeros(1), None, Use.PACKED)
    model = small_model()
    plan = small_plans(model)[0]._replace(method=text, platform=Platform(text, text, 0), weights=(weight,))
    model = model.replace(tensors={text: weight.tensor})
    Path("m.fbm").write_bytes(written(model, [plan]))
    fbmodel.save(model, "other.fbm")
    printed = cli(*command, status=int(command[0] == "diff")).stdout
    assert "\x1b" not in printed
    assert r"\x1b[2J[red]  ONNX Runtime \x1b[2J[red] on \x1b[2J[red]" in printed
