"""The operators under the sanitizers, and proof that those watch. The `kernel` fixture has the paths."""

import contextlib
import os
import subprocess
import sys
import textwrap

import pytest

from fbmodel.runtime.kernels.operators import Encoding
from kernels.build import library_name
from tests.kernels.cases import KINDS, generator, random_product
from tests.kernels.drivers import FENCED, Driver, output_of
from tests.support import ROOT, optional, program

pytestmark = [pytest.mark.slow, pytest.mark.heavy]
optional("onnxruntime")


@pytest.fixture
def sanitized_python(sanitized):
    """Run a script whose kernel is the sanitized one."""
    # The sanitizer must find the C++ library when it starts, or the engine's first exception ends it.
    names = "libasan.so", "libstdc++.so"
    preloaded = [output_of(program("gcc"), f"-print-file-name={name}").strip() for name in names]
    environment = os.environ | {"LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0"}
    start = "import sys; from fbmodel.runtime.kernels import library; library.LIBRARY = sys.argv[1]\n"

    def run(script, *arguments):
        command = [
            sys.executable,
            "-c",
            start + textwrap.dedent(script),
            sanitized / library_name(),
            *arguments,
        ]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)

    return run


def test_lies_and_lookups_give_no_report(sanitized_python, tmp_path):
    script = """
        import pytest
        status = pytest.main(sys.argv[2:])
        with open("/proc/self/maps") as maps:
            assert {line.split()[-1] for line in maps if "fbmodel_kernels" in line} == {library.LIBRARY}
        sys.exit(status)
        """
    options = "-qs", "--assert=plain", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'child'}"
    files = (f"tests/kernels/test_{name}.py" for name in ("lies", "operators", "adapted"))
    done = sanitized_python(script, *options, *files)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr


def test_a_read_past_an_input_of_the_engine_is_reported(sanitized_python):
    done = sanitized_python("""
        import numpy as np
        from tests.kernels import cases, sessions
        product = cases.random_product(np.random.default_rng(0), cases.KINDS[0], 1, 1000, 8)
        too_long = np.lib.stride_tricks.as_strided(product.x, (2, 1000), (4000, 4))
        sessions.multiply(product._replace(x=too_long))
        """)
    assert done.returncode
    assert "AddressSanitizer: heap-buffer-overflow" in done.stderr


@pytest.mark.parametrize(
    ("change", "report"),
    [
        (lambda weight: {"data": weight.data[:-1]}, "AddressSanitizer: (SEGV|unknown-crash)"),
        (lambda weight: {"scales": weight.scales[:-1]}, "AddressSanitizer: (SEGV|unknown-crash)"),
        (lambda weight: {"encoding": len(Encoding)}, f"runtime error: index {len(Encoding)} out of bounds"),
    ],
    ids=["weight", "scales", "encoding"],
)
def test_a_path_that_is_lied_to_is_reported(sanitized, change, report):
    kind = next(kind for kind in KINDS if kind.rounded)
    product = random_product(generator(kind), kind, 9, 128, 8)
    product = product._replace(weight=product.weight._replace(**change(product.weight)))
    with (
        contextlib.closing(Driver([sanitized / "driver", "portable"], FENCED)) as driver,
        pytest.raises(AssertionError, match=report),
    ):
        driver.multiply(product)
