"""The working tree's speed beside that of a commit: python -m tools.bench.against COMMIT [ROUNDS].

The two take turns, each in a process of its own, and a time is the least of all its runs.
"""

import compileall
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tools.bench.measure import ROOT, best_time

ALLOWED = 1.05
SIZES = {"300 tensors": (300, 256), "10,000 tensors": (10_000, 256), "100 MiB": (25, 1 << 20)}
SUFFIXES = ("fbm", "safetensors", "gguf", "npz")


def tensors(workload: str) -> dict:
    import numpy as np

    count, size = SIZES[workload]
    return {f"layers.{n}.weight": np.full((16, size // 16), n, "f4") for n in range(count)}


def write_files(folder: str) -> None:
    import torch

    import fbmodel
    from tools.bench.graphs import write_graph

    vocabulary = {"tokens": [f"token{n}" for n in range(150_000)]}
    for workload in SIZES:
        for suffix in SUFFIXES:
            fbmodel.save(tensors(workload), f"{folder}/{workload}.{suffix}")
    fbmodel.save(tensors("300 tensors"), f"{folder}/vocabulary.gguf", metadata=vocabulary)
    torch.save(
        {n: torch.from_numpy(t) for n, t in tensors("300 tensors").items()}, f"{folder}/300 tensors.pt"
    )
    write_graph(folder, 10_000)
    os.sync()


def time_tasks(folder: str) -> dict[str, float]:
    import fbmodel

    tasks = {}
    files = [f"300 tensors.{suffix}" for suffix in (*SUFFIXES, "pt")]
    for name in (*files, "10,000 tensors.fbm", "100 MiB.fbm", "vocabulary.gguf", "graph.fbm", "graph.onnx"):
        path = f"{folder}/{name}"
        tasks[f"open: {name}"] = lambda path=path: fbmodel.load(path)
        tasks[f"identify: {name}"] = lambda path=path: fbmodel.identify(path)
        tasks[f"verify: {name}"] = lambda path=path: fbmodel.verify(path)
        if name.startswith("graph"):
            tasks[f"read the nodes: {name}"] = lambda path=path: fbmodel.load(path).graph.nodes
        else:
            tasks[f"read one tensor: {name}"] = lambda p=path: (
                fbmodel.load(p).tensors["layers.7.weight"].max()
            )
            tasks[f"read all tensors: {name}"] = lambda path=path: list(fbmodel.load(path).tensors.values())
    tasks["identify: a text file"] = lambda: fbmodel.identify(__file__)
    times = {row: best_time(task, budget=0.05) for row, task in tasks.items()}

    saved = {f"300 tensors.{suffix}": tensors("300 tensors") for suffix in SUFFIXES}
    saved |= {f"{workload}.fbm": tensors(workload) for workload in SIZES}
    saved |= dict.fromkeys(("graph.fbm", "graph.onnx"), fbmodel.load(f"{folder}/graph.fbm").model)
    for name, model in saved.items():
        target = Path(folder, f"saved {name}")
        times[f"save: {name}"] = best_time(
            lambda model=model, target=target: fbmodel.save(model, target),
            lambda target=target: target.unlink(missing_ok=True),
            budget=0.1,
        )
    return times


def run_in(tree: Path, script: str) -> str:
    """`python -c` puts the working folder first on the path, so its fbmodel is the one that is imported."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.check_output([sys.executable, "-c", script], cwd=tree, env=environment, text=True)


def main(commit: str, rounds: str = "9") -> None:
    call = "import json, tools.bench.against as a; print(json.dumps(a.{}({!r})))"
    importing = "import time; start = time.perf_counter(); import fbmodel; print(time.perf_counter() - start)"
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "fbmodel"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tree_files:
            tree_files.extractall(folder, filter="data")
        best: dict[Path, dict[str, float]] = {Path(folder): {}, ROOT: {}}
        for tree in best:
            compileall.compile_dir(tree / "fbmodel", quiet=1)
        run_in(ROOT, call.format("write_files", folder))
        for tree in list(best) * int(rounds):
            times = json.loads(run_in(tree, call.format("time_tasks", folder)))
            times["import"] = min(float(run_in(tree, importing)) for _ in range(5))
            best[tree] = {row: min(time, best[tree].get(row, time)) for row, time in times.items()}
    theirs, ours = best.values()
    for row in sorted(ours):
        ratio = ours[row] / theirs[row]
        verdict = "slower" if ratio > ALLOWED else ""
        print(f"{row:44} {theirs[row] * 1e6:12,.1f} µs {ours[row] * 1e6:12,.1f} µs {ratio:6.2f}x {verdict}")


if __name__ == "__main__":
    main(*sys.argv[1:])
