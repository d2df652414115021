"""The operator that adds an adapter's two products to the base's, and the rewriting that uses it."""

import numpy as np
import pytest

import fbmodel
from fbmodel.ir.dtypes import DType
from fbmodel.runtime.kernels.adapted import ADAPTED_LINEAR
from fbmodel.runtime.kernels.library import chosen_path
from fbmodel.runtime.kernels.operators import Encoding
from fbmodel.runtime.lowering import lower
from fbmodel.runtime.request import CompileRequest
from tests.kernels.sessions import options_for, run

pytestmark = pytest.mark.skipif(chosen_path() is None, reason="there is no kernel")


def node_of(rows, depth, width, rank, encoding=Encoding.FLOAT32):
    """Also numpy's answer."""
    random = np.random.default_rng(0)
    x, weight, bias = (random.standard_normal(s, "f4") for s in ((rows, depth), (width, depth), width))
    down, up = (random.standard_normal((rank, n)).astype(DType[encoding.name].numpy) for n in (depth, width))
    stored = {"weight": weight, "scales": weight[:0], "bias": bias, "down": down, "up": up}
    inputs = {"x": x} | {k: v if k == "bias" else v.reshape(-1).view("u1") for k, v in stored.items()}
    attributes = {"encoding": 0, "rows": width, "columns": depth, "transposed": 1, "rounded": 0, "number": 0}
    expected = x @ weight.T + bias + x @ down.astype("f4").T @ up.astype("f4")
    return inputs, attributes | {"adapter_encoding": int(encoding)}, expected


@pytest.mark.parametrize("encoding", [Encoding.FLOAT32, Encoding.FLOAT16, Encoding.BFLOAT16])
@pytest.mark.parametrize("sizes", [(0, 8, 8, 2), (1, 70, 33, 1), (3, 64, 257, 8), (131, 300, 67, 17)])
def test_it_agrees_with_numpy_on_any_number_of_threads(sizes, encoding, path):
    inputs, attributes, expected = node_of(*sizes, encoding)
    alone, shared = (run(ADAPTED_LINEAR, inputs, attributes, options_for(threads)) for threads in (1, 3))
    np.testing.assert_allclose(alone, expected, atol=1e-5 * np.abs(expected).max(initial=0))
    assert np.array_equal(alone, shared)


def test_each_lie_about_the_adapter_is_refused():
    inputs, attributes, _ = node_of(2, 16, 8, 4)
    for name in "down", "up":
        true = inputs[name].size
        for size in 0, 3, true - 4, true // 2, true + 1, 2 * true:
            with pytest.raises(Exception, match="adapter's sizes"):
                run(ADAPTED_LINEAR, inputs | {name: np.zeros(size, "u1")}, attributes)
    with pytest.raises(Exception, match="adapter's sizes"):
        run(ADAPTED_LINEAR, inputs | dict.fromkeys(("down", "up"), np.zeros(0, "u1")), attributes)
    for encoding in -1, int(Encoding.INT8), 2**32:
        with pytest.raises(Exception, match="must be of floats"):
            run(ADAPTED_LINEAR, inputs, attributes | {"adapter_encoding": encoding})


@pytest.mark.parametrize("twist", [None, "another input", "a part is an output", "a bias"])
def test_three_products_become_one_node_only_if_nothing_else_needs_them(twist):
    random, g = np.random.default_rng(0), fbmodel.GraphBuilder()
    x, w, down, up = (random.standard_normal(s, "f4") for s in ((2, 64), (64, 48), (8, 64), (8, 48)))
    given, sign, shift = g.input("x", "float32", [2, 64]), -1 if twist == "another input" else 1, up[0]
    low = g.MatMul(g.Neg(given) if sign < 0 else given, g.Transpose(g.parameter("down", down)))
    term = g.MatMul(low, g.parameter("up", up))
    term = g.Add(term, g.parameter("shift", shift.copy())) if twist == "a bias" else term
    g.output(g.Add(g.MatMul(given, g.parameter("w", w)), term), "y")
    if twist == "a part is an output":
        g.output(low, "low")
    operators = [node.op_type for node in lower(g.model(), CompileRequest.of()).graph.nodes]
    assert (operators == [ADAPTED_LINEAR]) if twist is None else ADAPTED_LINEAR not in operators
    expected = x @ w + sign * x @ down.T @ up + shift * (twist == "a bias")
    np.testing.assert_allclose(fbmodel.compile(g.model()).run({"x": x})["y"], expected, atol=1e-3)
