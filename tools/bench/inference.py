"""From a model's path to its first answer beside ONNX Runtime and OpenVINO, and the memory and disk used.

Models:
- MiniLM: `Xenova/all-MiniLM-L6-v2`, on 32 tokens.
- ResNet-50: the stock export of `microsoft/resnet-50`, on one 224-pixel image.
- 500 MB MatMul: 30 layers of 2048 x 2048, on a batch of 8.
- SmolLM2: the stock export of `SmolLM2-135M-Instruct` in float32, without a key-value cache, on 5 tokens.

Contenders:
- fbmodel: a prepared file that this machine has checked before, with no cache entry.
- all imported: the same, once fbmodel's own modules are loaded, as for a process's second model.
- blocked release: the release `f750504`, which stored matrices interleaved, with a file that it prepared.
- cache entry: the unprepared file, after `graph_compile_ahead`.
- ModelStore: the prepared file, and checks every weight first.
- ONNX Runtime: an ONNX file with external data.
- prepacked: the engine's own optimized and prepacked model, without the fusion of skip connections and layer
  norms, which is slower. It then calls `malloc_trim`.
- OpenVINO: the ONNX file, in float32, from its `CACHE_DIR`.

Rows:
- first answer: from the path to the first result, on one thread. numpy, the engine and `fbmodel` are imported
  already, but not the modules that fbmodel imports on need. The limit is one warm run, plus a plain read of
  the whole file when cold; a start need not read all of an embedding.
- process start to first answer: the same, warm, from starting the interpreter.
- private memory: the anonymous memory that compiling and one run add.
- unprepared compile: from the path to a session. A captured model is held against the stock export of the
  same module.
- memory, N running: the total PSS of N whole worker processes. The limit is the weights.

Each contender gets eight warm starts and three cold ones, in a shuffled order, and its answer is checked
against the engine's. "Cold" means that its model, data and cache are dropped from the page cache. While the
engine starts, fbmodel has a second thread read the weights ahead.
"""

import contextlib
import os
import random
from collections.abc import Iterator
from pathlib import Path

from tools.bench import models, routes
from tools.bench.driving import started
from tools.bench.measure import best_time, evict, isolated, keep_best, memory, read_plainly
from tools.bench.routes import EXTERNAL, OPENVINO, PREPARED, UNPREPARED, Route

WORKERS = (1, 4)


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    results: dict = {}
    for name, place in models.served(folder, only).items():
        with routes.made(place, routes.ALL, {}) as contenders:
            results |= {f"{task}: {name}": row for task, row in _served(place, contenders, rounds).items()}
    for name, place in models.captured(folder, only).items():
        with routes.made(place, (PREPARED, UNPREPARED, EXTERNAL), {}) as contenders:
            for contender, route in turns({n: contenders[n] for n in (UNPREPARED, EXTERNAL)}, 4 * rounds):
                with started(route, place) as worker:
                    keep_best(results, f"unprepared compile: captured {name}", contender, worker.compile)
            results[f"file size: captured {name}"] = _file_sizes(contenders)
    return results


def _served(place: Path, contenders: dict[str, Route], rounds: int) -> dict:
    with started(contenders[EXTERNAL], place) as worker:
        expected = worker.answer()
    with started(contenders[OPENVINO], place):
        pass  # Fills its cache.
    rows: dict = {"first answer, warm": {}, "first answer, cold": {}}  # These lead the table.
    fill_page_cache(contenders)
    _warm_starts(rows, place, contenders, expected, 4 * rounds)
    _cold_starts(rows, place, contenders, expected, rounds + 1)
    fill_page_cache(contenders)
    _shared_memory(rows, place, contenders)
    rows["file size"] = _file_sizes(contenders)
    assert os.listdir(contenders[PREPARED].cache) == ["checked"], "the prepared file used a cache entry"
    return rows


def fill_page_cache(contenders: dict[str, Route]) -> None:
    """By a plain read for all, as what a writer or a mapping left there is quicker or slower to map."""
    for path in {path for route in contenders.values() for path in route.files()}:
        evict(path)
        read_plainly(path)


def turns(contenders: dict[str, Route], rounds: int) -> Iterator[tuple[str, Route]]:
    """In another order each round, as the system tidies up after one worker while the next starts."""
    for seed in range(rounds):
        yield from random.Random(seed).sample(list(contenders.items()), len(contenders))


def _warm_starts(rows: dict, place: Path, contenders: dict[str, Route], expected: list, rounds: int) -> None:
    for name, route in turns(contenders, rounds):
        with started(route, place) as worker:
            worker.check(expected)
            keep_best(rows, "first answer, warm", name, worker.first_answer)
            keep_best(rows, "process start to first answer", name, worker.since_start)
            if name in (UNPREPARED, EXTERNAL):
                keep_best(rows, "unprepared compile", name, worker.compile)
            keep_best(rows, "private memory", name, worker.private_memory)
            if name in (PREPARED, EXTERNAL):
                keep_best(rows, "first answer, warm", "limit", worker.least_time(0.15))


def _cold_starts(rows: dict, place: Path, contenders: dict[str, Route], expected: list, rounds: int) -> None:
    prepared, warm_run = contenders[PREPARED].model, rows["first answer, warm"]["limit"]
    for name, route in turns(contenders, rounds):
        for path in route.files():
            evict(path)
        with started(route, place) as worker:
            worker.check(expected)
            keep_best(rows, "first answer, cold", name, worker.first_answer)
    for _ in range(rounds):
        read = best_time(lambda: read_plainly(prepared), lambda: evict(prepared), budget=0, least=1)
        keep_best(rows, "first answer, cold", "limit", read + warm_run)


def _shared_memory(rows: dict, place: Path, contenders: dict[str, Route]) -> None:
    weights = isolated(weight_bytes, place)
    for name, route in contenders.items():
        with contextlib.ExitStack() as stack:
            workers: list = []
            for count in WORKERS:
                workers += [stack.enter_context(started(route, place)) for _ in range(count - len(workers))]
                total = sum(memory(worker.pid, "Pss") for worker in workers)
                rows.setdefault(f"memory, {count} running", {"limit": weights})[name] = total


def _file_sizes(contenders: dict[str, Route]) -> dict[str, int]:
    return {name: contenders[name].model.stat().st_size for name in (PREPARED, UNPREPARED)}


def weight_bytes(place: str) -> int:
    import fbmodel

    tensors = fbmodel.load(f"{place}/model.fbm").tensors
    return sum(tensors.info(name).nbytes for name in tensors)
