"""What checking weights adds to the first answer, where this machine has checked the file and where not.

These are the prepared models of inference.py, from the path to the first answer on one thread. "Without
checks" is the commit `0be22e6`, which answered from weights that it had not checked. Each contender gets 24
warm starts and ten cold ones. The limit is the target. For a warm file that is not yet checked, that is the
time without checks plus one pass of XXH3 over a new mapping on all cores.
"""

import contextlib
import mmap
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from tools.bench import against, models, routes
from tools.bench.driving import started
from tools.bench.inference import fill_page_cache, turns
from tools.bench.measure import evict, isolated, keep_best
from tools.bench.routes import PREPARED, Route

ROW = "first answer, {}, {}: {}"
CHECKED, UNCHECKED = "checked before", "not yet checked"
# The last commit that answered from weights without checking them.
BEFORE, BEFORE_COMMIT = "fbmodel, without checks", "0be22e69c0c03daa91550630765139000059b7c8"
_PIECE_BYTES = 8 << 20


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    results: dict = {}
    against.extract(BEFORE_COMMIT, tree := folder / "without checks", "kernels")
    subprocess.run([sys.executable, tree / "kernels/build.py"], check=True)
    for model, place in models.served(folder, only).items():
        with routes.made(place, [PREPARED], {}) as made:
            ours = made[PREPARED]
            contenders = {
                CHECKED: ours,
                UNCHECKED: ours._replace(cache=ours.cache.with_name("emptied cache")),
                BEFORE: ours._replace(variables={"PYTHONPATH": str(tree)}),
            }
            fill_page_cache(made)
            warm = _first_answers(place, contenders, 12 * rounds, is_cold=False)
            hashing = min(isolated(time_hashing, ours.model) for _ in range(4 * rounds))
            cold = _first_answers(place, contenders, 5 * rounds, is_cold=True)
        for cache, times, limit in (
            ("warm", warm, warm[BEFORE] + hashing),
            ("cold", cold, 1.1 * cold[BEFORE]),
        ):
            for state, most in ((CHECKED, 1.03 * times[BEFORE]), (UNCHECKED, limit)):
                row = {"fbmodel": times[state], BEFORE: times[BEFORE], "limit": most}
                results[ROW.format(state, cache, model)] = row
    return results


def _first_answers(
    place: Path, contenders: dict[str, Route], rounds: int, *, is_cold: bool
) -> dict[str, float]:
    times: dict = {}
    with started(contenders[BEFORE], place) as worker:
        expected = worker.answer()
    for name, route in turns(contenders, rounds):
        if name == UNCHECKED:
            with contextlib.suppress(FileNotFoundError):
                (route.cache / "checked").unlink()
        if is_cold:
            evict(route.model)
        with started(route, place) as worker:
            worker.check(expected)
            keep_best(times, "", name, worker.first_answer)
    return times[""]


def time_hashing(path: str) -> float:
    """One pass over a new mapping, in even pieces on every core."""
    with open(path, "rb") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        data, start = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), time.perf_counter()
        pieces = (data[offset : offset + _PIECE_BYTES] for offset in range(0, len(data), _PIECE_BYTES))
        list(pool.map(xxhash.xxh3_64_intdigest, pieces))
        return time.perf_counter() - start
