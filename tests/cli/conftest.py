import json

import numpy as np
import pytest
from click.testing import CliRunner

import fbmodel
from fbmodel.cli import main


class Shell:
    """Runs the command in this process, and checks its exit code."""

    def __call__(self, *args, status=0):
        result = CliRunner().invoke(
            main, [str(arg) for arg in args], prog_name="fbmodel", catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return result

    def json(self, *args, status=0):
        return json.loads(self(*args, "--json", status=status).stdout, parse_constant=pytest.fail)

    def error(self, *args, status):
        result = self(*args, status=status)
        assert result.stderr.startswith("error: ")
        assert len(result.stderr.splitlines()) <= 2
        return result.stderr

    def lines(self, *args, status=0):
        """What it printed, with the padding taken out."""
        return [" ".join(line.split()) for line in self(*args, status=status).stdout.splitlines()]


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return Shell()


@pytest.fixture
def network(cli):
    """m.fbm: y = relu(x @ fc.weight), and z = -x."""
    g = fbmodel.GraphBuilder()
    x = g.input("x", "float32", ["batch", 3])
    weight = g.parameter("fc.weight", np.arange(6, dtype=np.float32).reshape(3, 2) - 2)
    g.output(g.Relu(g.MatMul(x, weight)), "y", "float32", ["batch", 2])
    g.output(g.Neg(x), "z", "float32", ["batch", 3])
    fbmodel.save(g.model(), "m.fbm", metadata={"rev": 3}, assets={"config.json": b"{}"})
    return "m.fbm"


@pytest.fixture
def damaged(cli):
    """bad.fbm, with one bit of its weight flipped."""
    fbmodel.save({"w": np.full(4096, 7, np.uint8)}, "bad.fbm")
    content = np.fromfile("bad.fbm", np.uint8)
    content[-100] ^= 1
    content.tofile("bad.fbm")
    return "bad.fbm"
