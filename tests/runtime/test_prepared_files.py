"""A prepared file runs from its own bytes, and is still the whole model."""

import os
import shutil

import numpy as np
import pytest

import fbmodel
from fbmodel.ir.stored import extent_among
from fbmodel.runtime import platform
from fbmodel.serving import ModelStore
from tests.runtime.plans import (
    assert_close,
    elsewhere,
    interleaved_names,
    needs_lanes,
    onnx,
    onnxruntime,
    plan_of,
    prepared,
    random,
    rewrite,
    with_graph,
)
from tests.serving.models import X, cache_files, factor_of, flipped, replace, save_scaling, scaling
from tests.support import hub_folder
from tools import avx2


@pytest.fixture(params=[False, True], ids=["products", "convolutions"])
def path(tmp_path, request):
    save_scaling(tmp_path / "m.fbm", 2, convolved=request.param, prepare=True)
    return tmp_path / "m.fbm"


def factor(loaded, **options):
    return factor_of(loaded.graph_compile(**options).run(X))


def extent_of(loaded, name):
    return extent_among(loaded.origin.files, loaded.tensors.entry(name))


def test_a_copy_runs_with_no_cache_and_no_writable_folder(path, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FBMODEL_CACHE_DIR", f"{os.devnull}/cache")
    monkeypatch.setattr("tempfile.tempdir", f"{os.devnull}/tmp")
    (tmp_path / "elsewhere").mkdir()
    copy = shutil.move(path, tmp_path / "elsewhere" / "n.fbm")
    for loaded in (fbmodel.load(copy), fbmodel.load(copy, mode="read"), fbmodel.load(copy.read_bytes())):
        assert (loaded.graph_compile_ahead(), factor(loaded)) == (True, 2)
    for prepare in (True, False):
        served = ModelStore(copy.parent, prepare=prepare).get("n")
        assert (served.prepared, factor_of(served.run(X))) == (True, 2)
    assert caplog.text == ""


@pytest.mark.usefixtures("writes_unnoticed")
def test_the_engine_reads_the_files_own_pages(path):
    run = fbmodel.load(path).graph_compile()
    extent = extent_of(fbmodel.load(path), "first")
    with open(path, "r+b") as file:
        file.seek(extent.offset)
        file.write((3 * extent.read(verify=False).view("f4")).tobytes())
    assert run.run(X)["y"][0, 0] == 6


def test_preparing_twice_gives_the_same_bytes(path, tmp_path):
    fbmodel.convert(path, tmp_path / "again.fbm", prepare=True)
    assert (tmp_path / "again.fbm").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("convolved", [False, pytest.param(True, marks=needs_lanes)])
def test_everything_else_gives_what_the_unprepared_file_gives(convolved):
    sides = (1, 1) if convolved else ()

    def linear(width):
        g = fbmodel.GraphBuilder()
        x, weight = g.input("x", "float32", ["n", 40, *sides]), g.parameter("w", random(width, 40, *sides))
        g.output(g.Conv(x, weight) if convolved else g.Gemm(x, weight, transB=1), "y")
        return g.model().module

    root = fbmodel.Module()
    root.add_module("a", linear(40))
    root.add_module("b", linear(20))
    g = fbmodel.GraphBuilder(root)
    hidden = g.call("a", g.input("x", "float32", ["n", 40, *sides]))
    g.output(hidden, "hidden", "float32", ["n", 40, *sides])
    g.output(g.call("b", hidden), "y", "float32", ["n", 20, *sides])
    model, feed = g.model(), {"x": random(3, 40, *sides)}
    loaded = prepared(model)
    assert interleaved_names(loaded) == ({"a.w", "b.w"} if convolved else set())
    assert fbmodel.export_onnx(loaded) == fbmodel.export_onnx(model)
    for options in ({}, {"method": "b.forward"}, {"outputs": ["hidden"]}):
        assert_close(loaded.graph_compile(**options).run(feed), fbmodel.compile(model, **options).run(feed))
    for changed in (model, loaded):
        changed.module.slot("a.w").value = random(40, 40, *sides) + 1
    assert_close(loaded.graph_compile().run(feed), fbmodel.compile(model).run(feed))


def test_a_plan_never_outlives_its_graph(path, tmp_path):
    assigned, written, rewired, labelled = (
        fbmodel.load(path, mode=m) for m in ("mmap", "cow", "mmap", "mmap")
    )
    for name in ("first", "second"):
        assigned.module.slot(name).value = 2.5 * assigned.tensors[name]
        written.tensors[name][...] *= 2.5
    graph = rewired.graph
    rewired.module["forward"] = graph.replace(outputs=graph.outputs[:1])
    assert (factor(assigned), factor(written), list(rewired.graph_compile().run(X))) == (5, 5, ["z"])
    fbmodel.save(assigned, tmp_path / "saved.fbm")
    assert factor(fbmodel.load(tmp_path / "saved.fbm")) == 5
    assert factor(prepared(written)) == 5
    labelled.metadata["note"] = "this changes nothing that a plan depends on"
    assert (labelled.graph_compile_ahead(), cache_files()) == (True, [])


@pytest.mark.parametrize(
    "change",
    [{"engine_version": "0.9"}, {"machine": "vax"}, {"lanes": 4}, {"lowering": 0}, {"kernel": False}],
    ids=lambda change: next(iter(change)),
)
def test_elsewhere_its_plan_is_passed_over_and_nothing_is_cached(path, caplog, change):
    # If the plan ran, these weights would show.
    rewrite(path, lambda plan: elsewhere(**change)(plan)._replace(weights=plan.weights[::-1]))
    there = plan_of(fbmodel.load(path)).platform
    here = platform.this_platform(interleaved=bool(there.lanes))
    for run in (fbmodel.load(path).graph_compile(), ModelStore(path).get("m")):
        assert (factor_of(run.run(X)), cache_files()) == (2, [])
    assert caplog.text.count(f"its plan is not used, because it is for {there}, and this is {here}") == 2


def test_elsewhere_it_can_be_prepared_in_the_cache(path, caplog):
    rewrite(path, elsewhere(engine_version="0.9"))
    assert fbmodel.load(path).graph_compile_ahead()
    assert (factor(fbmodel.load(path)), caplog.text) == (2, "")
    assert cache_files()[0].stat().st_size < path.stat().st_size / 8  # Interleaved weights still fit.


def test_only_a_plan_with_convolutions_belongs_to_a_class_of_processor(monkeypatch, caplog):
    products, convolutions = (prepared(scaling(2, convolved=convolved)) for convolved in (False, True))
    here = platform.this_platform()
    assert (here.lowering, here.kernel) == (platform.LOWERING, True)
    assert (plan_of(products).platform, plan_of(convolutions).platform) == (here._replace(lanes=0), here)
    monkeypatch.setattr(platform, "_lanes", lambda: 4)
    assert (factor(products), caplog.text) == (2, "")


@pytest.mark.slow
def test_avx512_and_avx2_run_each_others_files(python, tmp_path, monkeypatch):
    hiding = avx2.environment(tmp_path)
    if hiding is None:
        pytest.skip("needs AVX-512, and a way to hide it")
    g = fbmodel.GraphBuilder()
    image = g.Conv(g.input("x", "float32", [1, 32, 6, 6]), g.parameter("k", random(48, 32, 3, 3)))
    g.output(g.MatMul(g.Flatten(image), g.parameter("w", random(768, 50))), "y")
    fbmodel.save(g.model(), tmp_path / "plain.fbm")
    script = """
        import logging, sys, numpy as np, fbmodel
        from tests.runtime.plans import assert_close, plain_engine, plan_of, random
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        own, *others = sys.argv[1:]
        fbmodel.convert("plain.fbm", own, prepare=True)
        feed = {"x": random(1, 32, 6, 6)}
        for name in (own, *others):
            assert_close(fbmodel.compile(name).run(feed), plain_engine(fbmodel.load("plain.fbm"))(feed))
        print(plan_of(fbmodel.load(own)).platform.lanes)
    """
    assert python(script, "wide.fbm") == "16"
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", hiding["LD_PRELOAD"])
        warning, lanes = python(script, "narrow.fbm", "wide.fbm").splitlines()
    assert (lanes, "wide.fbm: its plan is not used" in warning) == ("8", True)
    assert "narrow.fbm: its plan is not used" in python(script, "wide.fbm", "narrow.fbm")


@needs_lanes
def test_a_number_of_lanes_that_gives_wrong_numbers_is_not_trusted(monkeypatch):
    real = platform.this_platform().lanes
    monkeypatch.setattr(platform, "_LANES", (24 - real,))
    assert platform._lanes.__wrapped__() == 0


@pytest.mark.slow
def test_weights_that_the_engine_packs_are_stored_once_and_never_cached(tmp_path, caplog):
    repo, file = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
    source, path = hub_folder(repo, file) / file, tmp_path / "m.fbm"
    fbmodel.convert(source, path, prepare=True)
    ids = np.arange(1000, 1024).reshape(2, 12)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    expected, loaded = fbmodel.compile(source).run(feed), fbmodel.load(path)
    assert not plan_of(loaded).runs_in_place
    assert path.stat().st_size < 1.05 * source.stat().st_size
    assert_close(loaded.graph_compile().run(feed), expected)
    served = ModelStore(path).get("m")
    assert_close(served.run(feed), expected)
    assert (served.prepared, loaded.graph_compile_ahead(), cache_files(), caplog.text) == (
        False,
        True,
        [],
        "",
    )


def test_a_compile_checks_the_plan_and_the_weights(path):
    content, loaded = path.read_bytes(), fbmodel.load(path)
    plan, weight = plan_of(loaded).graph.extent, extent_of(loaded, "second")
    replace(path, flipped(content, plan.offset + 20))
    with pytest.raises(fbmodel.ChecksumError):
        fbmodel.load(path).graph_compile()
    replace(path, flipped(content, weight.offset + 3))
    for answer in (
        fbmodel.load(path).graph_compile,
        fbmodel.load(path, verify=True).graph_compile,
        fbmodel.load(path).graph_compile_ahead,
        lambda: ModelStore(path.parent).get("m"),
    ):
        with pytest.raises(fbmodel.ChecksumError, match="second"):
            answer()


def test_a_worker_imports_little(path, python):
    script = """
        import sys, numpy as np, onnxruntime, fbmodel
        before = set(sys.modules)
        print(fbmodel.load("m.fbm").graph_compile().run({"x": np.ones((1, 64), np.float32)})["z"][0, 0])
        print(*set(sys.modules) - before)
    """
    answer, *imported = python(script).split()
    assert answer == "-4.0"
    assert {name for name in imported if not name.startswith("fbmodel.")} <= {"bisect", "_bisect", "zlib"}
    assert [name for name in imported if "passes" in name or "cach" in name or "program" in name] == []


@pytest.mark.parametrize(
    ("model", "target", "message"),
    [(scaling(2), "m.onnx", "only an .fbm file"), ({"w": np.ones(2)}, "m.fbm", "no graph to prepare")],
)
def test_what_cannot_be_prepared_is_refused(tmp_path, model, target, message):
    with pytest.raises(fbmodel.SerializationError, match=message):
        fbmodel.save(model, tmp_path / target, prepare=True)
    assert os.listdir(tmp_path) == []


def test_a_fault_of_the_model_is_raised_in_its_own_words():
    g = fbmodel.GraphBuilder()
    g.output(g.MatMul(g.input("x", "float32", [2, 64]), g.parameter("w", random(32, 32))), "y")
    with pytest.raises(fbmodel.ExecutionError, match=r"cannot compile forward.*MatMul"):
        prepared(g.model())


def test_a_method_that_cannot_run_alone_gets_no_plan(caplog):
    model = scaling(2)
    g = fbmodel.GraphBuilder(model.module)
    g.output(g.Neg(g.input("untyped", None)), "y")
    model.module.add_method("helper", g.graph())
    loaded = prepared(model)
    assert [plan.method for plan in loaded.origin.contents.plans(None)] == ["forward"]
    assert (factor(loaded), "helper is not prepared" in caplog.text) == (2, True)


def test_no_plan_is_written_that_would_be_passed_over(caplog):
    g = fbmodel.GraphBuilder()
    g.output(g.StringNormalizer(g.input("x", "string", [1]), locale="C", case_change_action="UPPER"), "y")
    loaded = prepared(g.model())
    assert (loaded.origin.contents.plans(None), "forward is not prepared" in caplog.text) == ([], True)


def returning(nodes, initializers=()):
    outputs = [onnx.helper.make_tensor_value_info(name, 1, None) for name in "zy"]
    x = onnx.helper.make_tensor_value_info("x", 1, None)
    nodes = [*nodes, *(onnx.helper.make_node("Identity", ["stolen"], [name]) for name in "zy")]
    opsets = [onnx.helper.make_opsetid(*opset) for opset in (("", 21), ("com.microsoft", 1))]
    graph = onnx.helper.make_graph(nodes, "g", [x], outputs, initializers)
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def external(name, location):
    tensor = onnx.TensorProto(name=name, data_type=1, dims=[512], data_location=onnx.TensorProto.EXTERNAL)
    for key, value in (("location", location), ("offset", "0"), ("length", "2048")):
        tensor.external_data.add(key=key, value=value)
    return tensor


def in_a_branch(location):
    value = onnx.helper.make_tensor_value_info("out", 1, None)
    copy = onnx.helper.make_node("Identity", ["inner"], ["out"])
    branch = onnx.helper.make_graph([copy], "b", [], [value], [external("inner", location)])
    choice = onnx.helper.make_node("If", ["yes"], ["stolen"], then_branch=branch, else_branch=branch)
    return returning([choice], [onnx.numpy_helper.from_array(np.array(True), "yes")])


CRAFTED = {
    "initializer": lambda file: returning([], [external("stolen", file)]),
    "constant": lambda file: returning(
        [onnx.helper.make_node("Constant", [], ["stolen"], value=external("c", file))]
    ),
    "branch": in_a_branch,
}


@pytest.mark.parametrize("has_weights", [True, False])
@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("case", CRAFTED)
def test_a_crafted_plan_opens_no_other_file(path, monkeypatch, caplog, case, finished, has_weights):
    monkeypatch.chdir(path.parent)
    np.full(512, 7, "f4").tofile("secret")
    proto = CRAFTED[case]("secret")
    assert onnxruntime.InferenceSession(proto.SerializeToString()).run(None, X)[0][0] == 7
    rewrite(
        path,
        lambda plan: with_graph(proto)(plan)._replace(
            finished=finished, weights=plan.weights if has_weights else ()
        ),
    )
    assert factor(fbmodel.load(path)) == 2
    assert "its plan is not used" in caplog.text


@pytest.mark.parametrize(
    ("word", "proto"),
    [
        (
            "EPContext",
            returning(
                [
                    onnx.helper.make_node(
                        "EPContext",
                        ["x"],
                        ["stolen"],
                        domain="com.microsoft",
                        embed_mode=0,
                        ep_cache_context="other.bin",
                    )
                ]
            ),
        ),
        (
            "StringNormalizer",
            returning([onnx.helper.make_node("StringNormalizer", ["x"], ["stolen"], locale="/tmp/locale")]),
        ),
        ("_ORT_MEM_ADDR_", returning([], [external("stolen", "*/_ORT_MEM_ADDR_/*")])),
    ],
)
def test_a_plan_that_could_reach_outside_never_gets_to_the_engine(path, caplog, word, proto):
    rewrite(path, with_graph(proto))
    assert factor(fbmodel.load(path)) == 2
    assert f"it names {word}" in caplog.text


def test_a_strangers_plan_can_be_left_out(path, tmp_path):
    rewrite(path, lambda plan: plan._replace(weights=plan.weights[::-1]))
    assert fbmodel.load(path).graph_compile().run(X)["y"][0, 0] == -2
    assert factor_of(fbmodel.compile(fbmodel.load(path).model).run(X)) == 2
    fbmodel.convert(path, tmp_path / "own.fbm", prepare=True)
    assert factor(fbmodel.load(tmp_path / "own.fbm")) == 2
