"""A prepared file runs from its own bytes, and is still the whole model."""

import os
import shutil

import numpy as np
import pytest

import fbmodel
from fbmodel.formats.fbm.writer import Draft
from fbmodel.runtime import platform
from fbmodel.serving import ModelStore
from tests.runtime.plans import (
    assert_close,
    blocked_names,
    needs_blocks,
    onnx,
    onnxruntime,
    plan_of,
    prepared,
    random,
)
from tests.serving.models import X, cache_files, cache_is_mapped, factor_of, flipped, replace, scaling
from tests.support import hub_folder
from tools import avx2

pytestmark = needs_blocks


@pytest.fixture
def path(tmp_path):
    fbmodel.save(scaling(2), tmp_path / "m.fbm", prepare=True)
    return tmp_path / "m.fbm"


def factor(loaded, **options):
    return factor_of(loaded.graph_compile(**options).run(X))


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


def test_the_engine_reads_the_files_own_pages(path):
    run = fbmodel.load(path).graph_compile()
    extent = fbmodel.load(path).tensors.entry("first").extent
    with open(path, "r+b") as file:
        file.seek(extent.offset)
        file.write((3 * extent.read(verify=False).view("f4")).tobytes())
    assert run.run(X)["y"][0, 0] == 6


def test_preparing_twice_gives_the_same_bytes(path, tmp_path):
    fbmodel.convert(path, tmp_path / "again.fbm", prepare=True)
    assert (tmp_path / "again.fbm").read_bytes() == path.read_bytes()


def test_everything_else_gives_what_the_unprepared_file_gives():
    def linear(width):
        g = fbmodel.GraphBuilder()
        g.output(g.MatMul(g.input("x", "float32", ["n", 40]), g.parameter("w", random(40, width))), "y")
        return g.model().module

    root = fbmodel.Module()
    root.add_module("a", linear(40))
    root.add_module("b", linear(20))
    g = fbmodel.GraphBuilder(root)
    hidden = g.call("a", g.input("x", "float32", ["n", 40]))
    g.output(hidden, "hidden", "float32", ["n", 40])
    g.output(g.call("b", hidden), "y", "float32", ["n", 20])
    model, feed = g.model(), {"x": random(3, 40)}
    loaded = prepared(model)
    assert blocked_names(loaded) == {"a.w", "b.w"}
    assert fbmodel.export_onnx(loaded) == fbmodel.export_onnx(model)
    for options in ({}, {"method": "b.forward"}, {"outputs": ["hidden"]}):
        assert_close(loaded.graph_compile(**options).run(feed), fbmodel.compile(model, **options).run(feed))
    for changed in (model, loaded):
        changed.module.slot("a.w").value = random(40, 40) + 1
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


@pytest.mark.parametrize("change", ["engine", "block"])
def test_elsewhere_it_runs_through_the_cache_and_says_why(path, monkeypatch, caplog, change):
    here = platform.this_platform()
    there = here._replace(engine_version="0.9") if change == "engine" else here._replace(block=4)
    rewrite(path, lambda plan: plan._replace(platform=there))
    run = fbmodel.load(path).graph_compile()
    assert (factor_of(run.run(X)), len(cache_files())) == (2, 1)
    assert f"it is for {there}, and this is {here}" in caplog.text
    assert cache_files()[0].stat().st_size < path.stat().st_size / 8  # The blocks themselves still fit.
    monkeypatch.setenv("FBMODEL_CACHE_DIR", f"{os.devnull}/cache")
    assert factor(fbmodel.load(path)) == 2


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
        from tests.runtime.plans import assert_close, plan_of, random
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        own, *others = sys.argv[1:]
        fbmodel.convert("plain.fbm", own, prepare=True)
        feed = {"x": random(1, 32, 6, 6)}
        for name in (own, *others):
            assert_close(fbmodel.compile(name).run(feed), fbmodel.compile("plain.fbm").run(feed))
        print(plan_of(fbmodel.load(own)).platform.block)
    """
    assert python(script, "wide.fbm") == "16"
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", hiding["LD_PRELOAD"])
        warning, block = python(script, "narrow.fbm", "wide.fbm").splitlines()
    assert (block, "wide.fbm: its plan is not used" in warning) == ("8", True)
    assert "narrow.fbm: its plan is not used" in python(script, "wide.fbm", "narrow.fbm")


def test_a_block_size_that_gives_wrong_numbers_is_not_trusted(monkeypatch):
    real = platform.this_platform().block
    monkeypatch.setattr(platform, "_BLOCKS", (24 - real,))
    assert platform._block.__wrapped__() == 0


def test_packed_weights_go_through_the_cache_beside_blocked_ones(tmp_path, caplog):
    repo, file = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
    source, path = hub_folder(repo, file) / file, tmp_path / "m.fbm"
    fbmodel.convert(source, path, prepare=True)
    ids = np.arange(1000, 1024).reshape(2, 12)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    expected, loaded = fbmodel.compile(source).run(feed), fbmodel.load(path)
    assert not plan_of(loaded).runs_in_place
    assert path.stat().st_size < 1.05 * source.stat().st_size
    assert_close(loaded.graph_compile().run(feed), expected)
    assert (cache_files(), loaded.graph_compile_ahead()) == ([], True)
    run = loaded.graph_compile()
    assert_close(run.run(feed), expected)
    assert (cache_is_mapped(), caplog.text) == (True, "")


def test_a_compile_checks_the_plan_and_a_store_the_weights(path):
    content, loaded = path.read_bytes(), fbmodel.load(path)
    plan, weight = plan_of(loaded).graph.extent, loaded.tensors.entry("second").extent
    replace(path, flipped(content, plan.offset + 20))
    with pytest.raises(fbmodel.ChecksumError):
        fbmodel.load(path).graph_compile()
    replace(path, flipped(content, weight.offset + 3))
    assert fbmodel.load(path).graph_compile().run(X)["y"][0, 0] == 2
    for answer in (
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
    assert [plan.method for plan in loaded._state()[1].contents.plans(None)] == ["forward"]
    assert (factor(loaded), "helper is not prepared" in caplog.text) == (2, True)


def test_no_plan_is_written_that_would_be_passed_over(caplog):
    g = fbmodel.GraphBuilder()
    g.output(g.StringNormalizer(g.input("x", "string", [1]), locale="C", case_change_action="UPPER"), "y")
    loaded = prepared(g.model())
    assert (loaded._state()[1].contents.plans(None), "forward is not prepared" in caplog.text) == ([], True)


def rewrite(path, change):
    loaded = fbmodel.load(path, mode="read")
    Draft(loaded.model, fbmodel.GraphDumpConfig(), [change(plan_of(loaded))]).write(fbmodel.OutputFile(path))


def with_graph(proto):
    return lambda plan: plan._replace(graph=np.frombuffer(proto.SerializeToString(), np.uint8))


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
