"""Helpers for the tests of prepared files."""

import contextlib
import io
from collections import Counter

import numpy as np
import pytest
from hypothesis import settings

import fbmodel
from fbmodel.formats.fbm.writer import FileWriter
from fbmodel.ir.tensors import copy_stored_bytes
from fbmodel.runtime import starting
from fbmodel.runtime.kernels.operators import DOMAIN
from fbmodel.runtime.platform import this_platform
from tests.support import optional

onnx = optional("onnx")
onnxruntime = optional("onnxruntime")
compare_plans = optional("fbmodel.serializer.plan_deriving").compare_plans

SEEDED = settings(max_examples=120, deadline=None, derandomize=True, database=None)
needs_lanes = pytest.mark.skipif(not this_platform().lanes, reason="no convolution is interleaved here")


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@contextlib.contextmanager
def deriving_here():
    """`verify` then starts no process, which would outlast most tests and miss their patches."""

    def compare(origin, methods, scratch):
        compare_plans(origin.contents.model, origin, methods, scratch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fbmodel.serializer.plan_check._compare_in_child", compare)
        yield


def prepared(model, **options):
    file = io.BytesIO()
    fbmodel.save(model, file, prepare=True, **options)
    with deriving_here():
        fbmodel.verify(file.getvalue())
    return fbmodel.load(file.getvalue())


def plan_of(loaded, method="forward"):
    [plan] = loaded.origin.contents.plans(method)
    return plan


def graph_of(plan):
    return onnx.ModelProto.FromString(copy_stored_bytes(plan.graph))


def nodes_in(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_in(attribute.g)


def operators(plan):
    return Counter(node.op_type for node in nodes_in(graph_of(plan).graph))


def our_operators(graph):
    """The names of those in a serialized graph, sorted."""
    nodes = nodes_in(onnx.ModelProto.FromString(graph).graph)
    return sorted(node.op_type for node in nodes if node.domain == DOMAIN)


def started_graphs(monkeypatch):
    """A list that gets each graph on which the engine is started from now on."""
    graphs, create = [], starting.create_session
    monkeypatch.setattr(
        starting, "create_session", lambda graph, *rest: graphs.append(graph) or create(graph, *rest)
    )
    return graphs


def rewrite(path, change):
    """Put `change(plan)` in the place of a file's one plan, with every checksum right."""
    loaded = fbmodel.load(path, mode="read")
    FileWriter(loaded.model, fbmodel.GraphDumpConfig(), [change(plan_of(loaded))]).write(
        fbmodel.OutputFile(path)
    )


def with_graph(proto):
    return lambda plan: plan._replace(graph=np.frombuffer(proto.SerializeToString(), np.uint8))


def elsewhere(**changes):
    return lambda plan: plan._replace(platform=plan.platform._replace(**changes))


def interleaved_names(loaded):
    interleaved = {
        id(w.tensor) for p in loaded.origin.contents.plans(None) for w in p.weights if w.interleaving
    }
    return {name for name, tensor in loaded.tensors.entries() if id(tensor) in interleaved}


def assert_close(actual, expected):
    """Each kernel adds in another order, so the error goes with the size of the largest result."""
    assert list(actual) == list(expected)
    for name, value in expected.items():
        if value.dtype == np.float32:
            tolerance = 1e-5 * np.abs(value).max(initial=0)
            np.testing.assert_allclose(actual[name], value, rtol=0, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], value, strict=True)


def plain_engine(model, method="forward"):
    """A `run` that owes nothing to our lowering, our kernel or the engine's optimizer."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    exported = fbmodel.export_onnx(model, method=method).SerializeToString()
    session = onnxruntime.InferenceSession(exported, options)
    names = [value.name for value in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def check(model, *feeds, linear=0, lookup=0, interleaved=(), in_place=True, method="forward"):
    """Hold a model, prepared and not, against the plain engine. Both have so many of our operators."""
    loaded = prepared(model)
    with pytest.MonkeyPatch.context() as patch:
        graphs = started_graphs(patch)
        lowered = fbmodel.compile(model, method=method, threads=1)
        patch.setattr("fbmodel.runtime.compiling.compile_in_memory", None)  # Only the plan may answer.
        planned = loaded.graph_compile(method=method, threads=1)
    assert list(map(our_operators, graphs)) == [["Linear"] * linear + ["Lookup"] * lookup] * 2
    assert planned.inputs == lowered.inputs
    assert [value.name for value in planned.outputs] == [value.name for value in lowered.outputs]
    reference = plain_engine(model, method)
    for feed in feeds:
        for ours in (planned, lowered):
            assert_close(ours.run(feed), reference(feed))
    assert plan_of(loaded, method).runs_in_place == in_place
    assert interleaved_names(loaded) == set(interleaved if this_platform().lanes else ())
    for name, tensor in model.tensors.items():
        np.testing.assert_array_equal(loaded.tensors[name], tensor, strict=True)
    return loaded
