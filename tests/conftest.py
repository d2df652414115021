import gc
import importlib.util
import os
import subprocess
import sys
import textwrap

import pytest

from tests import windows
from tests.exhaustive import EXHAUSTIVE
from tests.support import ROOT, WINDOWS

# Some tests import the engine themselves, and so before fbmodel could turn this off.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Every core has a worker already. And with PyTorch's objects loaded, frequent collections are slow.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(50_000, 20, 100)

# For `from kernels.build import ...`. Our folder cannot be a package: transformers needs another of its name.
_spec = importlib.util.spec_from_file_location("kernels.build", ROOT / "kernels/build.py")
sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_spec.name])

collect_ignore = windows.FOLDERS_LEFT_OUT if WINDOWS else []
SLOW = {line for line in (ROOT / "tests/slow.txt").read_text().splitlines() if line.startswith("tests/")}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests: see tests/slow.txt")
    parser.addoption("--exhaustive", action="store_true", help="--all, and the tests in tests/exhaustive.py")


def _names(item):
    """What a list may call a test: its file, its function, or its one case."""
    return {item.nodeid.partition("::")[0], item.nodeid.partition("[")[0], item.nodeid}


def _report_stale_names(config, items, partly_collected):
    """A renamed test would otherwise slow the quick run unnoticed."""
    found = set().union(*map(_names, items))
    for name in sorted((SLOW | EXHAUSTIVE) - found):
        path = ROOT / (file := name.partition("::")[0])
        if not path.exists() or (file in found and path.resolve() not in partly_collected):
            problem = f"tests/slow.txt or tests/exhaustive.py lists {name}, but there is no such test"
            config.hook.pytest_collectreport(report=pytest.CollectReport(name, "failed", problem, []))


def _choose_by_speed(config, items):
    arguments = [argument.partition("::") for argument in config.args]
    named = {(config.invocation_params.dir / path).resolve(): bool(test) for path, _, test in arguments}
    # --last-failed, too, collects only part of a file.
    if not config.getoption("lf", False):
        _report_stale_names(config, items, {path for path, names_test in named.items() if names_test})
    option = config.option
    wants_slow = option.all or option.exhaustive or option.keyword or "slow" in option.markexpr
    kept, left_out = [], []
    for item in items:
        if _names(item) & (SLOW | EXHAUSTIVE):
            item.add_marker(pytest.mark.slow)
        path = item.path.resolve()
        if _names(item) & EXHAUSTIVE and not (option.exhaustive or named.get(path)):
            item.add_marker(pytest.mark.skip("needs --exhaustive"))
        is_wanted = wants_slow or path in named or not item.get_closest_marker("slow")
        (kept if is_wanted else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


# Before -k and -m, which must see the marks, and would hide tests from the check for stale names.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    _choose_by_speed(config, items)
    # The builds take longest. At the end they would leave every other worker idle.
    items.sort(key=lambda item: item.path.parent.name not in ("transformers", "docs"))
    for item in items if WINDOWS else ():
        if need := windows.unmet_need(item):
            item.add_marker(pytest.mark.skip(f"needs {need}"))


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FBMODEL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def writes_unnoticed(monkeypatch):
    """For a test that shows which pages are read by writing to them."""
    monkeypatch.setattr("fbmodel.storage.watch.Watch.confirm", lambda watch: None)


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
