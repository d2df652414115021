"""ONNX's own node test cases: through a .fbm, back to ONNX, and run."""

import copy
import io
import warnings

import numpy as np
import pytest

import fbmodel
from tests.support import optional

onnx = optional("onnx")
ort = optional("onnxruntime")

from tests.formats.onnx.compare import fields  # noqa: E402
from tests.runtime.plans import (  # noqa: E402
    interleaved_names,
    needs_lanes,
    our_operators,
    plan_of,
    prepared,
    started_graphs,
)


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def as_value(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data


def matches(actual, expected, case):
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(
            matches(a, e, case) for a, e in zip(actual, expected, strict=True)
        )
    expected = as_value(expected)
    if expected is None or actual is None:
        return actual is expected
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind in "OUS":
        return actual.tolist() == expected.tolist()
    if actual.dtype != expected.dtype:
        return False
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    return np.allclose(actual.astype(wide), expected.astype(wide), case.rtol, case.atol, equal_nan=True)


def passes(run, case):
    names = [value.name for value in case.model.graph.input]
    return all(
        matches(run(dict(zip(names, map(as_value, inputs), strict=False))), list(outputs), case)
        for inputs, outputs in case.data_sets
    )


def plain_engine_passes(case):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = ort.InferenceSession(case.model.SerializeToString(), options, enable_fallback=0)
        return passes(lambda feed: session.run(None, feed), case)
    except Exception:
        return False


def through_fbm(case):
    file = io.BytesIO()
    fbmodel.convert(case.model.SerializeToString(), file)
    fbmodel.verify(file.getvalue())
    return fbmodel.load(file.getvalue())


def runs(loaded, case):
    run = loaded.graph_compile(threads=1).run
    return passes(lambda feed: list(run(feed).values()), case)


@pytest.mark.parametrize("kernels", ["", "none"], ids=["ours", "the engine's"])
def test_every_case_comes_back_equal_and_runs_wherever_the_plain_engine_does(cases, monkeypatch, kernels):
    monkeypatch.setenv("FBMODEL_KERNELS", kernels)
    changed, failed, passed = [], [], 0
    for case in cases:
        loaded = through_fbm(case)
        exported = io.BytesIO()
        fbmodel.save(loaded, exported, format="onnx")
        if fields(onnx.load_from_string(exported.getvalue())) != fields(case.model):
            changed.append(case.name)
        if plain_engine_passes(case):
            passed += 1
            if not runs(loaded, case):
                failed.append(case.name)
    assert (changed, failed) == ([], [])
    assert len(cases) >= 2228
    assert passed >= 1578


def test_every_case_that_runs_passes_when_prepared(cases, caplog):
    failed, passed = [], 0
    for case in filter(plain_engine_passes, cases):
        caplog.clear()
        passed += 1
        if not runs(prepared(through_fbm(case)), case) or caplog.text:
            failed.append(case.name)
    assert (failed, passed >= 1578) == ([], True)


@pytest.fixture
def with_weights(cases, monkeypatch):
    """Gives the cases of one operator, with each input but the one at `kept` made a constant."""
    # These weights are so small that they would be left inside the graph.
    monkeypatch.setattr("fbmodel.interop.external._SMALL_BYTES", 1)

    def changed(operator, kept=0):
        for case in cases:
            if [node.op_type for node in case.model.graph.node] != [operator]:
                continue
            case = copy.deepcopy(case)
            # The engine lacks the newest versions of these, whose cases mostly hold for the older ones too.
            case.model.opset_import[0].version, case.model.ir_version = 22, 10
            if plain_engine_passes(case):
                [(inputs, outputs)], graph = case.data_sets, case.model.graph
                weights = {value.name: data for value, data in zip(graph.input, inputs, strict=True)}
                case.data_sets = [([weights.pop(graph.input[kept].name)], outputs)]
                graph.initializer.extend(map(onnx.numpy_helper.from_array, weights.values(), weights))
                del graph.input[kept + 1 :], graph.input[:kept]
                yield case, *next(iter(weights.items()))

    return changed


@pytest.mark.parametrize("kernels", ["", "none"], ids=["ours", "the engine's"])
@pytest.mark.parametrize(("operator", "least"), [("MatMul", 1), ("Gemm", 11)])
def test_products_pass_with_constant_matrices(with_weights, monkeypatch, kernels, operator, least):
    monkeypatch.setenv("FBMODEL_KERNELS", kernels)
    graphs, matrices = started_graphs(monkeypatch), 0
    for case, _, weight in with_weights(operator):
        # A vector and a stack of matrices stay the engine's.
        is_matrix = weight.ndim == 2 and weight.dtype.name in ("float32", "float16", "bfloat16")
        expected = ["Linear"] if is_matrix and not kernels else []
        for loaded in (plain := through_fbm(case), prepared(plain)):
            assert (runs(loaded, case), our_operators(graphs[-1])) == (True, expected), case.name
        assert (interleaved_names(loaded), bool(kernels) or plan_of(loaded).runs_in_place) == (set(), True)
        matrices += is_matrix
    assert matrices >= least


@pytest.mark.parametrize("kernels", ["", "none"], ids=["ours", "the engine's"])
def test_gather_cases_pass_as_lookups(with_weights, monkeypatch, kernels):
    """ONNX has no case that takes rows of a matrix, so each table is flattened to one about its axis."""
    monkeypatch.setenv("FBMODEL_KERNELS", kernels)
    graphs, count = started_graphs(monkeypatch), 0
    for case, _, table in with_weights("Gather", kept=1):
        assert runs(through_fbm(case), case), case.name
        [([ids], [expected])], [axis] = case.data_sets, case.model.graph.node[0].attribute
        rows = np.moveaxis(table, axis.i, 0).reshape(table.shape[axis.i], -1)
        expected = np.moveaxis(expected, range(axis.i, axis.i + ids.ndim), range(ids.ndim))
        g = fbmodel.GraphBuilder()
        g.output(g.Gather(g.parameter("table", np.ascontiguousarray(rows)), g.input("ids", ids.dtype)), "y")
        answer = fbmodel.compile(g.model()).run({"ids": ids})["y"]
        np.testing.assert_array_equal(answer, expected.reshape(*ids.shape, -1), strict=True)
        assert our_operators(graphs[-1]) == ([] if kernels else ["Lookup"])
        count += 1
    assert count >= 4


@needs_lanes
def test_convolutions_pass_with_their_weights_in_blocks(with_weights):
    blocked = 0
    for case, name, weight in with_weights("Conv"):
        loaded = prepared(through_fbm(case))
        # The engine has blocks only for images.
        has_blocks = weight.dtype == np.float32 and weight.ndim == 4
        found = runs(loaded, case), name in interleaved_names(loaded), plan_of(loaded).runs_in_place
        assert found == (True, has_blocks, True), case.name
        blocked += has_blocks
    assert blocked >= 6
