"""Plans in the cache. Most tests use convolutions, since an entry holds no other weights."""

import json
import logging
import os
import subprocess
import sys

import numpy as np
import pytest

import fbmodel
from fbmodel.formats import fbm
from fbmodel.runtime import platform, starting
from tests.runtime.plans import assert_close, needs_lanes, plain_engine, random
from tests.serving.models import (
    WIDTH,
    X,
    cache_files,
    cache_folder,
    cache_is_mapped,
    factor_of,
    flipped,
    overwrite,
    replace,
    save_scaling,
    scaling,
)
from tests.support import ROOT, WINDOWS, hub_folder, optional

onnxruntime = optional("onnxruntime")


@pytest.fixture
def path(tmp_path):
    save_scaling(tmp_path / "m.fbm", 2, convolved=True)
    return tmp_path / "m.fbm"


def both_routes(path, caplog, **options):
    loaded = fbmodel.load(path)
    direct = loaded.graph_compile(**options)
    assert loaded.graph_compile_ahead(**options)
    ahead = fbmodel.load(path).graph_compile(**options)
    assert "not prepared" not in caplog.text
    assert (ahead.inputs, ahead.outputs) == (direct.inputs, direct.outputs)
    return direct, ahead


def assert_same_results(routes, inputs):
    direct, ahead = (route.run(inputs) for route in routes)
    assert_close(ahead, direct)


@needs_lanes
def test_preparing_keeps_output_names_order_and_ids(path, caplog):
    _, ahead = both_routes(path, caplog)
    assert cache_is_mapped()
    assert list(ahead.outputs) == fbmodel.load(path).output_var_list
    assert list(ahead.run(X)) == ["z", "y"]
    assert factor_of(ahead.run(X)) == 2


def test_each_request_has_one_entry_whatever_the_threads(path, caplog):
    loaded = fbmodel.load(path)
    loaded.graph_compile_ahead()
    [entry] = cache_files()
    inode = entry.stat().st_ino
    assert loaded.graph_compile_ahead(threads=1, providers=["CPUExecutionProvider"])
    assert [file.stat().st_ino for file in cache_files()] == [inode]
    assert list(both_routes(path, caplog, outputs=["y"])[1].run(X)) == ["y"]
    assert list(both_routes(path, caplog, outputs=["y", "z"])[1].run(X)) == ["y", "z"]
    assert len(cache_files()) == 3


@needs_lanes
@pytest.mark.parametrize("change", ["engine", "machine", "lanes", "lowering", "kernel"])
def test_an_entry_is_not_used_on_another_platform(path, monkeypatch, change):
    fbmodel.load(path).graph_compile_ahead()
    changes = {
        "engine": (onnxruntime, "__version__", "99.0"),
        "machine": (platform, "machine", lambda: ("vax",)),
        "lanes": (platform, "_lanes", lambda: 4),
        "lowering": (platform, "LOWERING", platform.LOWERING + 1),
        "kernel": (platform, "chosen_path", lambda: None),
    }
    monkeypatch.setattr(*changes[change])
    run = fbmodel.load(path).graph_compile()
    assert (factor_of(run.run(X)), cache_is_mapped()) == (2, False)


def test_branches_small_weights_and_long_shape_like_inputs(tmp_path, caplog):
    g = fbmodel.GraphBuilder()
    x, flag = g.input("x", "float32", [2, 200]), g.input("flag", "bool", [])
    outer = g.parameter("outer", random(200, 200))
    branches = {}
    for name in ("then_branch", "else_branch"):
        branch = g.subgraph(name)
        # The engine folds this product, and so makes a weight of its own inside the branch.
        folded = branch.Mul(branch.constant(random(200, 200)), float(len(branches) + 2))
        branch.output(branch.MatMul(branch.MatMul(x, outer), folded), dtype="float32")
        branches[name] = branch
    g.output(g.If(flag, **branches), "chosen")
    narrow = g.MatMul(x, g.parameter("narrow", random(200, 4)))
    g.output(g.MatMul(narrow, g.parameter("small", random(4, 4))), "tiny")
    g.output(g.Split(x, np.ones(200, np.int64), axis=1, outputs=200)[7], "column")
    fbmodel.save(g.model(), tmp_path / "m.fbm")
    routes = both_routes(tmp_path / "m.fbm", caplog)
    for flag in (True, False):
        assert_same_results(routes, {"x": random(2, 200), "flag": np.array(flag)})


def test_unusual_types_and_outputs(tmp_path, caplog):
    g = fbmodel.GraphBuilder()
    index = g.input("index", "int64", ["n"])
    items = g.input("items", fbmodel.SequenceType(fbmodel.TensorType("float32", (None,))))
    g.input("unused", "float32", [1])
    g.output(g.Gather(g.parameter("words", np.array([f"word {i}" for i in range(500)], "T")), index), "word")
    nibbles = g.parameter("nibbles", fbmodel.PackedTensor("int4", [4097], np.arange(2049).astype(np.uint8)))
    g.output(g.DequantizeLinear(nibbles, g.Cast(g.Size(index), to=1)), "scaled")
    g.output(g.Cast(index, to=fbmodel.DType.BFLOAT16.onnx), "narrow")
    g.output(g.parameter("constant", random(40, 40)), "weight")
    g.output(g.SequenceLength(items), "count")
    fbmodel.save(g.model(), tmp_path / "m.fbm")
    inputs = {"index": np.array([3, 499]), "items": [random(2)], "unused": random(1)}
    wanted = ["word", "scaled", "weight", "count"]
    assert_same_results(both_routes(tmp_path / "m.fbm", caplog, outputs=wanted), inputs)
    assert_same_results(both_routes(tmp_path / "m.fbm", caplog, outputs=["narrow"]), inputs)


def test_a_model_without_weights(tmp_path, caplog):
    g = fbmodel.GraphBuilder()
    g.output(g.Neg(g.input("x", "float32")), "y")
    fbmodel.save(g.model(), tmp_path / "m.fbm")
    assert_same_results(both_routes(tmp_path / "m.fbm", caplog), X)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_module_that_is_not_to_be_optimized_is_not_rewritten(tmp_path, caplog, optimize):
    g = fbmodel.GraphBuilder(fbmodel.Module(optimize=optimize))
    product = g.MatMul(g.input("x", "float32", [2, WIDTH]), g.parameter("w", random(WIDTH, WIDTH)))
    g.output(g.Add(product, g.parameter("b", random(WIDTH))), "y")
    fbmodel.save(g.model(), tmp_path / "m.fbm")
    assert_same_results(both_routes(tmp_path / "m.fbm", caplog), X)
    entry = cache_files()[0].read_bytes()
    assert (b"Add" in entry, b"MatMul" in entry, b"Linear" in entry) == (not optimize, not optimize, optimize)


def test_an_onnx_file_is_stale_once_its_external_data_changes(tmp_path, caplog):
    for name, factor in (("m", 2), ("other", 3)):
        fbmodel.save(scaling(factor), tmp_path / f"{name}.onnx", external_data=True)
    assert_same_results(both_routes(tmp_path / "m.onnx", caplog), X)
    [data], [other] = (tmp_path.glob(f"{name}.onnx?*") for name in ("m", "other"))
    os.replace(other, data)
    assert factor_of(fbmodel.load(tmp_path / "m.onnx").graph_compile().run(X)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm_gives_the_same_results(tmp_path, caplog, file):
    source = hub_folder("Xenova/all-MiniLM-L6-v2", f"onnx/{file}") / "onnx" / file
    fbmodel.convert(source, tmp_path / "m.fbm")
    ids = np.arange(1000, 1024).reshape(2, 12)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    assert_same_results(routes := both_routes(tmp_path / "m.fbm", caplog), inputs)
    [expected] = onnxruntime.InferenceSession(source).run(None, inputs)
    assert_close(routes[1].run(inputs), {"last_hidden_state": expected})
    assert cache_files()[0].stat().st_size < 0.02 * source.stat().st_size


def test_a_prepared_worker_imports_no_onnx_and_decodes_no_graph(path, python):
    fbmodel.load(path).graph_compile_ahead()
    script = """
        import sys, numpy as np, fbmodel.serving
        loaded = fbmodel.load("m.fbm")
        assert loaded.graph_compile_ahead()
        for run in (loaded.graph_compile(), fbmodel.serving.ModelStore(".").get("m")):
            print(run.run({"x": np.ones((1, 64), np.float32)})["z"][0, 0])
        print({"onnx", "ml_dtypes", "fbmodel.formats.fbm.program_reader"} & set(sys.modules))
    """
    assert python(script).split() == ["-4.0", "-4.0", "set()"]


WORKER = """
import json, sys, numpy as np, onnx, onnxruntime, fbmodel
from fbmodel.runtime import entry_writer

def memory():
    fields = (line.split() for line in open("/proc/self/smaps_rollup"))
    return {name: int(amount) * 1024 for name, amount, *_ in fields if name in ("Anonymous:", "Pss_File:")}

def in_step():
    print(json.dumps(memory() | {"builds": len(builds)}), flush=True)
    input()

builds, build = [], entry_writer.build_entry
entry_writer.build_entry = lambda *args: builds.append(build(*args))
fbmodel.load("warm.fbm").graph_compile(threads=1).run({"x": np.ones((1, 64), np.float32)})
in_step(), in_step()
loaded = fbmodel.load("m.fbm")
if sys.argv[1] == "ahead":
    loaded.graph_compile_ahead()
run = loaded.graph_compile(threads=1)
assert run.run({"x": np.ones((1, 3008), np.float32)})["z"][0, 0] == -4
in_step(), in_step()
"""


def growth_of_workers(folder, count, route):
    """How much each figure grows, summed over workers that all compile at once."""
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True, "bufsize": 1}
    command = [sys.executable, "-c", WORKER, route]
    workers = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        for _ in range(count)
    ]
    steps = []
    try:
        for step in range(4):
            for worker in workers if step else ():
                worker.stdin.write("\n")
            steps.append([json.loads(worker.stdout.readline()) for worker in workers])
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    _, before, _, after = steps
    return {key: sum(a[key] - b[key] for a, b in zip(after, before, strict=True)) for key in after[0]}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_share_the_matrices_of_a_file_that_nobody_prepared(tmp_path):
    save_scaling(tmp_path / "warm.fbm", 2)
    save_scaling(tmp_path / "m.fbm", 2, width=3008)
    weights, growth = (tmp_path / "m.fbm").stat().st_size, growth_of_workers(tmp_path, 2, "direct")
    assert (growth["Anonymous:"] < 2 * 0.05 * weights, cache_files()) == (True, [])
    assert 0.9 * weights < growth["Anonymous:"] + growth["Pss_File:"] < 1.35 * weights


@pytest.mark.slow
@needs_lanes
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_that_start_together_prepare_once_and_share_the_weights(tmp_path):
    save_scaling(tmp_path / "warm.fbm", 2, convolved=True)
    save_scaling(tmp_path / "m.fbm", 2, width=3008, convolved=True)
    weights = (tmp_path / "m.fbm").stat().st_size
    assert growth_of_workers(tmp_path, 1, "direct")["Anonymous:"] > 0.9 * weights
    growth = growth_of_workers(tmp_path, 4, "ahead")
    assert growth["builds"] == 1
    assert growth["Anonymous:"] < 4 * 0.05 * weights
    assert 0.9 * weights < growth["Anonymous:"] + growth["Pss_File:"] < 1.35 * weights


def mixed(rows):
    """A table and a matrix for our operators, and a matrix that the engine packs."""
    g = fbmodel.GraphBuilder()
    x = g.MatMul(
        g.Gather(g.parameter("table", random(rows, 64)), g.input("ids", "int64", ["n"])),
        g.parameter("w", random(64, 64)),
    )
    g.output(x, "ours")
    codes = g.parameter("codes", (random(64, 64) * 20).astype(np.int8))
    g.output(g.MatMulInteger(g.Cast(g.Abs(x), to=2), codes), "packed")
    return g.model()


@pytest.mark.parametrize("outputs", [["ours"], ["ours", "packed"]])
@pytest.mark.parametrize(
    ("file", "options"),
    [("m.fbm", {}), ("m.fbm", {"prepare": True}), ("m.onnx", {"external_data": True}), ("m.onnx", {})],
)
@pytest.mark.usefixtures("writes_unnoticed")
def test_an_entry_borrows_every_matrix(tmp_path, caplog, file, options, outputs):
    fbmodel.save(mixed(4000), tmp_path / file, **options)
    routes, feed = both_routes(tmp_path / file, caplog, outputs=outputs), {"ids": np.array([0, 3999])}
    assert_same_results(routes, feed)
    assert_close(routes[1].run(feed), {name: plain_engine(mixed(4000))(feed)[name] for name in outputs})
    assert cache_files()[0].stat().st_size < 64 * 64  # The least of the matrices.
    overwrite(max(tmp_path.glob("m.*"), key=os.path.getsize), random(4000, 64)[0], np.zeros(64, "f4"))
    assert not routes[1].run(feed)["ours"][0].any()


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.usefixtures("writes_unnoticed")
def test_an_entry_borrows_from_any_offset(tmp_path, caplog, shift):
    proto, weight = fbmodel.export_onnx(scaling(2)), 2 * np.eye(WIDTH, dtype="f4")
    proto.doc_string = "-" * (1 + shift)  # It comes before the weights.
    (path := tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    routes = both_routes(path, caplog)
    assert cache_files()[0].stat().st_size < weight.nbytes / 4
    overwrite(path, weight, 3 * weight)
    assert [route.run(X)["y"][0, 0] for route in routes] == [6, 6]


@needs_lanes
@pytest.mark.usefixtures("writes_unnoticed")
def test_an_entry_holds_the_kernels_of_convolutions_and_no_matrix(tmp_path, caplog):
    g, kernel, weight = fbmodel.GraphBuilder(), random(32, 32, 3, 3), random(32, 1000)
    x = g.Conv(g.input("x", "float32", [1, 32, 3, 3]), g.parameter("k", kernel))
    g.output(g.MatMul(g.Flatten(x), g.parameter("w", weight)), "y")
    fbmodel.save(g.model(), tmp_path / "m.fbm")
    (_, ahead), feed = both_routes(tmp_path / "m.fbm", caplog), {"x": random(1, 32, 3, 3)}
    assert kernel.nbytes < cache_files()[0].stat().st_size < 1.2 * kernel.nbytes
    overwrite(tmp_path / "m.fbm", kernel, 0 * kernel)
    assert_close(ahead.run(feed), plain_engine(g.model())(feed))
    overwrite(tmp_path / "m.fbm", weight, 0 * weight)
    assert not ahead.run(feed)["y"].any()


def test_an_entry_is_hashed_again_only_if_it_was_written_to(path, monkeypatch):
    fbmodel.load(path).graph_compile_ahead()
    hashed, verify = [], fbm._verify
    monkeypatch.setattr(fbm, "_verify", lambda tensors: hashed.append(verify(tensors)))
    counts = []
    for touch in (False, True, False):
        if touch:
            os.utime(cache_files()[0], ns=(10**18,) * 2)
        assert factor_of(fbmodel.load(path).graph_compile().run(X)) == 2
        counts.append(len(hashed))
    assert counts == [0, 1, 1]


@needs_lanes
def test_a_store_checks_an_entry_that_looks_untouched(path):
    fbmodel.load(path).graph_compile_ahead()
    [entry] = cache_files()
    marked = entry.stat().st_mtime_ns
    replace(entry, flipped(entry.read_bytes(), -1))
    os.utime(entry, ns=(marked, marked))
    assert fbmodel.load(path).graph_compile().run(X)["z"][0, -1] != -4
    for run in (
        fbmodel.load(path, verify=True).graph_compile(),
        fbmodel.serving.ModelStore(path.parent).get("m"),
    ):
        assert factor_of(run.run(X)) == 2


def test_a_stale_entry_is_passed_over_and_then_replaced(path, caplog):
    old = fbmodel.load(path)
    old.graph_compile_ahead()
    running = old.graph_compile()
    save_scaling(path, 3, convolved=True)
    assert factor_of(fbmodel.load(path).graph_compile().run(X)) == 3
    assert "stale" in caplog.text
    assert fbmodel.load(path).graph_compile_ahead()
    assert not old.graph_compile_ahead()
    assert "changed since it was loaded" in caplog.text
    assert len(cache_files()) == 1
    runs = running, old.graph_compile(), fbmodel.load(path).graph_compile()
    assert [factor_of(run.run(X)) for run in runs] == [2, 2, 3]


def test_a_file_that_claims_the_same_hash_gets_no_answer_from_the_entry(path):
    fbmodel.load(path).graph_compile_ahead()
    content_hash, content = fbmodel.load(path).content_hash, path.read_bytes()
    for weight in fbmodel.load(path).tensors.values():
        content = content.replace(weight.tobytes(), (1.5 * weight).tobytes())
    replace(path, content)
    assert fbmodel.load(path).content_hash == content_hash
    with pytest.raises(fbmodel.ChecksumError):
        fbmodel.load(path).graph_compile().run(X)


DAMAGE = {
    "header": lambda content: flipped(content, 3),
    "weight": lambda content: flipped(content, 4 * WIDTH * WIDTH + 3),
    "graph": lambda content: flipped(content, content.index(b"ReorderInput")),
    "signature": lambda content: flipped(content, content.index(b"batch")),
    "last weight": lambda content: flipped(content, -30),
    "end missing": lambda content: content[:-5000],
    "start missing": lambda content: content[5000:],
    "empty": lambda content: b"",
}


@needs_lanes
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_gives_a_right_result_and_is_repaired(path, caplog, damage):
    fbmodel.load(path).graph_compile_ahead()
    [entry] = cache_files()
    replace(entry, DAMAGE[damage](entry.read_bytes()))
    assert factor_of(fbmodel.load(path).graph_compile().run(X)) == 2
    assert [(r.levelno, "damaged" in r.message) for r in caplog.records] == [(logging.WARNING, True)]
    caplog.clear()
    assert fbmodel.load(path).graph_compile_ahead()
    run = fbmodel.load(path).graph_compile()
    assert (factor_of(run.run(X)), cache_is_mapped(), caplog.text) == (2, True, "")


def test_an_entry_that_is_swapped_while_the_engine_opens_it_is_not_used(path, tmp_path, monkeypatch, caplog):
    save_scaling(tmp_path / "other.fbm", 3, convolved=True)
    fbmodel.load(tmp_path / "other.fbm").graph_compile_ahead()
    other = cache_files()[0].rename(tmp_path / "other.entry")
    fbmodel.load(path).graph_compile_ahead()
    create = starting.create_session
    monkeypatch.setattr(
        starting, "create_session", lambda *args: other.replace(cache_files()[0]) and create(*args)
    )
    assert factor_of(fbmodel.load(path).graph_compile().run(X)) == 2
    assert (other.exists(), caplog.text) == (False, "")


@needs_lanes
@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("FBMODEL_CACHE_DIR", f"{os.devnull}/cache", "Path not found" if WINDOWS else "Not a directory"),
        ("FBMODEL_CACHE_LIMIT", "1kB", "FBMODEL_CACHE_LIMIT allows 1,000"),
        ("FBMODEL_CACHE_LIMIT", "34kB", "FBMODEL_CACHE_LIMIT allows 34,000"),
        ("FBMODEL_CACHE_LIMIT", "lots", "'lots' is not a size"),
    ],
)
def test_an_unusable_cache_gives_a_right_result_and_says_why(
    path, monkeypatch, caplog, variable, value, reason
):
    folder = cache_folder()
    monkeypatch.setenv(variable, value)
    loaded = fbmodel.load(path)
    assert loaded.graph_compile_ahead() is False
    assert reason in caplog.text
    served = fbmodel.serving.ModelStore(path.parent).get("m")
    assert factor_of(loaded.graph_compile().run(X)) == factor_of(served.run(X)) == 2
    assert (served.prepared, list(folder.iterdir())) == (False, [])


@pytest.mark.slow
@needs_lanes
@pytest.mark.parametrize("room", [100, 20_000, 34_000])
def test_a_full_disk_leaves_nothing_behind(path, python, room):
    script = """
        import resource, sys, fbmodel
        from tests.serving.models import X, factor_of
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
        loaded = fbmodel.load("m.fbm")
        print(loaded.graph_compile_ahead(), factor_of(loaded.graph_compile().run(X)))
    """
    assert (python(script, room), cache_files()) == ("False 2.0", [])


def test_an_entry_that_the_engine_refuses_is_not_kept(path, monkeypatch, caplog):
    monkeypatch.setattr(
        "fbmodel.runtime.entry_reader.start",
        lambda plan, request: starting.start(plan._replace(graph=plan.graph[:-9]), request),
    )
    assert not fbmodel.load(path).graph_compile_ahead()
    assert ("the engine refused" in caplog.text, cache_files()) == (True, [])


def test_a_cache_behind_a_symlink_works(path, tmp_path, monkeypatch, caplog):
    (tmp_path / "link").symlink_to(cache_folder())
    monkeypatch.setenv("FBMODEL_CACHE_DIR", str(tmp_path / "link"))
    assert_same_results(both_routes(path, caplog), X)


def test_a_model_that_may_differ_from_its_file_bypasses_the_cache(path, caplog):
    fbmodel.load(path).graph_compile_ahead()
    assigned, written = fbmodel.load(path), fbmodel.load(path, mode="cow")
    for name in ("first", "second"):
        assigned.module.slot(name).value = 2.5 * assigned.tensors[name]
        written.tensors[name][...] *= 2.5
    save_scaling(path.with_name("five.fbm"), 5)
    for loaded in (assigned, written, fbmodel.load(path.with_name("five.fbm").read_bytes())):
        assert not loaded.graph_compile_ahead()
        assert factor_of(loaded.graph_compile().run(X)) == 5
    assert caplog.text.count("is not prepared") == 3
    assert factor_of(fbmodel.load(path).graph_compile().run(X)) == 2


def test_a_fault_of_the_model_is_raised_and_not_cached(path):
    replace(path, flipped(path.read_bytes(), -100))
    with pytest.raises(fbmodel.ChecksumError, match="second"):
        fbmodel.load(path).graph_compile_ahead()
    g = fbmodel.GraphBuilder()
    g.output(g.MatMul(g.input("x", "float32", [2, 3]), random(4, 4)), "y")
    fbmodel.save(g.model(), path)
    with pytest.raises(fbmodel.ExecutionError, match="MatMul"):
        fbmodel.load(path).graph_compile_ahead()
    assert cache_files() == []
