"""PyTorch checkpoints, beside `torch.load`.

The workloads of weights.py, as `torch.save` writes them. Each contender opens the file and takes every
tensor, with `mmap=True` for torch. Its default, `weights_only=True`, is the peer, since it too runs no code
from the file. The unsafe way is shown as well.
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from tools.bench.measure import ROOT, best_time, child_environment, isolated, keep_best
from tools.bench.weights import REAL, write_source

WORKLOADS = ("300 tensors", "10,000 tensors", *REAL)
OPEN, START = "checkpoint, all tensors: {}", "process start to all tensors: {}"
SAFE, UNSAFE = "torch.load", "torch.load, running its code"
# The module, and the tensors of the file at `path`.
CONTENDERS = {
    "fbmodel": ("fbmodel", "list(fbmodel.load(path).tensors.values())"),
    SAFE: ("torch", "list(torch.load(path, mmap=True).values())"),
    UNSAFE: ("torch", "list(torch.load(path, mmap=True, weights_only=False).values())"),
}


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    results: dict = {}
    for workload in [name for name in WORKLOADS if name in only or not only]:
        (scratch := folder / "checkpoints").mkdir(exist_ok=True)
        path = isolated(write_checkpoint, workload, scratch)
        for name, (module, expression) in [*CONTENDERS.items()] * rounds:
            keep_best(results, OPEN.format(workload), name, isolated(time_opening, name, path))
            script = f"import os, sys, {module}; path = sys.argv[1]; {expression}; os._exit(0)"
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-c", script, path], cwd=ROOT, env=child_environment(), check=True
            )
            keep_best(results, START.format(workload), name, time.perf_counter() - start)
        shutil.rmtree(scratch)
    return results


def write_checkpoint(workload: str, folder: str) -> str:
    import safetensors.torch
    import torch

    write_source(workload, folder)
    tensors = safetensors.torch.load_file(f"{folder}/source.safetensors")
    torch.save({name: tensor.clone() for name, tensor in tensors.items()}, path := f"{folder}/model.pt")
    return path


def time_opening(name: str, path: str) -> float:
    module, expression = CONTENDERS[name]
    code, names = compile(expression, name, "eval"), {module: __import__(module), "path": path}
    return best_time(lambda: eval(code, names))
