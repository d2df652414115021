"""Run one measurement in a process of its own, and time things inside it.

Alternating contenders within one process distorts sub-millisecond figures many times over.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_FOLDER = Path(tempfile.gettempdir(), "fbmodel-bench")
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def child_environment(variables: dict[str, str] | None = None) -> dict[str, str]:
    return os.environ | NO_TELEMETRY | (variables or {})


def python(
    module: str, *arguments: object, tree: Path = ROOT, variables: dict[str, str] | None = None
) -> str:
    """What `python -m` prints. It runs in `tree`, and so imports the fbmodel that is there."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.check_output(command, cwd=tree, env=child_environment(variables), text=True)


def isolated(function: Callable[..., Any], *arguments: Any, variables: dict[str, str] | None = None) -> Any:
    """`function(*arguments)` in a fresh interpreter. Arguments and result travel as JSON."""
    call = json.dumps([function.__module__, function.__name__, arguments], default=str)
    return json.loads(python("tools.bench.measure", call, variables=variables).splitlines()[-1])


def best_time(
    work: Callable[[], Any], before: Callable[[], Any] = int, *, budget: float = 0.3, least: int = 3
) -> float:
    """The least of several runs, in seconds. `before`, and freeing the result, are not timed."""
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < least or time.perf_counter() < deadline:
        before()
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
        del result
        # A first run often pays for memory that the machine has never touched, so few are trusted alone.
        if min(times) > (5 if len(times) == 1 else 1):
            break
    return min(times)


def keep_best(results: dict[str, Any], row: str, contender: str, value: float) -> None:
    values = results.setdefault(row, {})
    values[contender] = min(value, values.get(contender, value))


def evict(path: Path) -> None:
    """Drop a file from the page cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_plainly(path: Path) -> None:
    chunk = bytearray(1 << 20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(chunk):
            pass


def warm(*paths: Path) -> None:
    """Fill the page cache anew. What a writer or a mapping left there is quicker or slower to map."""
    for path in paths:
        evict(path)
        read_plainly(path)


def memory(process: int | str, field: str) -> int:
    """A field of smaps_rollup, such as Pss or Anonymous, in bytes."""
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field + ":"))


if __name__ == "__main__":
    module, name, given = json.loads(sys.argv[1])
    print(json.dumps(getattr(importlib.import_module(module), name)(*given)))
