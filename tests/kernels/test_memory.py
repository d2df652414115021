"""A large matrix is read where it lies in its file."""

import sys

import numpy as np
import pytest

import fbmodel
from fbmodel.runtime.kernels.library import VARIABLE
from fbmodel.runtime.kernels.operators import Encoding
from tests.kernels.models import check_tied, exact_input, random_tied_model, tied_model
from tests.support import optional

optional("onnx")
optional("onnxruntime")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]
ROWS, COLUMNS = 8192, 2048
# Half of the smallest table, which has four bits for a number.
LITTLE = ROWS * COLUMNS // 4


@pytest.fixture
def growth(python, tmp_path):
    """How much private memory it takes to compile and run a file, whose answers are checked."""

    def measure(file, values):
        rng = np.random.default_rng(0)
        inputs = {"ids": rng.integers(0, ROWS, 9), "x": exact_input(rng, 9, COLUMNS)}
        np.savez(tmp_path / "inputs.npz", **inputs)
        small = random_tied_model(rng, Encoding.BFLOAT16, 32, COLUMNS)[0]
        fbmodel.save(small, tmp_path / f"small{file.suffix}")
        script = """
            import sys, fbmodel, numpy as np
            from tests.support import private_bytes
            inputs = dict(np.load("inputs.npz"))
            # So that all is imported.
            fbmodel.compile(sys.argv[2], threads=2).run(inputs | {"ids": inputs["ids"] % 32})
            before = private_bytes()
            executable = fbmodel.compile(sys.argv[1], threads=2)
            results = executable.run(inputs)
            print(private_bytes() - before)
            np.savez("results.npz", **results)
            """
        grown = int(python(script, file, f"small{file.suffix}"))
        with np.load(tmp_path / "results.npz") as results:
            check_tied(results, values, **inputs)
        return grown

    return measure


@pytest.mark.parametrize("name", ["FLOAT32", "FLOAT16", "INT8", "INT4", "Q8_0", "Q4_0", "Q6_K"])
def test_a_tied_table_is_neither_widened_nor_copied(growth, tmp_path, name):
    model, values = random_tied_model(np.random.default_rng(1), Encoding[name], ROWS, COLUMNS)
    fbmodel.save(model, file := tmp_path / "m.fbm")
    assert growth(file, values) < LITTLE


@pytest.mark.parametrize("variable", ["", "none"], ids=["kernel", "none"])
def test_only_the_kernel_leaves_a_bfloat16_matrix_in_its_file(growth, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(VARIABLE, variable)
    model, values = random_tied_model(np.random.default_rng(1), Encoding.BFLOAT16, ROWS, COLUMNS)
    fbmodel.save(model, file := tmp_path / "m.fbm")
    grown = growth(file, values)
    assert grown > 2 * ROWS * COLUMNS if variable else grown < LITTLE


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_onnx_files_weights_may_lie_at_odd_offsets(growth, tmp_path, dtype):
    values = (np.random.default_rng(1).random((ROWS, COLUMNS), "f4") - 0.5).astype(dtype)
    proto, start = fbmodel.export_onnx(tied_model(values)), values[0].tobytes()
    proto.producer_name = "a"
    if proto.SerializeToString().index(start) % 2 == 0:
        proto.producer_name = "ab"
    (file := tmp_path / "m.onnx").write_bytes(content := proto.SerializeToString())
    assert content.index(start) % 2
    assert growth(file, values) < LITTLE
