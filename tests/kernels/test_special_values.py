import numpy as np
import pytest

from fbmodel.ir.scaled_blocks import GROUP
from fbmodel.runtime.kernels.operators import Encoding
from tests.kernels.cases import (
    FLOATS,
    GGUF_TYPES,
    KINDS,
    ROUNDED,
    Kind,
    Product,
    block_size,
    check,
    generator,
    of_codes,
    of_floats,
    random_codes,
    random_matrix,
    random_product,
)

few_and_many_rows = pytest.mark.parametrize("rows", [4, 23, pytest.param(67, marks=pytest.mark.slow)])
DEPTH, WIDTH = 165, 70


@few_and_many_rows
def test_a_row_that_is_not_finite_or_is_zero_affects_only_itself(kernel, rows):
    for kind in KINDS:
        product = random_product(generator(kind), kind, rows, DEPTH, WIDTH)
        # At the ends of rows, where a neighbour's vector could reach.
        product.x[0, -1], product.x[1], product.x[2, 0] = np.inf, 0, np.nan
        check(product, y := kernel.multiply(product))
        assert np.isfinite(y).sum(1).tolist() == [0, WIDTH, 0] + [WIDTH] * (rows - 3), str(product)
        assert (y[1] == (product.bias if product.bias.size else 0)).all(), str(product)


@few_and_many_rows
def test_a_weight_that_is_not_finite_affects_only_its_columns(kernel, rows):
    for kind in KINDS:
        product = random_product(rng := generator(kind), kind, rows, DEPTH, WIDTH)
        numbers = product.weight.values.copy()
        if kind.encoding in FLOATS:
            numbers[2, -1], numbers[-2, 0] = np.inf, np.nan
            weight, spoiled = of_floats(kind.encoding, numbers), 2
        else:
            codes, scales = random_codes(rng, kind.encoding, *numbers.shape)
            scales[2, -1], scales[-2, 0] = np.inf, np.nan
            weight = of_codes(kind.encoding, codes, scales, numbers.shape[1])
            block = block_size(kind.encoding)
            spoiled = 2 if kind.transposed else min(block + WIDTH % block, WIDTH)
        product = product._replace(weight=weight)
        check(product, y := kernel.multiply(product))
        assert np.isfinite(y).sum(1).tolist() == [WIDTH - spoiled] * rows, str(product)


@pytest.mark.parametrize("encoding", [Encoding.FLOAT16, Encoding.BFLOAT16], ids=lambda e: e.name)
def test_every_16_bit_pattern_is_widened_exactly(kernel, encoding, request):
    patterns = np.arange(1 << 16, dtype="u2").view(FLOATS[encoding]).reshape(-1, 64)
    matrix = of_floats(encoding, patterns)
    widened, is_number = kernel.widen(matrix), ~np.isnan(matrix.values)
    assert widened[is_number].tobytes() == matrix.values[is_number].astype("f4").tobytes()
    assert np.isnan(widened[~is_number]).all()
    # Products have ways of their own to widen. Those would spread what is not finite.
    matrix = of_floats(encoding, np.where(np.isfinite(matrix.values), matrix.values, 0))
    y = kernel.multiply(Product(Kind(encoding, True), np.eye(64, dtype="f4"), matrix))
    # AMX's instruction takes a subnormal bfloat16 for zero.
    lost = np.nextafter(np.finfo("f4").tiny, 0) if "-amx-" in request.node.name else 0
    np.testing.assert_allclose(y, matrix.values.T, rtol=0, atol=lost)


@pytest.mark.parametrize("rows", [1, 7])
def test_scales_from_the_whole_range_of_float16(kernel, rows):
    scales = np.arange(1 << 16, dtype="u2").view("f2")[:: 7 * rows + 6]
    scales = np.sort(scales[np.isfinite(scales)])
    for encoding in GGUF_TYPES:
        depth, by_row = 4 * block_size(encoding), scales[: len(scales) // 4 * 4].reshape(-1, 4)
        by_row = by_row[:: depth // 128]
        product = random_product(rng := generator(kind := Kind(encoding, True, True)), kind, rows, depth, 1)
        codes = random_codes(rng, encoding, len(by_row), depth)[0]
        weight = of_codes(encoding, codes, by_row.astype("f8"), depth)
        product = Product(kind, product.x, weight)
        check(product, kernel.multiply(product))


@few_and_many_rows
def test_the_largest_codes_overflow_no_sum(kernel, rows):
    signs = np.resize([[1, 1], [-1, -1], [1, -1], [-1, 1]], (rows, 2))
    x = np.tile(signs, 544).astype("f4")
    for kind in ROUNDED:
        codes, scales = random_codes(generator(kind), kind.encoding, 24, 1088)
        # The small scales of a K-quant stay random, or the lowest codes would count for nothing.
        own = {"Q4_K": slice(12, None), "Q5_K": slice(12, None), "Q6_K": slice(192)}
        patterns = np.resize([0x00, 0xFF, 0x7F, 0x80, 0x0F, 0xF0], (24, 1, 1))
        codes[..., own.get(kind.encoding.name, slice(None))] = patterns
        product = Product(kind, x, of_codes(kind.encoding, codes, np.ones_like(scales), 1088))
        check(product, kernel.multiply(product))


@few_and_many_rows
def test_ties_round_to_even(kernel, rows):
    for kind in ROUNDED:
        product = random_product(rng := generator(kind), kind, rows, DEPTH, WIDTH)
        product.x[:] = rng.integers(-127, 127, product.x.shape) + 0.5
        product.x[:, ::GROUP] = 127
        check(product, kernel.multiply(product))


@few_and_many_rows
def test_rounding_keeps_very_small_and_very_large_rows(kernel, rows):
    for kind in ROUNDED:
        product = random_product(generator(kind), kind, rows, DEPTH, WIDTH)
        x = product.x * np.resize(np.float32([2**-80, 2**80]), (rows, 1))
        product = Product(kind, x, product.weight)
        check(product, kernel.multiply(product))


def test_rows_of_any_length_are_widened_exactly(kernel):
    rng = np.random.default_rng(0)
    for encoding in Encoding:
        for columns in 1, 31, 32, 33, 271:
            matrix = random_matrix(rng, encoding, 3, columns)
            np.testing.assert_array_equal(kernel.widen(matrix, rng.integers(0, 64, 2)), matrix.values)
