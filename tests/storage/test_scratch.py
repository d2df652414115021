"""What a killed process leaves behind goes with the next, and what a live one uses stays."""

import contextlib
import errno
import os
import subprocess
import sys

import numpy as np
import pytest

import fbmodel
from fbmodel.storage import locks
from tests.cli.test_main import ENVIRONMENT
from tests.serving.models import scaling
from tests.support import WINDOWS, optional

pytestmark = pytest.mark.skipif(WINDOWS, reason="stops processes at calls that Windows does without")

START = """
import os, subprocess, sys, numpy as np, fbmodel
from fbmodel.storage import locks, system
def stop(*_, **__):
    print(flush=True)
    sys.stdin.read()
weights = {"w": np.ones(9)}
"""


@contextlib.contextmanager
def stopped(script, folder):
    """A process that has reached `stop`. It is killed afterwards."""
    environment = ENVIRONMENT | {"TMPDIR": str(folder), "FBMODEL_CACHE_DIR": str(folder)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", START + script], cwd=folder, env=environment, **pipes
    ) as run:
        try:
            assert run.stdout.readline() == b"\n"
            yield
        finally:
            run.kill()


def finish(script, folder):
    with stopped(f"{script}; stop()", folder):
        pass


@pytest.mark.parametrize(
    ("script", "stopping"),
    [
        pytest.param(
            "fbmodel.convert('m.fbm', 'm.fbm', prepare=True)", "os.fsync = stop", marks=pytest.mark.slow
        ),
        pytest.param("fbmodel.verify('m.fbm')", "subprocess.run = stop", marks=pytest.mark.slow),
        ("fbmodel.save(weights, f'{os.getpid()}/')", "os.rename = stop"),
        ("system.open_unnamed = lambda _: None; fbmodel.save(weights, 'm.fbm')", "os.fsync = stop"),
    ],
    ids=["prepare", "verify", "folder", "named file"],
)
def test_the_next_one_tidies_up_after_the_killed_and_not_after_the_living(tmp_path, script, stopping):
    optional("onnxruntime")
    fbmodel.save(scaling(2), tmp_path / "m.fbm", prepare=True)

    def temporary():
        return {name for name in os.listdir(tmp_path) if ".tmp" in name or name.startswith("fbmodel")}

    with stopped(f"{stopping}; {script}", tmp_path):
        in_use = temporary()
        finish(script, tmp_path)
        assert temporary() == in_use
    assert temporary() == in_use != set()
    finish(script, tmp_path)
    assert temporary() == set()


def test_a_kill_at_the_renaming_leaves_nothing_for_good(tmp_path):
    fbmodel.save({}, tmp_path / "m.fbm")
    with stopped("os.replace = stop; fbmodel.save(weights, 'm.fbm')", tmp_path):
        pass
    assert len(os.listdir(tmp_path)) > 1
    finish("fbmodel.save(weights, 'm.fbm')", tmp_path)
    assert os.listdir(tmp_path) == ["m.fbm"]


def test_an_empty_folder_can_be_filled_after_a_kill(tmp_path):
    (tmp_path / "out").mkdir()
    with stopped("fbmodel.save(weights, 'out/', progress=stop)", tmp_path):
        pass
    fbmodel.save({"w": np.ones(9)}, f"{tmp_path}/out/")
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]


@pytest.mark.parametrize("name", ["m.fbm", "m.safetensors.index.json"])
def test_a_file_system_without_locks_is_saved_to(tmp_path, monkeypatch, name):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(locks.fcntl, "flock", refuse)
    for value in (1, 2):
        fbmodel.save({"w": np.full(1, value)}, tmp_path / name)
    assert (list(tmp_path.glob(".*")), fbmodel.load(tmp_path / name).tensors["w"][0]) == ([], 2)
    assert len(os.listdir(tmp_path)) == (1 if name == "m.fbm" else 2)
