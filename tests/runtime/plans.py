"""Helpers for the tests of prepared files."""

import io
from collections import Counter

import numpy as np
import pytest

import fbmodel
from fbmodel.runtime.platform import this_platform
from tests.support import optional

onnx = optional("onnx")
onnxruntime = optional("onnxruntime")

needs_blocks = pytest.mark.skipif(this_platform().machine != "x86_64", reason="products stay packed here")


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def prepared(model, **options):
    file = io.BytesIO()
    fbmodel.save(model, file, prepare=True, **options)
    fbmodel.verify(file.getvalue())
    return fbmodel.load(file.getvalue())


def plan_of(loaded, method="forward"):
    [plan] = loaded._state()[1].contents.plans(method)
    return plan


def graph_of(plan):
    return onnx.ModelProto.FromString(plan.graph.read().tobytes())


def operators(plan):
    return Counter(node.op_type for node in graph_of(plan).graph.node)


def blocked_names(loaded):
    blocked = {id(w.tensor) for p in loaded._state()[1].contents.plans(None) for w in p.weights if w.blocking}
    return {name for name, tensor in loaded.tensors.entries() if id(tensor) in blocked}


def assert_close(actual, expected):
    """Blocked kernels add in another order, so the error goes with the size of the largest result."""
    assert list(actual) == list(expected)
    for name, value in expected.items():
        if value.dtype == np.float32:
            tolerance = 1e-5 * np.abs(value).max(initial=0)
            np.testing.assert_allclose(actual[name], value, rtol=0, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], value, strict=True)


def check(model, *feeds, blocked=None, in_place=True, method="forward"):
    """Prepare a model, and hold it against the unprepared one."""
    loaded = prepared(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fbmodel.runtime.compiling.compile_in_memory", None)  # Only the plan may answer.
        ours = loaded.graph_compile(method=method, threads=1)
    plain = fbmodel.compile(model, method=method, threads=1)
    assert (ours.inputs, [value.name for value in ours.outputs]) == (
        plain.inputs,
        [v.name for v in plain.outputs],
    )
    for feed in feeds:
        assert_close(ours.run(feed), plain.run(feed))
    assert plan_of(loaded, method).runs_in_place == in_place
    assert blocked is None or blocked_names(loaded) == set(blocked)
    for name, tensor in model.tensors.items():
        np.testing.assert_array_equal(loaded.tensors[name], tensor, strict=True)
    return loaded
