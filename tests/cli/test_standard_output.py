"""A target of "-" is standard output, and never a file of that name."""

import os
import subprocess

import pytest

import fbmodel
from tests.cli.test_main import COMMAND, ENVIRONMENT
from tests.support import ROOT, WINDOWS, optional

pytestmark = pytest.mark.skipif(WINDOWS, reason="Windows has no /dev/stdout")


def printed(command):
    done = subprocess.run([*COMMAND, *command.split()], env=ENVIRONMENT, capture_output=True, check=True)
    assert (os.listdir(), b"Wrote" in done.stderr) == (["m.fbm"], True)
    return done.stdout


def test_a_page(network):
    optional("netron")
    page = printed("view m.fbm -o -")
    assert (page[:15], page.rstrip()[-7:]) == (b"<!doctype html>", b"</html>")


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("convert m.fbm -", ["fc.weight"]),
        ("edit m.fbm --set a=b -o -", ["fc.weight"]),
        ("run m.fbm --save -", ["y", "z"]),
    ],
)
def test_a_model(network, command, names):
    if command.startswith("run"):
        optional("onnxruntime")
    assert list(fbmodel.load(printed(command)).tensors) == names


@pytest.mark.parametrize("target", ["-", "/dev/stdout"])
def test_a_warning_stays_out_of_the_data_where_stderr_goes_there_too(target):
    optional("onnxruntime")
    command = [*COMMAND, "run", ROOT / "tests/golden/v1-lowered-products.fbm", "--save", target]
    apart = subprocess.run(command, env=ENVIRONMENT, capture_output=True, check=True)
    assert b"its plan is not used" in apart.stderr
    assert subprocess.check_output(command, env=ENVIRONMENT, stderr=subprocess.STDOUT) == apart.stdout


def test_an_error_is_still_told_there(network):
    done = subprocess.run(
        [*COMMAND, "convert", "absent.fbm", "-"],
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert (done.returncode, done.stdout.startswith(b"error: absent.fbm")) == (3, True)


@pytest.mark.parametrize("command", ["view m.fbm -o -", "build folder -", "extract m.fbm -"])
def test_neither_a_terminal_nor_a_folder_is_written_to(cli, network, monkeypatch, command):
    monkeypatch.setattr(os, "isatty", lambda descriptor: True)
    assert "name " in cli.error(*command.split(), status=2)
    assert os.listdir() == ["m.fbm"]
