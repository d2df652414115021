"""What the operators add to a path: ranks, empty tensors, ids and inferred shapes."""

import numpy as np
import pytest

from fbmodel.runtime.kernels.operators import Encoding
from tests.kernels.cases import KINDS, check, generator, random_input, random_matrix, random_product
from tests.kernels.sessions import linear_node, lookup_node, options_for, run, session_of

LEADING_AXES = [(), (1,), (2, 3), (3, 1, 5), (2, 1, 2, 1, 2), (0,), (2, 0), (0, 3, 2), (1,) * 30]


@pytest.mark.parametrize("shaped", [False, True])
def test_an_input_may_have_any_rank_and_empty_axes(path, shaped):
    for index, kind in enumerate(KINDS):
        product = random_product(rng := generator(kind), kind, 1, 37, 19)
        product = product._replace(x=random_input(rng, *LEADING_AXES[index % len(LEADING_AXES)], 37))
        check(product, run(*linear_node(product), shaped=shaped))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_lookup_gives_exactly_the_tables_values(path, transposed):
    rng = np.random.default_rng(0)
    for encoding in Encoding:
        table = random_matrix(rng, encoding, 35, 67)
        values = table.values.T if transposed else table.values
        ids = rng.permutation(np.arange(-len(values), len(values))).reshape(2, -1)
        found = run(*lookup_node(table, ids, transposed, rng.integers(0, 64, 2)))
        np.testing.assert_array_equal(found, values[ids].astype("f4"), strict=True)


@pytest.mark.parametrize("shaped", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_ids_may_have_any_rank_and_empty_axes(transposed, shaped):
    table = random_matrix(rng := np.random.default_rng(0), Encoding.BFLOAT16, 5, 7)
    for shape in LEADING_AXES:
        ids, values = rng.integers(-5, 5, shape), table.values.T if transposed else table.values
        found = run(*lookup_node(table, ids, transposed), shaped=shaped)
        np.testing.assert_array_equal(found, values[ids].astype("f4"), strict=True)


def test_the_most_axes_that_numpy_has():
    product = random_product(generator(KINDS[0]), KINDS[0], 1, 5, 7)
    y = run(*linear_node(product._replace(x=product.x.reshape(*[1] * 63, 5))), shaped=True)
    assert y.ndim == 64
    check(product, y.reshape(1, 7))


@pytest.mark.parametrize("kind", KINDS[:2], ids=str)
def test_the_engine_learns_the_shape_of_a_result(kind):
    product = random_product(generator(kind), kind, 3, 5, 7)
    nodes = linear_node(product), lookup_node(product.weight, [[0, 1]], kind.transposed)
    outputs = [session_of(*node, options_for(), shaped=True).get_outputs()[0] for node in nodes]
    assert [(y.type, y.shape) for y in outputs] == [("tensor(float)", [3, 7]), ("tensor(float)", [1, 2, 7])]
