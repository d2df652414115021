"""A graph gives the same plan wherever that plan fits, so `verify` and `sign` can refuse any other."""

import json
import os
import platform
import sys
from unittest import mock

import numpy as np
import pytest
import xxhash
from click.testing import CliRunner

import fbmodel
from fbmodel.cli import main
from fbmodel.formats.fbm.writer import FileWriter
from fbmodel.ir.plan import Use
from fbmodel.ir.tensors import copy_stored_bytes, stored_bytes
from fbmodel.runtime.kernels.library import usable_paths
from fbmodel.runtime.lowering import lowered_plan
from fbmodel.runtime.platform import LOWERING
from fbmodel.runtime.request import CompileRequest
from fbmodel.serializer.audit import audited
from tests.formats.fbm.planned import counting
from tests.models import full_model, saved
from tests.runtime.plans import (
    deriving_here,
    elsewhere,
    graph_of,
    onnx,
    plan_of,
    prepared,
    rewrite,
    with_graph,
)
from tests.serving.models import BUILT, scaling
from tests.support import ROOT, hub_folder
from tests.tuning import key_pair, tuned
from tools import avx2


def counter(activation="Relu"):
    """It has two matrices of one shape, a constant that stays inside the plan, and state."""
    g = fbmodel.GraphBuilder()
    x, total = (g.input(name, "float32", [2, 32]) for name in ("x", "total"))
    x = getattr(g, activation)(g.MatMul(x, g.parameter("first", counting(32, 32))))
    y = g.Gemm(x, g.parameter("second", -counting(32, 32)), g.parameter("bias", counting(32)), transB=1)
    g.output(g.Mul(y, np.float32(0.3)), "y", "float32", [2, 32])
    g.output(g.Add(total, y), "sum", "float32", [2, 32])
    g.module.add_method("forward", fbmodel.Method(g.graph(), state={"total": "sum"}))
    return fbmodel.Model(module=g.module)


@pytest.fixture
def path(tmp_path):
    fbmodel.save(counter(), tmp_path / "m.fbm", prepare=True)
    return tmp_path / "m.fbm"


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def assert_derived_again(path):
    with deriving_here():
        audit = audited(path, fbmodel.Limits())
    assert (bool(audit.origin.contents.plans(None)), audit.unchecked_plans) == (True, {})


def with_first_weight(**changes):
    return lambda plan: plan._replace(weights=(plan.weights[0]._replace(**changes), *plan.weights[1:]))


def with_step(step):
    def change(plan):
        before, after = copy_stored_bytes(plan.graph).split(np.float32(0.3).tobytes())
        return plan._replace(graph=np.frombuffer(before + np.float32(step).tobytes() + after, np.uint8))

    return change


def with_nodes_of(model):
    return lambda plan: plan._replace(graph=plan_of(prepared(model)).graph)


ENDS = "inputs, outputs or state"
FORGERIES = {
    "another model's": (lambda _: plan_of(prepared(scaling(2))), ENDS),
    "a like model's nodes": (with_nodes_of(counter(activation="Tanh")), "nodes"),
    "no graph": (lambda plan: plan._replace(graph=np.full(plan.graph.nbytes, 255, "u1")), "nodes"),
    "constant": (with_step(np.nextafter(np.float32(0.3), np.float32(4))), "nodes"),
    "constant that is no number": (with_step(np.nan), "nodes"),
    "unfinished": (lambda plan: plan._replace(finished=False), "nodes"),
    "swapped weights": (lambda plan: plan._replace(weights=plan.weights[::-1]), "weights"),
    "weight of its own": (
        with_first_weight(tensor=np.nextafter(counting(32, 32), np.float32(9e9))),
        "weights",
    ),
    "use of a weight": (with_first_weight(use=Use.LOOKED_UP), "weights"),
    "missing weight": (lambda plan: plan._replace(weights=plan.weights[:-1]), "weights"),
    "swapped inputs": (lambda plan: plan._replace(inputs=plan.inputs[::-1]), ENDS),
    "swapped outputs": (lambda plan: plan._replace(outputs=plan.outputs[::-1]), ENDS),
    "other state": (lambda plan: plan._replace(state=(("total", "y"),)), ENDS),
    "no state": (lambda plan: plan._replace(state=()), ENDS),
}


@pytest.mark.parametrize("forgery", FORGERIES)
@deriving_here()
def test_a_plan_that_its_graph_does_not_give_is_refused(path, forgery):
    (change, part), (key, _) = FORGERIES[forgery], key_pair(path.parent)
    rewrite(path, change)
    message = f"the plan of forward is not that of its graph, as their {part} differ"
    for use in (fbmodel.verify, lambda file: fbmodel.sign(file, key)):
        with pytest.raises(fbmodel.CorruptFileError, match=message):
            use(path)
    for result in (command("verify", path), command("sign", path, "--key", key)):
        assert (result.exit_code, message in " ".join(result.stderr.split())) == (4, True)
    assert not list(path.parent.glob("*.sig"))
    fbmodel.convert(path, path.with_name("mended.fbm"), prepare=True)
    assert_derived_again(path.with_name("mended.fbm"))


@pytest.mark.parametrize("source", ["path", "buffer", "overlay"])
def test_the_process_that_derives_gets_any_source(path, source):
    overlay = path.with_name("overlay.fbm")
    rewrite(path, FORGERIES["swapped weights"][0])
    fbmodel.edit(path, metadata={"note": "new"}, output=overlay, base=path)
    with pytest.raises(fbmodel.CorruptFileError, match="not that of its graph, as their weights differ"):
        fbmodel.verify({"path": path, "buffer": path.read_bytes(), "overlay": overlay}[source])


def with_a_plan_for(g, value, path):
    """Such a graph cannot be prepared, so it gets another's plan."""
    g.output(g.Add(g.input("x", "int64", [1]), value), "y")
    plan = plan_of(prepared(counter()))
    FileWriter(g.model(), fbmodel.GraphDumpConfig(), [plan]).write(fbmodel.OutputFile(path))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only there is this division a fault")
def test_the_order_of_attributes_may_be_that_of_another_build_of_the_engine(path):
    proto = graph_of(plan_of(fbmodel.load(path, mode="read")))
    before = proto.SerializeToString()
    for node in proto.graph.node:
        node.attribute.reverse()
    assert proto.SerializeToString() != before
    rewrite(path, with_graph(proto))
    assert_derived_again(path)


def test_a_graph_that_ends_the_engines_process_is_an_error(path):
    g = fbmodel.GraphBuilder()
    with_a_plan_for(g, g.Div(np.array([-(2**63)]), np.array([-1])), path)
    with pytest.raises(fbmodel.ExecutionError, match="the process that derives them ended with -8"):
        fbmodel.verify(path)


def test_deriving_is_bounded_in_time(path, monkeypatch):
    monkeypatch.setattr("fbmodel.serializer.plan_check._SECONDS", 0)
    with pytest.raises(fbmodel.LimitError, match="could not be derived within 0 s"):
        fbmodel.verify(path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only there is its memory bounded")
def test_deriving_is_bounded_in_memory(path, python):
    g = fbmodel.GraphBuilder()
    with_a_plan_for(g, g.ArgMax(g.ConstantOfShape(np.array([200 << 20]))), path)
    script = """
        import resource, sys, fbmodel, pytest
        from fbmodel.serializer import plan_check
        plan_check._MEMORY = int(sys.argv[1])
        pytest.raises(fbmodel.FbmodelError, fbmodel.verify, "m.fbm")
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10)
    """
    assert int(python(script, 500 << 20)) < 500 << 20 < int(python(script, 4 << 30))


@pytest.mark.parametrize("of_shape", [False, True])
@pytest.mark.parametrize(("op_type", "finished"), [("Softmax", False), ("Erf", False), ("Sqrt", True)])
def test_a_plan_holds_no_constant_that_another_processor_rounds_otherwise(op_type, finished, of_shape):
    g = fbmodel.GraphBuilder()
    x = g.input("x", "float32", [20, 20])
    values = (
        g.Mul(g.Cast(g.Shape(x, end=1), to=1), counting(20, 20)) if of_shape else g.constant(counting(20, 20))
    )
    g.output(g.Add(x, g.Neg(getattr(g, op_type)(g.Abs(values)))), "y")
    assert plan_of(prepared(g.model())).finished == finished


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/fd")
def test_a_file_is_verified_by_a_descriptors_name(path, caplog):
    with open(path, "rb") as file:
        fbmodel.verify(f"/dev/fd/{file.fileno()}")
        path.unlink()
        fbmodel.verify(f"/dev/fd/{file.fileno()}")
    assert caplog.text == ""


def test_without_a_temporary_folder_a_plan_is_unchecked(path, monkeypatch, caplog):
    monkeypatch.setattr("tempfile.tempdir", f"{os.devnull}/tmp")
    fbmodel.verify(path)
    assert "is unchecked, because deriving it needs a temporary folder" in caplog.text


def test_a_sound_plan_is_verified_and_signed_in_silence(path, caplog):
    private, public = key_pair(path.parent)
    fbmodel.sign(path, private)
    fbmodel.verify(path, key=public)
    [report] = json.loads(command("verify", path, "--json").stdout)
    assert (report["ok"], report["unchecked_plans"], caplog.text) == (True, {}, "")


@pytest.mark.parametrize("cause", ["other engine", "no kernel", "last release"])
def test_a_plan_for_another_platform_is_unchecked_and_not_signed(path, monkeypatch, caplog, cause):
    if cause == "other engine":
        rewrite(path, elsewhere(engine_version="0.9"))
    elif cause == "no kernel":
        monkeypatch.setenv("FBMODEL_KERNELS", "none")
    else:
        path.write_bytes((ROOT / "tests/golden/v1-prepared-16.fbm").read_bytes())
    reason = f"it is for {plan_of(fbmodel.load(path)).platform}, and this is "
    doubt, (key, _) = f"the plan of forward is unchecked, because {reason}", key_pair(path.parent)
    fbmodel.verify(path)
    assert [(record.levelname, doubt in record.message) for record in caplog.records] == [("WARNING", True)]
    result, [report] = command("verify", path), json.loads(command("verify", path, "--json").stdout)
    assert (result.exit_code, doubt in " ".join(result.stdout.split())) == (0, True)
    assert (report["ok"], report["unchecked_plans"]["forward"].startswith(reason)) == (True, True)
    with pytest.raises(fbmodel.SerializationError, match=doubt):
        fbmodel.sign(path, key)
    result = command("sign", path, "--key", key)
    assert (result.exit_code, "is unchecked" in result.stderr) == (5, True)
    assert not list(path.parent.glob("*.sig"))


@pytest.mark.slow
@pytest.mark.parametrize("package", ["onnxruntime", "onnx"])
def test_without_the_engine_a_plan_is_unchecked_and_not_signed(path, python, package):
    key_pair(path.parent)
    script = """
        import logging, sys
        sys.modules[sys.argv[1]] = None
        import fbmodel
        logging.basicConfig(stream=sys.stdout)
        fbmodel.verify("m.fbm")
        try:
            fbmodel.sign("m.fbm", "key")
        except fbmodel.SerializationError as error:
            print(error)
    """
    assert python(script, package).count("is unchecked, because the extra [onnx] is not installed") == 2


def branches():
    """The engine de-interleaves these in an order that changes from one session to the next."""
    g = fbmodel.GraphBuilder()
    x = g.input("x", "float32", [None, 16, None, None])
    ends = [g.Flatten(g.Conv(x, g.parameter(f"k{n}", counting(16, 16, 1, 1) + n))) for n in range(6)]
    g.output(g.Concat(*ends[:4], axis=1), "joined")
    g.output(ends[4], "fifth")
    g.output(g.MatMul(g.Reshape(ends[5], np.array([-1, 16])), g.parameter("w", counting(16, 16))), "y")
    return g.model()


def test_convolutions_give_the_same_plan_each_time():
    assert len({saved(branches(), prepare=True) for _ in range(10)}) == 1


MODELS = {
    "counter": counter,
    "convolutions": branches,
    "pinned": full_model,
    "bfloat16": lambda: fbmodel.passes.cast(tuned(), "bfloat16"),
    "int4": lambda: fbmodel.passes.quantize(tuned(), "int4"),
    "chat": lambda: fbmodel.load(BUILT["chat"]).model,
}
STRIPPED = dict.fromkeys(("keep_var_name", "keep_param_name", "keep_op_name", "keep_source_location"), False)


@pytest.mark.parametrize(
    "options", [{}, STRIPPED, {"optimize_for_inference": True}], ids=["", "bare", "lean"]
)
@pytest.mark.parametrize("name", MODELS)
def test_a_plan_is_still_its_graphs_once_it_is_saved_edited_or_an_overlay(tmp_path, name, options):
    path, overlay = tmp_path / "m.fbm", tmp_path / "overlay.fbm"
    fbmodel.save(MODELS[name](), path, prepare=True, **options)
    fbmodel.edit(path, metadata={"note": "new"}, assets={"card": b"new"}, output=tmp_path / "edited.fbm")
    fbmodel.edit(path, metadata={"note": "new"}, output=overlay, base=path)
    for file in tmp_path.iterdir():
        assert_derived_again(file)


@pytest.mark.slow
def test_every_process_derives_the_same_plans(tmp_path, python, monkeypatch):
    for name, model in MODELS.items():
        fbmodel.save(model(), tmp_path / f"{name}.fbm", prepare=True)
    for file in ("model.onnx", "model_quantized.onnx"):
        source = hub_folder("Xenova/all-MiniLM-L6-v2", f"onnx/{file}") / "onnx" / file
        fbmodel.convert(source, tmp_path / f"{file}.fbm", prepare=True)
    script = """
        import glob, os, sys, fbmodel
        from fbmodel.serializer.audit import audited
        if sys.argv[1] == "True" and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(*(file for file in glob.glob("*.fbm") if audited(file, fbmodel.Limits()).unchecked_plans))
    """
    settings = [({"FBMODEL_KERNELS": name}, "") for name in usable_paths()]
    if hiding := avx2.environment(tmp_path):
        settings.append((hiding, "convolutions.fbm"))
    for seed, (variables, unchecked) in enumerate(settings):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", os.environ | variables | {"PYTHONHASHSEED": str(seed)})
            assert python(script, seed % 2 == 1) == unchecked


def lowering_digest(model):
    """Of what the engine is given to optimize, which owes nothing to its version or to the processor."""
    plan = lowered_plan(model, CompileRequest.of(), fbmodel.Limits())
    proto = onnx.ModelProto.FromString(copy_stored_bytes(plan.graph))
    digest = xxhash.xxh3_64(proto.graph.SerializeToString())
    digest.update(repr((sorted((o.domain, o.version) for o in proto.opset_import), plan.state)).encode())
    for weight in plan.weights:
        digest.update(stored_bytes(weight.tensor).tobytes() + bytes([weight.use]))
    return digest.hexdigest()


def lowering_digest_of_all():
    """No weight here is random, since another numpy might draw other numbers."""
    models = [MODELS[name]() for name in ("counter", "convolutions", "pinned", "chat")]
    # Not in blocks, since their fit depends on the order of a processor's sums.
    with mock.patch("fbmodel.passes.quantizing._LEAST_PEAK", np.inf):
        models += [fbmodel.load(BUILT["embedder"]).model, fbmodel.passes.quantize(counter(), "int4")]
    models += [
        fbmodel.passes.cast(MODELS["chat"](), "bfloat16"),
        fbmodel.load(BUILT["chat"].with_stem("v1-built-from-gguf")).model,
    ]
    return xxhash.xxh3_64_hexdigest("".join(map(lowering_digest, models)).encode())


# By LOWERING: with the kernel, and without. Once a lowering is released, its line stays as it is.
PINNED = {n: ["12c80c2ab69ff97c", "1383e8caef181990"] for n in (1, 2)}
PINNED[3] = ["2becda202faf961e", "b4e8a8035df7ba1a"]
PINNED[4] = ["967ae0ac423ebb09", "2d177f7428d51263"]


def test_the_lowering_changes_only_with_its_number(monkeypatch):
    found = [lowering_digest_of_all()]
    monkeypatch.setenv("FBMODEL_KERNELS", "none")
    found.append(lowering_digest_of_all())
    advice = f"verify would refuse earlier plans: raise LOWERING in runtime/platform.py, and pin {found}"
    assert found == PINNED.get(LOWERING), advice
