"""Each path against numpy, in the engine, under the sanitizers and on an emulated Arm."""

import numpy as np
import pytest

from tests.kernels.cases import KINDS, ROUNDED, SWEPT, check, generator, random_product, random_products
from tests.kernels.drivers import Driver


def check_with_threads(kernel, product, counts):
    check(product, alone := kernel.multiply(product))
    for threads in counts:
        assert kernel.multiply(product, threads).tobytes() == alone.tobytes(), f"{product}, {threads=}"


def test_a_few_products_of_every_kind(kernel):
    for kind in KINDS:
        for index, product in enumerate(random_products(kind, 4, seed=1)):
            check_with_threads(kernel, product, [2 + index])


@pytest.mark.slow
@pytest.mark.parametrize("kind", SWEPT, ids=str)
def test_many_products(kernel, kind):
    for index, product in enumerate(random_products(kind, 15 if isinstance(kernel, Driver) else 45, seed=2)):
        check(product, kernel.multiply(product, 1 + index % 5))


@pytest.mark.slow
@pytest.mark.parametrize("kind", SWEPT, ids=str)
def test_large_products_are_the_same_on_any_number_of_threads(kernel, kind):
    rng = generator(kind)
    for sizes in (1, 1057, 1091), (3, 290, 2819), (7, 1025, 290), (50, 530, 161), (1030, 70, 33):
        product = random_product(rng, kind, *sizes)
        if isinstance(kernel, Driver):
            check(product, kernel.multiply(product, rng.integers(2, 6)))
        else:
            check_with_threads(kernel, product, range(2, 6))


@pytest.mark.parametrize("rows", [3, 21])
def test_a_rounded_row_does_not_depend_on_its_neighbours(kernel, rows):
    for kind in ROUNDED:
        product = random_product(generator(kind), kind, rows, 165, 19)
        others = product.x[::-1] * np.float32(1e6)
        others[1] = product.x[1]
        y = kernel.multiply(product._replace(x=others))
        assert y[1].tobytes() == kernel.multiply(product)[1].tobytes(), str(product)


def test_the_check_notices_one_number_that_is_rounded_the_other_way(kernel):
    product = random_product(generator(ROUNDED[0]), ROUNDED[0], 1, 1057, 40)
    x, smallest = product.x.copy(), abs(product.x[0, :32]).argmin()
    x[0, smallest] += abs(x[0, :32]).max() / 127
    with pytest.raises(AssertionError, match="at "):
        check(product, kernel.multiply(product._replace(x=x)))
