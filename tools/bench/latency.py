"""The latency of prepared files beside the engine's own, by CPU class, threads and rows.

The prepared file beside both of ONNX Runtime's routes, whose live workers take turns. Rows are tokens, or the
batch of the MatMul model. AVX2 is the same processor with AVX-512 hidden. "Captured latency" is
`fbmodel.torch.capture`, prepared, beside `torch.onnx.export` of the same module: MiniLM on 128 tokens,
ResNet-50 on one image, DistilGPT2 on 64 tokens.
"""

import contextlib
import tempfile
from pathlib import Path

from fbmodel.wording import counted
from tools.bench import models, processors, routes
from tools.bench.driving import started
from tools.bench.measure import isolated, keep_best
from tools.bench.routes import EXTERNAL, PREPACKED, PREPARED, Route

THREADS = (1, 2)
ROWS = (1, 32, 512)
# Each process gets so many turns at a workload. A slow one takes seconds a run.
TURNS, SLOW_TURNS = 5, 2
SLOW = {(models.MATMUL, 512), (models.SMOLLM, 512)}
TURN_SECONDS = 0.04


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    results: dict = {}
    with tempfile.TemporaryDirectory() as scratch:
        classes = processors.available(Path(scratch))
        for cpu, variables in classes.items():
            isolated(processors.check_kernel, cpu, variables=variables)
        for name, place in models.served(folder, only).items():
            workloads = _workloads(name, place, Path(scratch, name))
            for cpu, variables in classes.items():
                with routes.made(place, (PREPARED, EXTERNAL, PREPACKED), variables) as contenders:
                    for threads in THREADS:
                        task = f"latency, {cpu}, {counted(threads, 'thread')}"
                        rows = {f"{task}: {label}": workload for label, workload in workloads.items()}
                        for _ in range(rounds):
                            _take_turns(results, place, contenders, threads, rows)
    for name, place in models.captured(folder, only).items():
        with routes.made(place, (PREPARED, EXTERNAL), {}) as contenders:
            for _ in range(rounds + 1):
                _take_turns(results, place, contenders, 1, {f"captured latency: {name}": (place, TURNS)})
    return results


def _workloads(name: str, place: Path, scratch: Path) -> dict[str, tuple[Path, int]]:
    """For each label, a folder of inputs and a number of turns."""
    if name == models.RESNET:
        return {f"{name}, 1 image": (place, TURNS)}
    workloads = {}
    for rows in ROWS:
        folder = scratch / str(rows)
        folder.mkdir(parents=True)
        models.save_inputs(folder, models.inputs_with_rows(place, rows))
        workloads[f"{name}, {counted(rows, 'row')}"] = folder, SLOW_TURNS if (name, rows) in SLOW else TURNS
    return workloads


def _take_turns(results: dict, place: Path, contenders: dict[str, Route], threads: int, rows: dict) -> None:
    """All contenders stay alive and alternate in short turns, so that a busy moment slows each alike."""
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(started(r, place, threads)) for name, r in contenders.items()}
        expected = workers[EXTERNAL].answer()
        for worker in workers.values():
            worker.check(expected)
        for row, (inputs, turns) in rows.items():
            for worker in workers.values():
                worker.use_inputs(inputs)
            for name, worker in list(workers.items()) * turns:
                keep_best(results, row, name, worker.least_time(TURN_SECONDS))
