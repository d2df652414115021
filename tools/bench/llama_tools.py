"""Have llama.cpp itself convert a checkpoint and quantize it, as it did for the usual downloads."""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.bench import llama_build, processors
from tools.bench.llama_engine import bindings
from tools.bench.measure import child_environment, isolated


def convert(folder: Path, checkpoint: Path, name: str, target: Path) -> None:
    """From the safetensors in `checkpoint` to a GGUF in bfloat16. llama.cpp is kept in `folder`."""
    script, partial = llama_build.source(folder) / "convert_hf_to_gguf.py", f"{target}.partial"
    options = "--outtype", "bf16", "--model-name", name, "--outfile", partial
    _quietly(sys.executable, script, checkpoint, *options)
    os.replace(partial, target)


def quantize(folder: Path, source: Path, target: Path, kind: str = "Q4_K_M") -> None:
    """With its default settings, and so without an importance matrix."""
    variables = llama_build.built(folder, processors.own())
    isolated(_quantize, source, partial := f"{target}.partial", kind, variables=variables)
    os.replace(partial, target)


def quantize_by_importance(source: Path, target: Path, text: str) -> None:
    """As the better downloads are made: weighted by what each column is given on `text`.

    conda-forge's programs do for this, since no time is measured.
    """
    programs, partial = Path(sys.prefix, "llama/bin"), f"{target}.partial"
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        (prose := Path(scratch, "text")).write_text(text)
        importance = Path(scratch, "importance.gguf")
        _quietly(programs / "llama-imatrix", "-m", source, "-f", prose, "-o", importance, "--no-ppl")
        _quietly(programs / "llama-quantize", "--imatrix", importance, source, partial, "Q4_K_M")
    os.replace(partial, target)


def _quantize(source: str, target: str, kind: str) -> None:
    c = bindings()
    options = c.llama_model_quantize_default_params()
    options.ftype = getattr(c, f"LLAMA_FTYPE_MOSTLY_{kind}")
    status = c.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(options))
    assert status == 0, f"llama.cpp cannot quantize {source}"


def _quietly(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), env=child_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
