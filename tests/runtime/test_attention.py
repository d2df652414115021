"""Attention over a source that several rows share."""

import numpy as np
import pytest

import fbmodel
from fbmodel.interop.engine import ENGINE_DOMAIN, SOURCES
from tests.support import optional

optional("onnxruntime")

HEADS, WIDTH, SOURCE, NEW = 2, 4, 5, 3


@pytest.fixture(scope="module")
def attending():
    g = fbmodel.GraphBuilder()
    query = g.input("query", "float32", ["batch", "new", HEADS * WIDTH])
    keys, values = (g.input(name, "float32", ["batch", HEADS, "source", WIDTH]) for name in "kv")
    bias = g.input("bias", "float32", ["bias_rows", "bias_heads", "new", "source"])
    y = g.op(
        "MultiHeadAttention", query, keys, values, None, None, bias, domain=ENGINE_DOMAIN, num_heads=HEADS
    )
    g.output(y, "y", "float32", ["batch", "new", HEADS * WIDTH])
    g.output(g.Add(g.input("count", "int64", []), 1), "counted", "int64", [])
    g.module.add_method("forward", fbmodel.Method(g.graph(), state={"count": "counted"}))
    return fbmodel.compile(
        fbmodel.Model(module=g.module, opset_imports={"": 20, ENGINE_DOMAIN: 1}), threads=1
    )


@pytest.mark.parametrize("sources", [1, 3])
@pytest.mark.parametrize("bias_shape", [(3, HEADS), (3, 1), (1, HEADS), (1, 1)])
def test_rows_attend_to_one_source_or_each_to_its_own(attending, sources, bias_shape):
    draw = np.random.default_rng(0)
    query = draw.standard_normal((3, NEW, HEADS, WIDTH), np.float32)
    keys, values = draw.standard_normal((2, sources, HEADS, SOURCE, WIDTH), np.float32)
    bias = draw.standard_normal((*bias_shape, NEW, SOURCE), np.float32)
    weights = np.exp(query.swapaxes(1, 2) @ keys.swapaxes(2, 3) / np.sqrt(WIDTH) + bias)
    expected = (weights / weights.sum(axis=-1, keepdims=True) @ values).swapaxes(1, 2)
    given = {"query": query.reshape(3, NEW, -1), "k": keys, "v": values, "bias": bias}
    assert [value.name for value in attending._session.get_inputs() if SOURCES in value.shape] == ["k", "v"]
    [y] = attending._session.run(["y"], given | {"count": np.array(0)})
    np.testing.assert_allclose(y, expected.reshape(3, NEW, -1), atol=1e-5)
