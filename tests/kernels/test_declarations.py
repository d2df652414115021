"""What is declared twice agrees: engine.h with ONNX Runtime's header, and operators.py with the C."""

import re
import sys

import pytest

from fbmodel.ir.scaled_blocks import GROUP
from fbmodel.runtime.kernels import operators
from tests.kernels.drivers import output_of
from tests.support import ROOT, program, unavailable

KERNELS = ROOT / "kernels"
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs cc and c++")


def test_engine_h_agrees_with_the_engines_header(tmp_path):
    header = next((ROOT / ".venv/onnxruntime-cpp").rglob("onnxruntime_c_api.h"), None)
    if not header:
        unavailable("conda-forge's onnxruntime-cpp is not in .venv/onnxruntime-cpp")
    source, built = ROOT / "tests/kernels/header.cpp", tmp_path / "header"
    output_of(program("c++"), "-std=c++17", "-I", header.parent, "-I", KERNELS, source, "-o", built)
    names, ours, theirs = zip(*map(str.split, output_of(built).splitlines()), strict=True)
    assert dict(zip(names, ours, strict=True)) == dict(zip(names, theirs, strict=True))
    # Nothing that operator.c calls or fills in was left out.
    text = (KERNELS / "operator.c").read_text()
    used = {*re.findall(r"engine\.([A-Z]\w+)", text), *re.findall(r" \.([A-Z]\w+) =", text)}
    assert {"CreateStatus", "KernelComputeV2"} <= used <= {name[:-2] for name in names if name.endswith("()")}


def test_operators_py_agrees_with_the_c():
    numbers = {encoding.name: encoding.value for encoding in operators.Encoding}
    numbers |= {"ENCODINGS": len(numbers), "GROUP": GROUP, "MAX_SIDE": operators.MAX_SIDE}
    claims = [f'_Static_assert({name} == {number}, "{name} differs");' for name, number in numbers.items()]
    source = "\n".join(['#include "operator.c"', *claims])
    assert output_of(program("cc"), "-fsyntax-only", "-I", KERNELS, "-xc", "-", input=source) == ""
