import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import optional

optional("uvloop")
from fbmodel.serving.server.errors import BadRequest  # noqa: E402
from fbmodel.serving.server.kserve import json_tensors, tensors  # noqa: E402
from fbmodel.serving.server.kserve.json_request import JsonRequest  # noqa: E402

TRICKY_TEXT = st.lists(st.sampled_from(['"', "\\", "[", "]", ",", "{", "NaN", "é", " "]), max_size=3).map(
    "".join
)


def decoded(datatype, shape, data, **spacing):
    body = {"inputs": [{"name": "NaN", "data": data, "datatype": datatype, "shape": shape}]}
    [tensor] = JsonRequest(bytearray(json.dumps(body, **spacing).encode()), None).inputs()
    assert tensor.name == "NaN"
    return tensors.decode(*tensor)


def nested(leaves):
    return st.lists(st.recursive(leaves, lambda inner: st.lists(inner, max_size=3), max_leaves=8), max_size=3)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.tuples(st.just("FP64"), nested(st.floats())) | st.tuples(st.just("BYTES"), nested(TRICKY_TEXT)))
def test_it_takes_the_lists_that_numpy_finds_regular_and_no_others(case):
    datatype, data = case
    cells = np.array(data, object)
    is_ragged = any(isinstance(cell, list) for cell in cells.flat)
    if not is_ragged:
        expected = cells.astype(float) if datatype == "FP64" else cells
        np.testing.assert_array_equal(decoded(datatype, cells.shape, data, indent=1), expected, strict=True)
        return
    for count in range(1, 9):
        with pytest.raises(BadRequest):
            decoded(datatype, [count], data)


@pytest.mark.parametrize("nesting", [(-1,), (600, -1), (6, 100, -1), (-1, 1), (6, -1)])
@pytest.mark.parametrize("datatype", ["INT64", "BYTES"])
def test_data_of_many_parts_comes_whole_with_any_axes_merged(datatype, nesting):
    values = np.arange(150_000).reshape(6, 100, 250) * 37
    values = values.astype(str).astype(object) if datatype == "BYTES" else values
    array = decoded(datatype, values.shape, values.reshape(nesting).tolist())
    np.testing.assert_array_equal(array, values, strict=True)
    assert json.loads(b"".join(json_tensors.to_json(array))) == values.ravel().tolist()


@pytest.mark.parametrize(
    ("datatype", "data", "cause"),
    [
        ("FP32", ["1", 2], "type str"),
        ("FP32", [{}, 2], "type dict"),
        ("FP32", [True, 2], "type bool"),
        ("FP32", 7, "must be a list"),
        ("FP64", [10**400, 1], "out of bounds|too large"),
        ("BF16", [3.4e38, 1], "out of bounds for BF16"),
        ("INT32", [float("nan"), 1], "type float"),
        ("BYTES", ["a", 1], "type number"),
        ("BYTES", ["a", "\ud800"], "JSON|Unicode"),
    ],
)
def test_a_value_that_the_datatype_cannot_hold_is_named(datatype, data, cause):
    with pytest.raises(BadRequest, match=cause):
        decoded(datatype, [2], data)
