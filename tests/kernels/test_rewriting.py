"""Graphs with 16-bit and quantized matrices give numpy's answers, with the kernel and without it."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from fbmodel import DType, GraphBuilder
from fbmodel.interop.engine import ENGINE_DOMAIN
from fbmodel.runtime.kernels.library import VARIABLE
from fbmodel.runtime.kernels.operators import LINEAR, LOOKUP, Encoding
from tests.kernels.cases import FLOATS, Kind, Product, bits_of, check, random_input, random_matrix
from tests.kernels.models import exact_input, tensor_of
from tests.support import optional

optional("onnxruntime")
ROWS, DEPTH, WIDTH = 3, 64, 32
# A matrix's encoding, and the type in which the graph computes.
typed = pytest.mark.parametrize(
    ("encoding", "dtype"),
    [
        (Encoding.FLOAT16, np.float16),
        (Encoding.BFLOAT16, ml_dtypes.bfloat16),
        *((Encoding[name], np.float32) for name in ("FLOAT16", "BFLOAT16", "Q8_0", "Q4_0", "Q5_1")),
    ],
    ids=lambda value: getattr(value, "name", None) or value.__name__,
)


@pytest.fixture(params=["", "none"], ids=["kernel", "none"])
def has_kernel(request, monkeypatch):
    monkeypatch.setenv(VARIABLE, request.param)
    return not request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def read(g, tensor, dtype):
    """A constant, behind a Cast if it is stored narrower than the graph computes."""
    value = g.constant(tensor)
    return g.Cast(value, to=1) if isinstance(tensor, np.ndarray) and tensor.dtype != dtype else value


def assert_close(found, expected, dtype):
    """Within one rounding to `dtype`, since sums are kept in float32."""
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    np.testing.assert_allclose(found.astype("f8"), expected, float(ml_dtypes.finfo(dtype).eps), 2e-5)


@typed
def test_gemm_with_every_attribute(has_kernel, profiled, rng, encoding, dtype):
    g, expected = GraphBuilder(), {}
    x, given = (exact_input(rng, *shape).astype(dtype) for shape in ((ROWS, DEPTH), (ROWS, WIDTH)))
    inputs = {"x": x, "flipped": x.T.copy(), "given": given}
    values = {name: g.input(name, dtype, array.shape) for name, array in inputs.items()}
    terms = [(None, 0), (values["given"], given.astype("f8"))]
    for shape in (WIDTH,), (1, WIDTH), (ROWS, 1), (1,), ():
        term = rng.standard_normal(shape).astype(FLOATS.get(encoding, "f4"))
        terms.append((read(g, np.asarray(term), dtype), term.astype("f8")))
    factors = (1.0, 1.0), (0.75, 1.0), (1.0, -2.5), (-3.0, 0.0)
    for flip_b in 0, 1:
        matrix = random_matrix(rng, encoding, *((WIDTH, DEPTH) if flip_b else (DEPTH, WIDTH)))
        weight = read(g, tensor_of(matrix), dtype)
        product = x.astype("f8") @ (matrix.values.T if flip_b else matrix.values)
        for index, ((term, added), (alpha, beta)) in enumerate(itertools.product(terms, factors)):
            flip_a = (index + index // len(factors) + flip_b) % 2
            attributes = {"alpha": alpha, "beta": beta, "transA": flip_a, "transB": flip_b}
            y = g.Gemm(values["flipped" if flip_a else "x"], weight, term, **attributes)
            expected[g.output(y, f"y{flip_b}_{index}", dtype).name] = alpha * product + beta * added
    results, operators = profiled(g.model(), **inputs)
    for name, y in expected.items():
        assert_close(results[name], y, dtype)
    assert (LINEAR in operators, "Gemm" in operators) == (has_kernel, not has_kernel)


@typed
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul_of_any_rank(has_kernel, profiled, rng, encoding, dtype, transposed):
    g, matrix = (
        GraphBuilder(),
        random_matrix(rng, encoding, *((WIDTH, DEPTH) if transposed else (DEPTH, WIDTH))),
    )
    weight = read(g, tensor_of(matrix), dtype)
    weight, values = (g.Transpose(weight), matrix.values.T) if transposed else (weight, matrix.values)
    shapes = (), (ROWS,), (2, 5), (2, 0, 3)
    inputs = {f"x{len(shape)}": exact_input(rng, *shape, DEPTH).astype(dtype) for shape in shapes}
    for name, x in inputs.items():
        g.output(g.MatMul(g.input(name, dtype, x.shape), weight), f"{name}_y", dtype)
    results, operators = profiled(g.model(), **inputs)
    for name, x in inputs.items():
        assert_close(results[f"{name}_y"], x.astype("f8") @ values, dtype)
    assert operators.count(LINEAR) == len(shapes) * has_kernel


@typed
@pytest.mark.parametrize("transposed", [False, True])
def test_a_tied_table_with_a_bias(has_kernel, profiled, rng, encoding, dtype, transposed):
    g, matrix = GraphBuilder(), random_matrix(rng, encoding, DEPTH, DEPTH)
    stored, bias = (
        read(g, tensor_of(matrix), dtype),
        rng.standard_normal(DEPTH).astype(FLOATS.get(encoding, "f4")),
    )
    table, head = (g.Transpose(stored), stored) if transposed else (stored, g.Transpose(stored))
    values = matrix.values.T if transposed else matrix.values
    inputs = {"ids": np.array([[5, -1], [0, 63]], "i4"), "x": exact_input(rng, ROWS, DEPTH).astype(dtype)}
    ids, x = (g.input(name, array.dtype, array.shape) for name, array in inputs.items())
    g.output(g.Gather(table, ids), "rows", dtype)
    g.output(g.Gather(table, ids, axis=1), "columns", dtype)
    y = g.MatMul(x, head)
    g.output(g.Add(read(g, bias, dtype), y) if dtype is np.float32 else y, "y", dtype)
    results, operators = profiled(g.model(), **inputs)
    np.testing.assert_array_equal(results["rows"].astype("f8"), values[inputs["ids"]])
    np.testing.assert_array_equal(results["columns"].astype("f8"), values[:, inputs["ids"]])
    added = bias.astype("f8") if dtype is np.float32 else 0
    assert_close(results["y"], inputs["x"].astype("f8") @ values.T + added, dtype)
    assert [operators.count(name) for name in (LINEAR, LOOKUP)] == [has_kernel] * 2
    assert not (has_kernel and "Add" in operators)


def test_sizes_without_names_stay_unknown_and_distinct(has_kernel, profiled, rng):
    """The engine folds the shapes that it believes it knows."""
    g, matrix = GraphBuilder(), random_matrix(rng, Encoding.BFLOAT16, DEPTH, WIDTH)
    weight = read(g, tensor_of(matrix), np.float32)
    inputs = {"a": exact_input(rng, 2, 3, DEPTH), "b": exact_input(rng, 5, 7, DEPTH)}
    for name in inputs:
        y = g.MatMul(g.input(name, "float32", [None, None, DEPTH]), weight)
        g.output(g.Shape(y), f"{name}_shape", "int64")
        g.output(g.Neg(g.Reshape(g.Neg(y), g.Shape(y))), f"{name}_y", "float32")
    results, _ = profiled(g.model(), **inputs)
    for name, x in inputs.items():
        assert results[f"{name}_shape"].tolist() == [*x.shape[:2], WIDTH]
        assert_close(results[f"{name}_y"], x.astype("f8") @ matrix.values, np.float32)


def quantized_model(matrix, *more, block=32, **attributes):
    g, (rows, columns), bits = GraphBuilder(), matrix.values.shape, bits_of(matrix.encoding)
    codes = matrix.data.reshape(rows, -1, block * bits // 8)
    scales = matrix.scales.view("f4").reshape(rows, -1).repeat(32 // block, 1)
    attributes |= {"N": rows, "K": columns, "bits": bits, "block_size": block}
    x = g.input("x", DType.FLOAT32, ["n", columns])
    g.output(g.MatMulNBits(x, codes, scales, *more, domain=ENGINE_DOMAIN, **attributes), "y", "float32")
    return g.model(opset_imports={ENGINE_DOMAIN: 1})


our_integers = pytest.mark.parametrize("encoding", [Encoding.INT8, Encoding.INT4], ids=lambda e: e.name)


@our_integers
@pytest.mark.parametrize("level", [None, 1, 4])
@pytest.mark.parametrize("biased", [False, True])
def test_matmul_n_bits(has_kernel, profiled, rng, encoding, level, biased):
    matrix, bias = random_matrix(rng, encoding, 37, 80), rng.standard_normal(37 * biased, "f4")
    attributes = {"accuracy_level": level} if level else {}
    model = quantized_model(matrix, *[None, None, bias] * biased, **attributes)
    # The engine may or may not round at level 4. We must, and at no other.
    x = (random_input if has_kernel else exact_input)(rng, ROWS, 80)
    results, operators = profiled(model, x=x)
    check(Product(Kind(encoding, True, level == 4), x, matrix, bias), results["y"])
    assert operators == [LINEAR if has_kernel else "MatMulNBits"]


@our_integers
@pytest.mark.parametrize("form", ["zero points", "blocks of 16"])
def test_other_forms_of_matmul_n_bits_stay_the_engines(has_kernel, profiled, rng, encoding, form):
    matrix, x = random_matrix(rng, encoding, 37, 64), random_input(rng, ROWS, 64)
    if form == "zero points":
        # Each is one below the usual.
        zeros = np.full((37, 2), 127, "u1") if encoding is Encoding.INT8 else np.full((37, 1), 0x77, "u1")
        model = quantized_model(matrix, zeros)
        matrix = matrix._replace(values=matrix.values + matrix.scales.view("f4").reshape(37, 2).repeat(32, 1))
    else:
        model = quantized_model(matrix, block=16)
    results, operators = profiled(model, x=x)
    check(Product(Kind(encoding, True), x, matrix), results["y"])
    assert operators == ["MatMulNBits"]
