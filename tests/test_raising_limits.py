"""Wherever a `LimitError` can come, its advice can be followed."""

import numpy as np
import pytest
from click.testing import CliRunner

import fbmodel
from fbmodel import LimitError, Limits
from fbmodel.cli import main
from tests.support import optional

DEEP = Limits(max_depth=100)


def deep_model():
    """Its modules and its metadata both nest past the default limit."""
    g = fbmodel.GraphBuilder()
    g.output(g.Neg(g.input("x", "float32", [1])), "y")
    module, value = g.module, 0
    for _ in range(80):
        module, value = module.add_module("inner", fbmodel.Module()).value, [value]
    return g.model().replace(metadata={"deep": value})


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LimitError, match=r"limits=Limits\(max_depth=N\), or with --limit max_depth=N"):
        fbmodel.save(deep_model(), "m.fbm")
    fbmodel.save(deep_model(), "m.fbm", limits=DEEP)
    return "m.fbm"


@pytest.mark.parametrize(
    "call",
    [
        lambda **limits: fbmodel.verify("m.fbm", **limits),
        lambda **limits: fbmodel.convert("m.fbm", "copy.fbm", outputs=["y"], **limits),
        lambda **limits: fbmodel.edit("m.fbm", metadata={"a": 1}, **limits),
        lambda **limits: fbmodel.diff("m.fbm", "m.fbm", **limits),
        lambda **limits: fbmodel.compile("m.fbm", **limits),
        lambda **limits: fbmodel.compile(deep_model(), **limits),
        lambda **limits: fbmodel.export_onnx(deep_model(), **limits),
        lambda **limits: fbmodel.passes.prune(deep_model(), **limits),
        lambda **limits: fbmodel.passes.optimize_for_inference(deep_model(), **limits),
        lambda **limits: fbmodel.serving.ModelStore(".", **limits).get("m"),
    ],
)
def test_the_library(path, call):
    optional("onnxruntime")
    with pytest.raises(LimitError):
        call()
    call(limits=DEEP)


@pytest.mark.parametrize(
    "command", ["inspect", "verify", "diff m.fbm", "convert copy.fbm", "edit --set a=b", "run", "prepare"]
)
def test_the_commands(path, command):
    optional("onnxruntime")
    name, *rest = command.split()
    assert CliRunner().invoke(main, [name, path, *rest]).exit_code == 5
    assert CliRunner().invoke(main, [name, path, *rest, "--limit", "max_depth=100"]).exit_code == 0


@pytest.mark.parametrize(("limit", "words"), [("depth=9", "max_depth"), ("max_depth=many", "whole number")])
def test_a_mistyped_limit(path, limit, words):
    result = CliRunner().invoke(main, ["inspect", path, "--limit", limit])
    assert (result.exit_code, words in result.stderr) == (2, True)


def test_a_lower_limit_binds_only_the_reading(tmp_path):
    fbmodel.save({"w": np.ones(1)}, tmp_path / "m.safetensors", metadata={"long": "x" * 2000})
    fbmodel.convert(tmp_path / "m.safetensors", tmp_path / "m.fbm", limits=Limits(max_tensors=1))
    assert fbmodel.load(tmp_path / "m.fbm").metadata["long"] == "x" * 2000
