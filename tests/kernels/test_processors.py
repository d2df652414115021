"""An emulated processor gets the paths that it can run, and meets no instruction that it lacks."""

import contextlib
import platform
import sys

import pytest

from fbmodel.runtime.kernels.library import LIBRARY
from tests.kernels.cases import SWEPT, check, random_products
from tests.kernels.drivers import Driver, output_of
from tests.support import ROOT, optional, program

pytestmark = [pytest.mark.slow, pytest.mark.heavy]


@pytest.mark.parametrize(
    ("processor", "paths"), [("cortex-a53", ["portable"]), ("cortex-a76", ["neon", "portable"])]
)
def test_arm(arm, processor, paths):
    command = [program("qemu-aarch64"), "-cpu", processor, arm / "driver"]
    assert output_of(*command).split() == paths
    with contextlib.closing(Driver([*command, paths[0]], [])) as driver:
        for kind in SWEPT:
            for product in random_products(kind, 2, seed=3):
                check(product, driver.multiply(product))


on_x86 = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86 Linux"
)


def emulated(processor, *arguments):
    return output_of(program("qemu-x86_64"), "-cpu", processor, sys.executable, *arguments, cwd=ROOT).split()


@on_x86
@pytest.mark.parametrize("processor", ["SandyBridge", "Haswell,-avx2", "Haswell,-f16c", "Haswell,-xsave"])
def test_x86_that_lacks_part_of_what_avx2_needs(processor):
    script = """import ctypes, sys
names = ctypes.CDLL(sys.argv[1]).fbmodel_paths
names.restype = ctypes.c_char_p
print(names().decode())"""
    assert emulated(processor, "-I", "-S", "-c", script, LIBRARY) == ["portable"]


@on_x86
@pytest.mark.parametrize(("processor", "path"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_old_x86_runs_the_installed_library(processor, path):
    optional("onnxruntime")
    script = """import os
os.environ.pop("FBMODEL_KERNELS", None)
from fbmodel.runtime.kernels.library import chosen_path
from tests.kernels import cases, sessions
for kind in cases.SWEPT:
    for rows in 1, 9:
        product = cases.random_product(cases.generator(kind), kind, rows, 165, 37)
        cases.check(product, sessions.multiply(product))
print(chosen_path())"""
    assert emulated(processor, "-c", script) == [path]
