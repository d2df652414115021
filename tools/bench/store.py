"""A ModelStore of 1,000 models: its first answer, and what it holds while cycling through all.

Each model is 1 MiB and prepared. The first answer includes importing fbmodel and the engine. The limits are a
second, the store's `memory_budget`, and the process's descriptor limit.
"""

import os
import resource
import shutil
import time
from pathlib import Path

import numpy as np

from tools.bench.measure import isolated, memory

COUNT, BUDGET, DESCRIPTORS = 1000, 32 << 20, 256
INPUTS = {"x": np.ones((1, 512), "f4")}


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    place = folder / "store"
    shutil.rmtree(place, ignore_errors=True)
    place.mkdir()
    isolated(write_models, place)
    first = min(isolated(first_answer, place) for _ in range(rounds))
    held, descriptors = isolated(cycle, place)
    shutil.rmtree(place)
    return {
        "store: list and first answer": {"fbmodel": first, "limit": 1},
        "store memory: peak growth while cycling": {"fbmodel": held, "limit": BUDGET},
        "store descriptors: peak while cycling": {"fbmodel": descriptors, "limit": DESCRIPTORS},
    }


def _store(place: str):
    from fbmodel.serving import ModelStore

    os.environ["FBMODEL_CACHE_DIR"] = f"{place}/cache"
    return ModelStore(place, memory_budget=BUDGET, threads=1)


def write_models(place: str) -> None:
    """One MiB each. All are prepared, as a store makes no plans for them."""
    import fbmodel

    for number in range(COUNT):
        g = fbmodel.GraphBuilder()
        weight = g.parameter("w", np.full((512, 512), number, "f4"))
        g.output(g.MatMul(g.input("x", "float32", [1, 512]), weight), "y")
        fbmodel.save(g.model(), f"{place}/{number}.fbm", prepare=True)
    store = _store(place)
    assert all(store.get(name).prepared for name in store.names())


def first_answer(place: str) -> float:
    """Includes importing fbmodel and the engine."""
    start = time.perf_counter()
    store = _store(place)
    assert len(store.names()) == COUNT
    assert store.get("7").run(INPUTS)["y"][0, 0] == 7 * 512
    return time.perf_counter() - start


def cycle(place: str) -> tuple[int, int]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    store = _store(place)
    store.get("0").run(INPUTS)
    before, held, descriptors = memory("self", "Rss"), 0, 0
    for name in store.names():
        assert store.get(name).run(INPUTS)["y"][0, 0] == int(name) * 512
        assert sum(store.resident().values()) <= BUDGET
        held = max(held, memory("self", "Rss") - before)
        descriptors = max(descriptors, len(os.listdir("/proc/self/fd")))
    return held, descriptors
