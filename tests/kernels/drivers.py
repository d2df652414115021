"""Build driver.c with the kernel, for another processor or with sanitizers, and talk to it."""

import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from kernels.build import FLAGS, SOURCES, STRICT, compile_library, library_name
from tests.kernels.cases import NO_BIAS
from tests.support import ROOT, program

DRIVER = [ROOT / "tests/kernels/driver.c", "-I", ROOT / "kernels", "-pthread", *STRICT]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Weights that end where an unmapped page starts, and that start where one ends.
FENCED = [(-1, -1), (0, 0)]


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_once(tmp_path_factory, build):
    """The folder that `build` filled, in this worker of pytest-xdist or in another."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    import fcntl

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / build.__name__
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "driver").exists():
            build(folder)
    return folder


def for_arm(folder):
    output_of(program("aarch64-linux-gnu-gcc"), *FLAGS, "-static", *DRIVER, *SOURCES, "-o", folder / "driver")


def with_sanitizers(folder):
    # Without a copy of each function for each encoding and tile, it compiles several times sooner.
    flags = [*SANITIZERS, "-O1", "-g1", "-Dalways_inline=unused", "-fvisibility=default"]
    compile_library(library := folder / library_name(), program("gcc"), flags)
    output_of(program("gcc"), *SANITIZERS, *DRIVER, library, "-o", folder / "driver")


class Driver:
    """Like the module `sessions`. It also tries the weight at each of `fences`, for the same answer."""

    def __init__(self, command, fences):
        self._fences, self._errors = fences, tempfile.TemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        # Looking for leaks needs ptrace, which containers may forbid.
        self._process = subprocess.Popen(
            command, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}, **pipes
        )

    def multiply(self, product, threads=1):
        (_, transposed, rounded), x, weight, bias, offsets = product
        shape = len(x), weight.values.shape[not transposed]
        return self._ask(weight, [transposed, rounded, len(x), threads], offsets, x, bias, shape)

    def widen(self, matrix, offsets=(0, 0)):
        return self._ask(matrix, [0, 0, 0, 0], offsets, NO_BIAS, NO_BIAS, matrix.values.shape)

    def _ask(self, matrix, numbers, offsets, x, bias, shape):
        arrays, answers, size = (matrix.data, matrix.scales, x, bias), set(), 4 * shape[0] * shape[1]
        for place in (*self._fences, offsets):
            request = [matrix.encoding, *matrix.values.shape, *numbers, *place, *(a.nbytes for a in arrays)]
            self._process.stdin.write(b"".join(a.tobytes() for a in (np.array(request, np.int64), *arrays)))
            self._process.stdin.flush()
            answers.add(answer := self._process.stdout.read(size))
            assert len(answer) == size, f"{request}: {self._report()}"
        assert len(answers) == 1, f"{request}: the answer depends on where the weight lies"
        return np.frombuffer(answer, np.float32).reshape(shape)

    def _report(self):
        status = self._process.wait()
        self._errors.seek(0)
        return f"exited with {status}\n{self._errors.read().decode()}"

    def close(self):
        with self._errors, self._process:
            self._process.kill()
