"""Which path is chosen, that it runs, and what happens without one."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import fbmodel
from fbmodel import ExecutionError
from fbmodel.cli import main
from fbmodel.runtime.kernels import library
from fbmodel.runtime.kernels.library import VARIABLE
from fbmodel.runtime.kernels.operators import DOMAIN, LINEAR, LOOKUP, Encoding
from fbmodel.runtime.lowering import lower
from fbmodel.runtime.request import CompileRequest
from tests.kernels.cases import GGUF_TYPES
from tests.kernels.models import check_tied, exact_input, random_tied_model
from tests.support import optional

optional("onnxruntime")
every_encoding = pytest.mark.parametrize("encoding", Encoding, ids=lambda e: e.name)
ABSENCES = {
    "none": f"{VARIABLE} is none",
    "missing": "it was not built; install fbmodel again where there is a C compiler",
    "damaged": "it cannot be loaded (",
    "foreign": "it cannot be loaded (",
}


@pytest.fixture(params=ABSENCES)
def absence(request, monkeypatch, tmp_path):
    """The start of the reason why there is no kernel."""
    monkeypatch.setenv(VARIABLE, "none" if request.param == "none" else "")
    (tmp_path / "damaged").write_bytes(b"no library")
    files = {"none": library.LIBRARY, "foreign": np.random._generator.__file__}
    monkeypatch.setattr(library, "LIBRARY", files.get(request.param, str(tmp_path / request.param)))
    return ABSENCES[request.param]


def small_model(encoding=Encoding.BFLOAT16):
    return random_tied_model(np.random.default_rng(0), encoding, 40, 256)


def operators_that_answer(encoding, profiled, file):
    model, values = small_model(encoding)
    fbmodel.save(model, file)
    inputs = {"ids": np.array([3, 0, -1]), "x": exact_input(np.random.default_rng(1), 3, 256)}
    results, operators = profiled(file, **inputs)
    check_tied(results, values, **inputs)
    return set(operators)


def inspected(tmp_path):
    """What `inspect` says of the kernel, as a line and as JSON."""
    fbmodel.save(small_model()[0], file := tmp_path / "m.fbm")
    text, data = (CliRunner().invoke(main, ["inspect", str(file), *more]).stdout for more in ([], ["--json"]))
    return " ".join(text.split()).partition(" kernel ")[2], json.loads(data)["kernel"]


@every_encoding
def test_the_kernel_really_runs_by_default(encoding, profiled, tmp_path):
    """The environment is left as it is, so this fails wherever the kernel is absent or turned off."""
    operators = operators_that_answer(encoding, profiled, tmp_path / "m.fbm")
    assert LINEAR in operators
    assert not operators & {"MatMul", "FusedMatMul", "MatMulNBits", "Transpose"}
    # Our own integers are looked up by standard operators, which read only the rows that are wanted.
    assert LOOKUP in operators or encoding in (Encoding.INT8, Encoding.INT4)


@every_encoding
def test_without_the_kernel_the_engine_gives_the_answers(absence, encoding, profiled, tmp_path):
    operators = operators_that_answer(encoding, profiled, tmp_path / "m.fbm")
    assert operators & {"MatMul", "FusedMatMul", "MatMulNBits", "Gemm"}
    assert not operators & {LINEAR, LOOKUP}


@pytest.mark.parametrize("encoding", GGUF_TYPES, ids=lambda e: e.name)
def test_a_plan_lends_the_engine_the_files_own_blocks(encoding, tmp_path):
    """The address of a block is seldom a multiple of its size, and need not be."""
    fbmodel.save(small_model(encoding)[0], file := tmp_path / "m.fbm", prepare=True)
    largest = max(fbmodel.compile(file)._keep_alive, key=len)
    assert not largest.flags.writeable


def test_inspect_says_why_there_is_no_kernel(absence, tmp_path):
    line, data = inspected(tmp_path)
    assert line.startswith(f"none, so each process copies the matrices: {absence}")
    assert (data["path"], data["reason"][: len(absence)]) == (None, absence)


def test_a_path_that_is_named_is_used_and_shown(path, tmp_path):
    options = fbmodel.compile(small_model()[0], threads=2)._session.get_session_options()
    assert [options.get_session_config_entry(f"fbmodel.{key}") for key in ("path", "threads")] == [path, "2"]
    line, data = inspected(tmp_path)
    assert (line.split()[0], data) == (path, {"path": path, "reason": None})


def test_the_quickest_path_is_the_default_and_portable_the_last(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    paths = library.usable_paths()
    assert (library.chosen_path(), paths[-1]) == (paths[0], "portable")


@pytest.mark.parametrize(
    ("value", "usable", "chosen"),
    [
        ("", ["avx2", "portable"], "avx2"),
        (" Portable\n", ["avx2", "portable"], "portable"),
        ("NONE", ["avx2", "portable"], None),
        ("avx512", ["avx512", "avx512bw", "portable"], "avx512"),
        ("avx512", ["avx512bw", "portable"], "avx512bw"),
    ],
)
def test_how_the_variable_is_read(monkeypatch, value, usable, chosen):
    monkeypatch.setattr(library, "_loaded", lambda file: library._Loaded(usable))
    monkeypatch.setenv(VARIABLE, value)
    assert library.chosen_path() == chosen


def test_a_wrong_value_is_told_the_choices(monkeypatch, tmp_path):
    paths = library.usable_paths()
    fbmodel.save(small_model()[0], file := tmp_path / "m.fbm")
    for value in "sse9", "0", "avx2" if "neon" in paths else "neon":
        monkeypatch.setenv(VARIABLE, value)
        message = f"{VARIABLE} is '{value}', and here it can be {', '.join(paths)} or none"
        with pytest.raises(ExecutionError, match=message):
            fbmodel.compile(file)
        assert message in " ".join(CliRunner().invoke(main, ["inspect", str(file)]).output.split())


def test_a_path_that_is_named_is_not_silently_done_without(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "LIBRARY", str(tmp_path / "missing"))
    monkeypatch.setenv(VARIABLE, "portable")
    with pytest.raises(ExecutionError, match="'portable', and there is no kernel, because it was not built"):
        fbmodel.compile(small_model()[0])


@every_encoding
def test_other_providers_get_the_standard_graph(encoding, monkeypatch):
    monkeypatch.setenv(VARIABLE, "portable")
    model, _ = small_model(encoding)
    standard = [node.op_type for node in model.module.methods["forward"].graph.nodes]
    assert DOMAIN in lower(model, CompileRequest.of()).opsets
    for providers in ["CUDAExecutionProvider"], ["CUDAExecutionProvider", "CPUExecutionProvider"]:
        lowered = lower(model, CompileRequest.of(providers=providers))
        operators = [node.op_type for node in lowered.graph.nodes]
        assert (
            "MatMulNBits" in operators
            if encoding.name in ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K")
            else operators == standard
        )
        assert DOMAIN not in lowered.opsets
        assert all(fbmodel.DType.of(b.tensor.dtype).block_size == 1 for b in lowered.graph.initializers)
