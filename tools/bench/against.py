"""The working tree's speed beside that of a commit: python -m tools.bench.against COMMIT [ROUNDS].

Each has a process of its own. They take turns at every task, so that a busy moment slows both, and a time is
the least of all its runs.
"""

import compileall
import contextlib
import functools
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from tools.bench.measure import ROOT, best_time, keep_best

ALLOWED = 1.05
TURNS = 3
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


def timers(folder: str) -> dict[str, Callable[[], float]]:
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
    times = {row: functools.partial(best_time, task, budget=0.02, least=2) for row, task in tasks.items()}

    saved = {f"300 tensors.{suffix}": tensors("300 tensors") for suffix in SUFFIXES}
    saved |= {f"{workload}.fbm": tensors(workload) for workload in SIZES}
    saved |= dict.fromkeys(("graph.fbm", "graph.onnx"), fbmodel.load(f"{folder}/graph.fbm").model)
    for name, model in saved.items():
        target = Path(folder, f"saved {name}")
        times[f"save: {name}"] = functools.partial(
            best_time,
            lambda model=model, target=target: fbmodel.save(model, target),
            lambda target=target: target.unlink(missing_ok=True),
            budget=0.02,
            least=2,
        )
    return times


def answer(folder: str) -> None:
    """Name the tasks, then time each that is asked for."""
    known = timers(folder)
    print("\t".join(known), flush=True)
    for row in sys.stdin:
        print(known[row.strip()](), flush=True)


def python_in(tree: Path, script: str) -> subprocess.Popen:
    """`python -c` puts the working folder first on the path, so its fbmodel is the one that is imported."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen([sys.executable, "-c", script], cwd=tree, env=environment, **pipes)


def one_round(trees: list[Path], folder: str, results: dict) -> None:
    importing = "import time; start = time.perf_counter(); import fbmodel; print(time.perf_counter() - start)"
    answering = f"from tools.bench.against import answer; answer({folder!r})"
    with contextlib.ExitStack() as stack:
        workers = {tree: stack.enter_context(python_in(tree, answering)) for tree in trees}
        rows, _ = (worker.stdout.readline().strip().split("\t") for worker in workers.values())
        for row in rows:
            for tree in trees * TURNS:
                print(row, file=workers[tree].stdin)
                keep_best(results, row, tree, float(workers[tree].stdout.readline()))
    for tree in trees * 3 * TURNS:
        keep_best(results, "import", tree, float(python_in(tree, importing).communicate()[0]))


def extract(commit: str, tree: Path, *more: str) -> None:
    """The package as it was then, with its bytecode, and any `more` folders."""
    archive = subprocess.check_output(["git", "archive", commit, "fbmodel", *more], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tree_files:
        tree_files.extractall(tree, filter="data")
    compileall.compile_dir(tree / "fbmodel", quiet=1)


def main(commit: str, rounds: str = "7") -> None:
    results: dict = {}
    with tempfile.TemporaryDirectory() as folder:
        trees = [Path(folder), ROOT]
        extract(commit, trees[0])
        compileall.compile_dir(ROOT / "fbmodel", quiet=1)
        write_files(folder)
        for _ in range(int(rounds)):
            one_round(trees, folder, results)
    for row, times in sorted(results.items()):
        theirs, ours = (times[tree] for tree in trees)
        verdict = "slower" if ours > ALLOWED * theirs else ""
        print(f"{row:44} {theirs * 1e6:12,.1f} µs {ours * 1e6:12,.1f} µs {ours / theirs:6.2f}x {verdict}")


if __name__ == "__main__":
    main(*sys.argv[1:])
