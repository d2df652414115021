"""ONNX's own node test cases: through a .fbm, back to ONNX, and run."""

import io
import warnings

import numpy as np
import pytest

import fbmodel
from tests.support import optional

onnx = optional("onnx")
ort = optional("onnxruntime")

from tests.formats.onnx.compare import fields  # noqa: E402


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
    print(f"{len(cases)} cases, {passed} run")
    assert (changed, failed) == ([], [])
    assert len(cases) >= 2228
    assert passed >= 1578
