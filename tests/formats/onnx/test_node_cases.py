"""ONNX's own node test cases: through a .fbm, back to ONNX, and run."""

import copy
import io
import warnings
from collections import Counter

import numpy as np
import pytest

import fbmodel
from tests.support import optional

onnx = optional("onnx")
ort = optional("onnxruntime")

from tests.formats.onnx.compare import fields  # noqa: E402
from tests.runtime.plans import blocked_names, needs_blocks, plan_of, prepared  # noqa: E402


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


def test_every_case_comes_back_equal_and_runs_wherever_the_plain_engine_does(cases):
    changed, failed, passed = [], [], 0
    for case in cases:
        loaded = through_fbm(case)
        exported = io.BytesIO()
        fbmodel.save(loaded, exported, format="onnx")
        if fields(onnx.load_from_string(exported.getvalue())) != fields(case.model):
            changed.append(case.name)
        if plain_engine_passes(case):
            executable = loaded.graph_compile(threads=1)
            if passes(lambda feed, run=executable.run: list(run(feed).values()), case):
                passed += 1
            else:
                failed.append(case.name)
    assert (changed, failed) == ([], [])
    assert len(cases) >= 2228
    assert passed >= 1578


def test_every_case_that_runs_passes_when_prepared(cases, caplog):
    failed, passed = [], 0
    for case in filter(plain_engine_passes, cases):
        caplog.clear()
        executable = prepared(through_fbm(case)).graph_compile(threads=1)
        passed += 1
        if not passes(lambda feed, run=executable.run: list(run(feed).values()), case) or caplog.text:
            failed.append(case.name)
    assert (failed, passed >= 1578) == ([], True)


@needs_blocks
def test_products_and_convolutions_pass_with_their_weights_in_blocks(cases, monkeypatch):
    # These weights are so small that they would be left inside the graph.
    monkeypatch.setattr("fbmodel.interop.external._SMALL_BYTES", 1)
    blocked = Counter()
    for case in cases:
        operator, *others = (node.op_type for node in case.model.graph.node)
        if others or operator not in ("MatMul", "Gemm", "Conv"):
            continue
        case = copy.deepcopy(case)
        # The engine lacks the newest versions of these, whose cases mostly hold for the older ones too.
        case.model.opset_import[0].version, case.model.ir_version = 22, 10
        if not plain_engine_passes(case):
            continue
        [((x, *weights), outputs)] = case.data_sets
        model = case.model
        names = [value.name for value in model.graph.input]
        model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights, names[1:]))
        del model.graph.input[1:]
        loaded = prepared(fbmodel.load(model.SerializeToString()))
        assert matches(list(loaded.graph_compile().run({names[0]: x}).values()), list(outputs), case), (
            case.name
        )
        # The engine packs no vector and no stack of matrices, and has blocks only for images.
        has_blocks = weights[0].dtype == np.float32 and weights[0].ndim == (4 if operator == "Conv" else 2)
        assert (names[1] in blocked_names(loaded), plan_of(loaded).runs_in_place) == (has_blocks, True), (
            case.name
        )
        blocked[operator] += has_blocks
    assert blocked >= Counter(MatMul=1, Gemm=11, Conv=6)
