"""A prepared file stores its convolutions' weights interleaved, and answers as the plain engine does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fbmodel
from tests.runtime.plans import SEEDED, check, needs_lanes, operators, plan_of, random

pytestmark = needs_lanes


@pytest.mark.slow
@settings(SEEDED, max_examples=40)
@given(
    st.sampled_from([3, 16, 20, 32]),
    st.sampled_from([16, 40, 64]),
    st.sampled_from([1, 3]),
    st.booleans(),
    st.integers(0, 2),
)
def test_random_convolutions(channels, filters, side, has_norm, batch):
    g = fbmodel.GraphBuilder()
    x = g.Conv(
        g.input("x", "float32", ["n", channels, "h", "w"]),
        g.parameter("first", random(filters, channels, 3, 3)),
    )
    if has_norm:
        x = g.BatchNormalization(x, *(g.parameter(name, np.abs(random(filters)) + 1) for name in "sbmv"))
    x = g.Conv(g.Relu(x), g.parameter("each", random(filters, 1, 5, 5)), group=filters)
    g.output(
        g.Conv(x, g.parameter("last", random(32, filters, side, side)), g.parameter("bias", random(32))), "y"
    )
    check(g.model(), {"x": random(batch, channels, 11, 10)}, interleaved=["first", "each", "last"])


def test_a_kernel_that_is_also_needed_plain():
    g = fbmodel.GraphBuilder()
    kernel = g.parameter("k", random(32, 32, 3, 3))
    g.output(g.Conv(g.input("x", "float32", [1, 32, 5, 5]), kernel), "y")
    g.output(g.Mul(kernel, g.input("s", "float32", [])), "z")
    check(g.model(), {"x": random(1, 32, 5, 5), "s": np.array(2, "f4")})


def test_an_activation_between_convolutions_stays_interleaved_and_no_matrix_is():
    g = fbmodel.GraphBuilder()
    x = g.Conv(g.input("x", "float32", ["n", 32, 5, 5]), g.parameter("first", random(64, 32, 3, 3)))
    x = g.Flatten(g.Conv(g.Mul(x, g.Sigmoid(x)), g.parameter("second", random(32, 64, 3, 3))))
    rows = g.Gather(table := g.parameter("table", random(64, 32)), g.input("ids", "int64"))
    g.output(g.Gemm(g.MatMul(g.Add(x, rows), g.parameter("w", random(32, 32))), table, transB=1), "y")
    feed = {"x": random(2, 32, 5, 5), "ids": np.array([3, 63])}
    loaded = check(g.model(), feed, linear=2, lookup=1, interleaved=["first", "second"])
    found = operators(plan_of(loaded))
    assert (found["Conv"], found["ReorderInput"], found["ReorderOutput"]) == (2, 1, 1)


def test_methods_share_interleaved_weights():
    root, kernel = fbmodel.Module(), random(32, 32, 3, 3)
    root.add_parameter("k", kernel)
    for name, step in (("forward", 1), ("strided", 2)):
        g = fbmodel.GraphBuilder(root)
        g.output(g.Conv(g.input("x", "float32", [1, 32, 5, 5]), g.slot("k"), strides=[step, step]), "y")
        root.add_method(name, g.graph())
    for method in root.methods:
        loaded = check(fbmodel.Model(module=root), {"x": random(1, 32, 5, 5)}, interleaved="k", method=method)
        assert loaded.origin.source.size < 1.3 * kernel.nbytes
