import gc
import os
import subprocess
import sys
import textwrap

import pytest

from tests import windows
from tests.exhaustive import is_exhaustive
from tests.support import ROOT, WINDOWS

# Some tests import the engine themselves, and so before fbmodel could turn this off.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Every core has a worker already. And with PyTorch's objects loaded, frequent collections are slow.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(50_000, 20, 100)

collect_ignore = windows.FOLDERS_LEFT_OUT if WINDOWS else []


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests in tests/exhaustive.py")


def pytest_collection_modifyitems(config, items):
    for item in () if config.getoption("exhaustive") else filter(is_exhaustive, items):
        item.add_marker(pytest.mark.skip("needs --exhaustive"))
    # The builds take longest. At the end they would leave every other worker idle.
    items.sort(
        key=lambda item: item.path.parent.name != "transformers" and item.path.name != "test_guides.py"
    )
    for item in items if WINDOWS else ():
        if need := windows.unmet_need(item):
            item.add_marker(pytest.mark.skip(f"needs {need}"))


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FBMODEL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def python(tmp_path):
    """Run a script in a fresh interpreter, in `tmp_path`, and return what it printed."""

    def run(script, *args, timeout=300):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script), *map(str, args)],
            capture_output=True,
            text=True,
            timeout=timeout,
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run
