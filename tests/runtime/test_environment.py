"""The engine keeps to the process's cores, providers and privacy, and survives a fork."""

import os
import sys

import numpy as np
import pytest

import fbmodel
from fbmodel.runtime import cores
from tests.serving.models import save_scaling, scaling
from tests.support import optional

onnxruntime = optional("onnxruntime")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux_only
def test_the_default_threads_stay_on_the_allowed_cores(python):
    script = """
        import os, fbmodel
        allowed = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, allowed)
        from tests.serving.models import X, scaling
        import onnxruntime
        before = set(os.listdir("/proc/self/task"))
        run = fbmodel.compile(scaling(2))
        run.run(X)
        print(set(os.listdir("/proc/self/task")) - before)
    """
    assert python(script) == "set()"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "350000 100000"}, 3),
        ("0::/seen/from/the/host", {"cpu.max": "50000 100000"}, 1),
        (
            "5:memory:/a\n4:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "200000", "cpu,cpuacct/a/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 0),
    ],
)
def test_the_default_threads_keep_to_a_quota(tmp_path, monkeypatch, membership, files, expected):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(cores, "_physical_cores", lambda: 8)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert fbmodel.compile(scaling(2))._session.get_session_options().intra_op_num_threads == expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "1000000"}),
        ("5:memory:/a", {"memory/memory.limit_in_bytes": "1000000"}),
    ],
)
def test_the_usable_memory_is_that_of_the_container(tmp_path, monkeypatch, membership, files):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "cgroup")
    assert cores.usable_memory() == 1_000_000


def test_a_provider_that_does_not_start_is_an_error(monkeypatch):
    """The GPU wheel lists CUDA whether or not its libraries are there, and then runs on the CPU."""
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda model, options, _, **more: real(model, options, **more)
    )
    with pytest.raises(fbmodel.ExecutionError, match="'CUDAExecutionProvider' could not start"):
        fbmodel.compile(scaling(2), providers=[("CUDAExecutionProvider", {})])


TELEMETRY = """
    import os, sys
    del os.environ["ORT_DISABLE_TELEMETRY"]
    os.environ.update(dict(argument.split("=") for argument in sys.argv[2:]))

    class StopAtTheEngine:
        def find_spec(self, name, *_):
            if name == "onnxruntime":
                print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
                os._exit(0)

    sys.meta_path.insert(0, StopAtTheEngine())
    import fbmodel
    g = fbmodel.GraphBuilder()
    g.output(g.Add(g.input("x", "float32"), g.Neg(1.0)))
    {"compile": fbmodel.compile, "fold": fbmodel.passes.optimize_for_inference}[sys.argv[1]](g.model())
"""


@pytest.mark.parametrize("use", ["compile", "fold"])
def test_telemetry_is_off_before_the_engine_loads_unless_the_user_says(python, use):
    assert python(TELEMETRY, use) == "1"
    assert python(TELEMETRY, use, "ORT_DISABLE_TELEMETRY=0") == "0"


def test_a_forked_child_compiles_its_own_models(python, tmp_path):
    save_scaling(tmp_path / "m.fbm", 2)
    script = """
        import os, signal, sys, fbmodel.serving
        from tests.serving.models import X, factor_of, save_scaling

        store = fbmodel.serving.ModelStore(".", threads=2)
        parents = store.get("m")
        alone = fbmodel.compile("m.fbm", threads=2)
        with store._lock:  # As another thread might, at the moment of the fork.
            child = os.fork()
        if not child:
            signal.alarm(60)
            own = store.get("m")
            assert own is not parents
            del parents, alone
            save_scaling("m.fbm", 3)
            print(factor_of(own.run(X)), factor_of(store.get("m").run(X)))
            sys.exit()
        print(os.waitstatus_to_exitcode(os.wait()[1]), factor_of(parents.run(X)))
    """
    assert python(script).split() == ["2.0", "3.0", "0", "2.0"]


class CountedName(str):
    comparisons = 0
    __hash__ = str.__hash__

    def __eq__(self, other):
        CountedName.comparisons += 1
        return str.__eq__(self, other)


def test_inputs_to_ignore_are_not_compared_with_each_other():
    g, count = fbmodel.GraphBuilder(), 500
    inputs = [g.input(f"x{n}", "float32", [1]) for n in range(count)]
    g.output(g.Neg(inputs[0]), "y")
    run = fbmodel.compile(g.model(), outputs=["y"])
    assert run.run({CountedName(f"x{n}"): np.ones(1, "f4") for n in range(count)})["y"].tolist() == [-1]
    assert CountedName.comparisons < 3 * count
