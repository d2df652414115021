import contextlib
import json

import pytest

import fbmodel
from fbmodel.runtime import session
from fbmodel.runtime.kernels.library import VARIABLE, usable_paths
from tests.kernels.drivers import FENCED, Driver, built_once, for_arm, with_sanitizers
from tests.support import program

# No Python runs there, so repeating them on another would show nothing new.
IN_A_DRIVER = [pytest.mark.slow, pytest.mark.heavy]


@pytest.fixture(params=usable_paths())
def path(request, monkeypatch):
    monkeypatch.setenv(VARIABLE, request.param)
    return request.param


@pytest.fixture(scope="session")
def sanitized(tmp_path_factory):
    return built_once(tmp_path_factory, with_sanitizers)


@pytest.fixture(scope="session")
def arm(tmp_path_factory):
    return built_once(tmp_path_factory, for_arm)


@pytest.fixture(
    params=[
        *(f"engine-{name}" for name in usable_paths()),
        *(pytest.param(f"sanitized-{name}", marks=IN_A_DRIVER) for name in usable_paths()),
        *(pytest.param(f"arm-{name}", marks=IN_A_DRIVER) for name in ("neon", "portable")),
    ]
)
def kernel(request, monkeypatch):
    """Each path, in each way that it can be run here, as something that can `multiply` and `widen`."""
    way, name = request.param.split("-")
    if way == "engine":
        from tests.kernels import sessions

        monkeypatch.setenv(VARIABLE, name)
        yield sessions
        return
    emulator = [program("qemu-aarch64"), "-cpu", "neoverse-n1"] if way == "arm" else []
    command = [*emulator, request.getfixturevalue(way) / "driver", name]
    with contextlib.closing(Driver(command, FENCED[:1] if emulator else FENCED)) as driver:
        yield driver


@pytest.fixture
def profiled(monkeypatch, tmp_path):
    """Compile and run a model. Gives its results, and the operators that the engine says it ran."""
    usual = session.confined_options

    def profiling(**arguments):
        options = usual(**arguments)
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        return options

    def run(model, **inputs):
        executable = fbmodel.compile(model, threads=1)
        results = executable.run(inputs)
        with open(executable._session.end_profiling()) as file:
            return results, [event["args"]["op_name"] for event in json.load(file) if event["cat"] == "Node"]

    monkeypatch.setattr(session, "confined_options", profiling)
    return run
