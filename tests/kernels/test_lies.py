"""A graph may be a stranger's, so each lie must end in an error. test_sanitizers.py runs these again."""

from types import SimpleNamespace

import numpy as np
import pytest

from fbmodel.interop.engine import confined_options
from fbmodel.runtime.kernels import library
from fbmodel.runtime.kernels.adapted import ADAPTED_LINEAR
from fbmodel.runtime.kernels.operators import MAX_SIDE, Encoding
from tests.kernels.cases import KINDS, Kind, check, generator, random_product
from tests.kernels.sessions import linear_node, lookup_node, onnxruntime, options_for, run, session_of

ERRORS = tuple(
    getattr(onnxruntime.capi.onnxruntime_pybind11_state, name)
    for name in ("Fail", "InvalidArgument", "InvalidGraph", "RuntimeException")
)
KIND = Kind(Encoding.INT8, True)
PRODUCT = random_product(generator(KIND), KIND, 2, 64, 8)._replace(bias=np.ones(8, "f4"))
LINEAR, LOOKUP = linear_node(PRODUCT), lookup_node(PRODUCT.weight, [0, 7])
# Its adapter is of rank one, and adds nothing.
ADAPTED = (
    ADAPTED_LINEAR,
    LINEAR[1] | {"down": np.zeros(4 * 64, "u1"), "up": np.zeros(4 * 8, "u1")},
    LINEAR[2] | {"adapter_encoding": int(Encoding.FLOAT32)},
)
each_operator = pytest.mark.parametrize("node", [LINEAR, ADAPTED, LOOKUP], ids=lambda node: node[0])


def refuses(node, message, **changes):
    """Whether or not the engine knows the shapes beforehand. An attribute that is None is left out."""
    op_type, *parts = node
    inputs, attributes = ({key: changes.get(key, value) for key, value in part.items()} for part in parts)
    for shaped in False, True:
        with pytest.raises(ERRORS, match=message):
            run(op_type, inputs, attributes, shaped=shaped)


def test_the_truth_is_accepted():
    check(PRODUCT, run(*LINEAR))
    check(PRODUCT, run(*ADAPTED))
    assert run(*LOOKUP).tolist() == PRODUCT.weight.values[[0, 7]].tolist()


@each_operator
@pytest.mark.parametrize("side", ["rows", "columns"])
def test_a_side_that_is_wrong(node, side):
    true = node[2][side]
    # Some of these are the truth again, once they are cut to 32 bits or a product overflows.
    for size in 0, -1, -true, MAX_SIDE + 1, 2**32 + true, 2**58 + true, 2**62 + true, 2**63 - 1, -(2**63):
        refuses(node, "rows or columns are out of range", **{side: size})
    for size in 1, true + 1, 2 * true, MAX_SIDE:
        refuses(node, "weight's size is not|dimension mismatch", **{side: size})


@each_operator
def test_the_largest_sides_overflow_nothing(node):
    for encoding in Encoding:
        lie = {"rows": MAX_SIDE, "columns": MAX_SIDE, "encoding": int(encoding)}
        refuses(
            node,
            "weight's size is not|dimension mismatch",
            weight=np.empty(0, "u1"),
            scales=np.empty(0, "u1"),
            **lie,
        )


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_byte_too_few_or_too_many(kind):
    product = random_product(generator(kind), kind, 2, 33, 5)
    for node in linear_node(product), lookup_node(product.weight, [0], kind.transposed):
        for name, message in ("weight", "weight's size"), ("scales", "scales' size"):
            size = node[1][name].size
            for wrong in {max(size - 1, 0), size + 1} - {size}:
                refuses(node, message, **{name: np.zeros(wrong, "u1")})


@each_operator
def test_an_encoding_that_is_unknown_or_another(node):
    for encoding in -1, len(Encoding), 2**32 + KIND.encoding, -(2**63):
        refuses(node, "encoding is unknown", encoding=encoding)
    for encoding in set(Encoding) - {KIND.encoding}:
        refuses(node, "weight's size is not", encoding=int(encoding))


@pytest.mark.parametrize("value", [-1, 2, 2**32, -(2**63)])
def test_a_flag_that_is_neither_0_nor_1(value):
    for node, flag in (LINEAR, "transposed"), (LINEAR, "rounded"), (LOOKUP, "transposed"):
        refuses(node, "must be 0 or 1", **{flag: value})


def test_rounding_for_a_weight_that_cannot_take_it():
    for kind in KINDS:
        if kind._replace(rounded=True) not in KINDS:
            node = linear_node(random_product(generator(kind), kind, 1, 32, 32))
            refuses(node, "only a transposed weight of integers", rounded=1)


@each_operator
@pytest.mark.parametrize("value", [None, 1.0, "1", [1], [1.0]], ids=repr)
def test_an_attribute_that_is_missing_or_mistyped(node, value):
    for name in node[2].keys() - {"number"}:
        refuses(node, "(?i)attribute", **{name: value})


@pytest.mark.parametrize("number", [None, 1.0, "1", [1], -(2**63)], ids=repr)
def test_a_wrong_number_changes_no_answer(number):
    """It only helps the engine to shapes."""
    op_type, inputs, attributes = LINEAR
    declared = inputs | {"x": SimpleNamespace(dtype=PRODUCT.x.dtype, shape=[None, 64])}
    session = session_of(op_type, declared, attributes | {"number": number}, options_for(), shaped=True)
    check(PRODUCT, session.run(None, inputs)[0])


@each_operator
def test_too_few_or_too_many_inputs_or_outputs(node):
    op_type, inputs, attributes = node
    for count in range(len(inputs)):
        refuses((op_type, dict(list(inputs.items())[:count]), attributes), "input size")
    refuses((op_type, inputs | {"more": np.zeros(1, "f4")}, attributes), "input size")
    for outputs in [], [""], ["y", "z"]:
        with pytest.raises(ERRORS, match=r"(?i)output"):
            run(*node, outputs=outputs)


@each_operator
def test_an_input_with_an_empty_name(node):
    for name in node[1]:
        refuses(node, "empty string|is missing", **{name: None})


@each_operator
@pytest.mark.parametrize("dtype", ["u1", "i1", "i4", "i8", "f2", "f4", "f8", "?", "O"])
def test_an_input_of_another_type(node, dtype):
    for name, array in node[1].items():
        if array.dtype != dtype:
            refuses(node, "(?i)type", **{name: np.full(array.shape, "1").astype(dtype)})


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 63), (2, 65), (64, 2), (128,), (0, 8)], ids=str)
def test_an_input_that_does_not_fit_the_weight(shape):
    for node in LINEAR, ADAPTED:
        refuses(node, "dimension mismatch", x=np.zeros(shape, "f4"))


@pytest.mark.parametrize("shape", [(), (1,), (7,), (9,), (64,), (2, 8)], ids=str)
def test_a_bias_of_another_length(shape):
    for node in LINEAR, ADAPTED:
        refuses(node, "bias is not as long", bias=np.zeros(shape, "f4"))


@pytest.mark.parametrize(("transposed", "count"), [(0, 8), (1, 64)])
def test_an_id_that_is_out_of_bounds(transposed, count):
    for wrong in count, -count - 1, 2**32, 2**63 - 1, -(2**63):
        refuses(LOOKUP, "out of the bounds", ids=np.array([0, wrong], "i8"), transposed=transposed)


@each_operator
@pytest.mark.parametrize("shaped", [False, True])
@pytest.mark.parametrize("rank", [65, 66, 1000])
def test_more_axes_than_numpy_has(node, rank, shaped):
    op_type, inputs, attributes = node
    name, array = next(iter(inputs.items()))
    shape = [1] * (rank - array.ndim) + list(array.shape)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, array.dtype)
    declared = inputs | {name: SimpleNamespace(dtype=array.dtype, shape=shape)}
    session = session_of(op_type, declared, attributes, options_for(), shaped=shaped)
    with pytest.raises(ERRORS, match="too many axes"):
        session.run(None, inputs | {name: value})


@pytest.mark.parametrize("path", [None, "", "avx9000", "PORTABLE", "portable ", "port"], ids=repr)
def test_a_session_that_names_no_usable_path(path):
    options = confined_options(rewrite=True, threads=1)
    options.register_custom_ops_library(library.LIBRARY)
    if path is not None:
        options.add_session_config_entry("fbmodel.path", path)
    with pytest.raises(ERRORS, match="names no path"):
        run(*LINEAR, options)


@pytest.mark.parametrize("threads", ["", "0", "-3", "many", "64", "9" * 30])
def test_a_wrong_number_of_threads_changes_no_answer(threads):
    options = confined_options(rewrite=True, threads=1)
    options.register_custom_ops_library(library.LIBRARY)
    options.add_session_config_entry("fbmodel.path", library.chosen_path())
    options.add_session_config_entry("fbmodel.threads", threads)
    product = random_product(generator(KIND), KIND, 70, 300, 300)
    check(product, run(*linear_node(product), options))
