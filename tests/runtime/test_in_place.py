"""Every kind of file runs from its own pages, and needs no cache for that."""

import numpy as np
import pytest

import fbmodel
from fbmodel.ir.tensors import stored_bytes
from fbmodel.serving import ModelStore
from tests.runtime.plans import elsewhere, needs_lanes, onnxruntime, random, rewrite
from tests.serving.models import X, cache_files, factor_of, overwrite, save_scaling
from tests.tuning import X as IDS
from tests.tuning import assert_answers, save_pair, tuned

pytestmark = pytest.mark.usefixtures("writes_unnoticed")
ROUTES = {
    "compiled": lambda path: fbmodel.load(path).graph_compile(),
    "served": lambda path: ModelStore(path).get(path.stem),
}


def assert_reads(file, runnable, model):
    """A change to each of the model's matrices in `file` shows in the answer."""
    assert cache_files() == []
    for name in ("body", "table"):
        weight, before = model.tensors[name], runnable.run(IDS)["y"]
        rows = stored_bytes(weight).reshape(weight.shape[0], -1)
        overwrite(file, rows, rows[::-1])
        assert np.abs(runnable.run(IDS)["y"] - before).max() > 1


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("state", ["unprepared", "prepared", "prepared elsewhere"])
@pytest.mark.parametrize("is_overlay", [False, True])
def test_our_files(tmp_path, monkeypatch, caplog, route, state, is_overlay):
    base, overlay = save_pair(tmp_path, prepare=state != "unprepared")
    if is_misfit := state == "prepared elsewhere":
        monkeypatch.setattr(onnxruntime, "__version__", "99.0")
    runnable = ROUTES[route](overlay if is_overlay else base)
    assert_answers(runnable, int(is_overlay))
    assert (route == "compiled" or runnable.prepared, len(caplog.messages)) == (True, is_misfit)
    assert_reads(base, runnable, tuned())


@pytest.mark.parametrize("external_data", [False, True])
def test_onnx_files(tmp_path, external_data):
    fbmodel.save(tuned(), tmp_path / "m.onnx", external_data=external_data)
    runnable = fbmodel.load(tmp_path / "m.onnx").graph_compile()
    assert_answers(runnable, 0)
    assert_reads(max(tmp_path.iterdir(), key=lambda file: file.stat().st_size), runnable, tuned())


@pytest.mark.parametrize("prepare", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "int4"])
def test_narrow_weights(tmp_path, dtype, prepare):
    shrink = fbmodel.passes.quantize if dtype.startswith("int") else fbmodel.passes.cast
    fbmodel.save(model := shrink(tuned(), dtype), tmp_path / "m.fbm", prepare=prepare)
    served = ModelStore(tmp_path).get("m")
    assert served.prepared
    assert_reads(tmp_path / "m.fbm", served, model)


def test_a_store_says_when_a_weight_is_copied(tmp_path, monkeypatch):
    g = fbmodel.GraphBuilder()
    codes = g.parameter("codes", (random(64, 64) * 20).astype(np.int8))
    g.output(g.MatMulInteger(g.input("x", "uint8", [2, 64]), codes), "y")
    fbmodel.save(g.model(), tmp_path / "packed.fbm")
    save_scaling(tmp_path / "plain.fbm", 2)
    assert [ModelStore(tmp_path).get(name).prepared for name in ("packed", "plain")] == [False, True]
    monkeypatch.setenv("FBMODEL_KERNELS", "none")
    served = ModelStore(tmp_path).get("plain")
    assert (served.prepared, factor_of(served.run(X)), cache_files()) == (False, 2, [])


@needs_lanes
def test_only_a_store_caches_convolutions_and_only_those_of_an_unprepared_file(tmp_path):
    for name in ("fitting", "misfit", "unprepared"):
        save_scaling(tmp_path / f"{name}.fbm", 2, convolved=True, prepare=name != "unprepared")
    rewrite(tmp_path / "misfit.fbm", elsewhere(lanes=4))
    store, found = ModelStore(tmp_path), []
    for name in store.names():
        assert (factor_of(fbmodel.compile(tmp_path / f"{name}.fbm").run(X)), cache_files()) == (2, [])
        found.append((factor_of(store.get(name).run(X)), store.get(name).prepared, len(cache_files())))
    assert found == [(2, True, 0), (2, False, 0), (2, True, 1)]
