import concurrent.futures
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fbmodel
from fbmodel.serving import ModelStore
from fbmodel.serving import store as store_module
from tests.serving.models import (
    X,
    cache_files,
    factor_of,
    flipped,
    replace,
    save_scaling,
    save_two_methods,
)
from tests.support import optional

optional("onnxruntime")


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "models"
    folder.mkdir()
    for factor, name in enumerate("abc", start=1):
        save_scaling(folder / f"{name}.fbm", factor)
    return folder


@pytest.fixture
def compiles(monkeypatch):
    """The files that stores compile. Clear `compiles.proceed` to hold a compilation up."""

    class Compiles(list):
        proceed, started = threading.Event(), threading.Event()

    def counting(model, origin, *args, **options):
        seen.append(os.path.basename(origin.source.name))
        seen.started.set()
        assert seen.proceed.wait(60)
        return real(model, origin, *args, **options)

    seen, real = Compiles(), store_module.compile_model
    seen.proceed.set()
    monkeypatch.setattr(store_module, "compile_model", counting)
    return seen


def test_the_public_names_load_no_optional_package(python):
    script = """
        import sys, fbmodel.serving
        optional = {"starlette", "grpc", "tokenizers", "ray", "onnx", "onnxruntime"}
        print(fbmodel.serving.__all__, optional & set(sys.modules))
    """
    assert python(script) == "['ModelStore', 'ServedModel', 'ray_deployment'] set()"


def test_a_model_is_opened_and_prepared_on_first_use(folder):
    version = save_scaling(folder / "b.fbm", 5, convolved=True, metadata={"rev": 3})
    (folder / "notes.txt").write_text("not a model")
    store = ModelStore(folder)
    assert (store.names(), store.resident(), cache_files()) == (["a", "b", "c"], {}, [])
    served = store.get("b")
    assert factor_of(served.run(X)) == 5
    assert (served.name, served.version, served.prepared) == ("b", version, True)
    assert served.loaded.metadata["rev"] == 3
    assert [value.name for value in served.inputs + served.outputs] == ["x", "z", "y"]
    assert store.get("b") is served
    assert len(cache_files()) == 1


def test_without_prepare_it_reads_the_cache_and_never_fills_it(folder):
    for name in "ab":
        save_scaling(folder / f"{name}.fbm", 2, convolved=True)
    fbmodel.load(folder / "a.fbm").graph_compile_ahead()
    store = ModelStore(folder, prepare=False)
    assert [store.get(name).prepared for name in "abc"] == [True, False, True]
    assert factor_of(store.get("b").run(X)) == 2
    assert len(cache_files()) == 1


def test_an_idle_model_leaves_the_cores_to_the_others(folder):
    for prepare in (False, True, True, False):
        options = ModelStore(folder, prepare=prepare).get("a")._executable._session.get_session_options()
        assert options.get_session_config_entry("session.force_spinning_stop") == "1"


def test_concurrent_requests_compile_once(folder, compiles):
    store = ModelStore(folder)
    with ThreadPoolExecutor(8) as pool:
        served = list(pool.map(store.get, "a" * 8))
    assert compiles == ["a.fbm"]
    assert len(set(served)) == 1


def test_a_slow_compilation_holds_up_neither_other_models_nor_the_old_version(folder, compiles):
    store = ModelStore(folder)
    old, other = store.get("a"), store.get("b")
    save_scaling(folder / "a.fbm", 7)
    compiles.proceed.clear()
    compiles.started.clear()
    with ThreadPoolExecutor(1) as pool:
        new = pool.submit(store.get, "a")
        assert compiles.started.wait(60)
        assert (store.get("a"), store.get("b")) == (old, other)
        compiles.proceed.set()
    assert store.get("a") is new.result()
    assert (factor_of(old.run(X)), factor_of(new.result().run(X))) == (1, 7)


@pytest.mark.parametrize("limit", ["memory_budget", "max_models"])
def test_the_least_recently_used_is_evicted(folder, limit):
    size = (folder / "a.fbm").stat().st_size
    store = ModelStore(folder, **{limit: 2 * size if limit == "memory_budget" else 2})
    held = [store.get(name) for name in "abac"][1]
    assert store.resident() == {"a": size, "c": size}
    assert factor_of(held.run(X)) == 2
    evicted = weakref.ref(held)
    del held
    assert evicted() is None


def test_a_model_over_the_whole_budget_is_refused_and_evicts_nothing(folder):
    save_scaling(folder / "large.fbm", 1, width=256)
    store = ModelStore(folder, memory_budget=100_000)
    store.get("a")
    with pytest.raises(fbmodel.LimitError, match=r"large\.fbm.*budget is 100,000"):
        store.get("large")
    assert list(store.resident()) == ["a"]


DAMAGE = {
    "weight": lambda content: flipped(content, -100),
    "index": lambda content: flipped(content, 100),
    "truncated": lambda content: content[:-1000],
    "empty": lambda content: b"",
}


@pytest.mark.parametrize("prepare", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_replacement_leaves_the_old_version_serving(folder, damage, prepare, caplog):
    store = ModelStore(folder, prepare=prepare)
    old = store.get("a")
    replace(folder / "a.fbm", DAMAGE[damage]((folder / "b.fbm").read_bytes()))
    assert [store.get("a") for _ in range(3)] == [old] * 3
    assert factor_of(old.run(X)) == 1
    assert caplog.text.count(f"still serving version {old.version}") == 1
    fresh = ModelStore(folder, prepare=prepare)
    for _ in range(2):
        with pytest.raises(fbmodel.SerializationError, match=r"a\.fbm"):
            fresh.get("a")
    save_scaling(folder / "a.fbm", 9)
    assert factor_of(store.get("a").run(X)) == factor_of(fresh.get("a").run(X)) == 9


def test_a_replacement_that_cannot_run_is_tried_once(folder, compiles):
    store = ModelStore(folder)
    old = store.get("a")
    fbmodel.save({"w": np.zeros(3)}, folder / "a.fbm")
    assert store.get("a") is store.get("a") is old
    assert len(compiles) == 2


def test_a_passing_failure_of_the_engine_is_tried_again(folder, monkeypatch):
    def out_of_memory(*args, **options):
        raise fbmodel.ExecutionError("bad allocation")

    store = ModelStore(folder)
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "_RETRY_SECONDS", 0)
        patch.setattr(store_module, "compile_model", out_of_memory)
        with pytest.raises(fbmodel.ExecutionError):
            store.get("a")
    assert factor_of(store.get("a").run(X)) == 1


def test_a_version_whose_weights_were_written_over_is_not_served(folder):
    store = ModelStore(folder, prepare=False)
    store.get("a")
    (folder / "a.fbm").write_bytes((folder / "b.fbm").read_bytes()[:-1000])
    with pytest.raises(fbmodel.TruncatedFileError):
        store.get("a")


def test_a_removed_file_is_no_longer_served(folder):
    store = ModelStore(folder)
    store.get("a")
    (folder / "a.fbm").unlink()
    with pytest.raises(KeyError, match="no model named 'a'"):
        store.get("a")
    assert (store.names(), store.resident()) == (["b", "c"], {})


def test_a_name_cannot_leave_the_folder(folder):
    (folder / "inner.fbm").mkdir()
    os.mkfifo(folder / "pipe.fbm")
    for path in (folder.parent / "outside.fbm", folder / ".hidden.fbm", folder / "inner.fbm" / "x.fbm"):
        save_scaling(path, 1)
    store = ModelStore(folder)
    outside = ["../outside", str(folder.parent / "outside"), "inner.fbm/../../outside", "inner.fbm/x", "./a"]
    for name in [*outside, "", ".hidden", "inner", "pipe", "a\0", "a" * 5000, "\ud800", None]:
        with pytest.raises(KeyError):
            store.get(name)
    assert store.names() == ["a", "b", "c"]


def test_each_root_method_is_compiled_once_from_one_copy_of_its_file(folder, compiles):
    save_two_methods(folder / "a.fbm", 3)
    store = ModelStore(folder)
    twice, forward = store.get("a", "twice"), store.get("a")
    assert (twice.run(X)["y"][0, 0], factor_of(forward.run(X)), twice.method) == (6, 3, "twice")
    assert (store.get("a:twice"), store.get("a:forward")) == (twice, forward)
    assert (twice.loaded, len(compiles), list(store.resident())) == (forward.loaded, 2, ["a"])
    for method in ("nope", "", "first", "forward.forward"):
        with pytest.raises(KeyError, match=r"no method .*\['forward', 'twice'\]"):
            store.get("a", method)
    save_two_methods(folder / "a.fbm", 4)
    assert (factor_of(store.get("a").run(X)), store.get("a", "twice").run(X)["y"][0, 0]) == (4, 8)


def test_a_store_of_one_file_sees_no_other(folder):
    store = ModelStore(folder / "b.fbm")
    assert (store.names(), factor_of(store.get("b").run(X))) == (["b"], 2)
    with pytest.raises(KeyError):
        store.get("a")
    save_scaling(folder / "b.fbm", 5)
    assert factor_of(store.get("b").run(X)) == 5


@pytest.mark.parametrize("limit", ["memory_budget", "max_models"])
def test_a_load_waits_while_others_in_flight_fill_the_store(folder, compiles, limit):
    store = ModelStore(
        folder, **{limit: (folder / "a.fbm").stat().st_size if limit == "memory_budget" else 1}
    )
    compiles.proceed.clear()
    with ThreadPoolExecutor(3) as pool:
        loads = [pool.submit(store.get, name) for name in "abc"]
        assert compiles.started.wait(60)
        concurrent.futures.wait(loads, timeout=0.5)
        at_once = len(compiles)
        compiles.proceed.set()
    assert (at_once, [factor_of(load.result().run(X)) for load in loads]) == (1, [1, 2, 3])


def test_bad_options_are_refused_at_once(folder):
    with pytest.raises(FileNotFoundError):
        ModelStore(folder / "missing")
    with pytest.raises(ValueError, match="max_models must be at least 1"):
        ModelStore(folder, max_models=0)


def test_replacing_under_load_fails_no_request_and_mixes_no_versions(folder):
    store, done = ModelStore(folder), threading.Event()
    factors = {store.get("a").version: 1}

    def client():
        seen = set()
        while not done.wait(0.001):
            served = store.get("a")
            seen.add((served.version, factor_of(served.run(X))))
        return seen

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            for factor in range(2, 22):
                factors[save_scaling(folder / "a.fbm", factor, convolved=True)] = factor
                store.get("a")
        finally:
            done.set()
    assert set().union(*(client.result() for client in clients)) <= set(factors.items())
    assert factor_of(store.get("a").run(X)) == 21
    assert len(cache_files()) == 1


def test_cycling_through_many_models_keeps_to_the_descriptor_limit(folder, python):
    for index in range(100):
        os.link(folder / "b.fbm", folder / f"m{index}.fbm")
    script = """
        import gc, resource, sys
        from fbmodel.serving import ModelStore
        from tests.serving.models import X, factor_of

        gc.disable()
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        store = ModelStore(sys.argv[1], max_models=1000, threads=1)
        served = (store.get(name) for name in store.names()[3:])
        print({(model.prepared, factor_of(model.run(X))) for model in served}, len(store.resident()))
    """
    assert python(script, folder) == "{(True, 2.0)} 12"
