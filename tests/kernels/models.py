"""Small models around a matrix of any encoding."""

from unittest import mock

import numpy as np

import fbmodel
from fbmodel import GraphBuilder, PackedTensor
from fbmodel.runtime.kernels.operators import Encoding
from tests.kernels.cases import FLOATS, bits_of, random_matrix


def tensor_of(matrix):
    if matrix.encoding in FLOATS:
        return matrix.data.view(FLOATS[matrix.encoding]).reshape(matrix.values.shape)
    return PackedTensor(fbmodel.DType[matrix.encoding.name], matrix.values.shape, matrix.data)


def tied_model(table):
    """`rows` are those of `ids`, and `y` is `x` times the table's transpose, all in float32."""
    g = GraphBuilder()
    ids, x = g.input("ids", "int64", ["n"]), g.input("x", "float32", ["m", table.shape[1]])
    weight = g.parameter("table", table)
    g.output(g.Cast(g.Gather(weight, ids), to=1), "rows", "float32", ["n", table.shape[1]])
    g.output(g.MatMul(x, g.Transpose(g.Cast(weight, to=1))), "y", "float32", ["m", table.shape[0]])
    return g.model()


def random_tied_model(rng, encoding, rows, columns):
    """With its table's values."""
    if encoding not in (Encoding.INT8, Encoding.INT4):
        table = random_matrix(rng, encoding, rows, columns)
        return tied_model(tensor_of(table)), table.values
    # With the lowest code in each group, and a power of two as the scale, quantizing loses nothing.
    zero = 2 ** (bits_of(encoding) - 1)
    values = rng.integers(1 - zero, zero, (rows, columns), np.int8).astype("f4") / zero
    values[:, ::32] = -1
    # As for a matrix that cannot be stored in blocks.
    with mock.patch("fbmodel.passes.quantizing._LEAST_PEAK", np.inf):
        return fbmodel.passes.quantize(tied_model(values), encoding.name.lower()), values


def exact_input(rng, *shape):
    """Rounding it to int8 changes nothing, whoever does it."""
    x = rng.integers(-127, 128, shape).astype("f4")
    x[..., ::32] = 127
    return x / 128


def check_tied(results, values, ids, x):
    np.testing.assert_array_equal(results["rows"], values[ids])
    np.testing.assert_allclose(results["y"], x.astype("f8") @ values.T, atol=1e-6 * x.shape[1])
