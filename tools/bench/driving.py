"""Start inference workers, give them commands, and check their answers."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tools.bench.measure import child_environment
from tools.bench.routes import Route

SCRIPT = Path(__file__).with_name("worker.py")
# Of an output's largest value. Another order of summing stays well within it, and bfloat16 does not.
TOLERANCE = 1e-3


class Worker:
    """A process that has given its first answer. Times are in seconds, and memory is in bytes."""

    def __init__(self, name: str, process: subprocess.Popen, started: float) -> None:
        self.name, self._process, self.pid = name, process, process.pid
        self._reply()
        self.since_start = time.perf_counter() - started
        self.compile, self.first_answer, self.private_memory = map(float, self._reply().split())

    def answer(self) -> list[np.ndarray]:
        """Ask before any further run, which may reuse the first one's buffers."""
        with tempfile.TemporaryDirectory() as folder:
            self._ask("save", f"{folder}/answer.npz")
            with np.load(f"{folder}/answer.npz") as outputs:
                return list(outputs.values())

    def check(self, expected: list[np.ndarray]) -> None:
        for ours, theirs in zip(self.answer(), expected, strict=True):
            allowed = TOLERANCE * np.abs(theirs).max()
            np.testing.assert_allclose(ours, theirs, 0, allowed, err_msg=self.name, strict=True)

    def use_inputs(self, folder: Path) -> None:
        self._ask("inputs", folder)

    def least_time(self, seconds: float) -> float:
        return self._ask("time", seconds)

    def _ask(self, command: str, argument: object) -> float:
        print(command, argument, file=self._process.stdin, flush=True)
        return float(self._reply())

    def _reply(self) -> str:
        if line := self._process.stdout.readline():
            return line
        raise RuntimeError(f"the worker of {self.name} ended with status {self._process.wait()}")


@contextlib.contextmanager
def started(route: Route, inputs: Path, threads: int = 1) -> Iterator[Worker]:
    # -P keeps the script's neighbours from hiding a library's modules.
    command = [sys.executable, "-P", SCRIPT, route.engine, route.model, str(threads), inputs]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment, start = child_environment(route.environment()), time.perf_counter()
    with subprocess.Popen(command, env=environment, **pipes) as process:
        yield Worker(route.name, process, start)
