"""Start a server on a free port of loopback, and end it."""

import contextlib
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from tools.bench.measure import ROOT, child_environment, memory


class Setup(NamedTuple):
    """`command` follows `program`, and the port follows both. `tree` is where fbmodel is imported from."""

    command: list
    tree: Path = ROOT
    variables: tuple = ()
    program: tuple = (sys.executable, "-m")


class Running(NamedTuple):
    port: int
    pid: int
    started: float

    def pids(self) -> list[int]:
        return [self.pid, *(child.pid for child in psutil.Process(self.pid).children(recursive=True))]

    def memory(self, field: str = "Pss") -> int:
        return sum(memory(pid, field) for pid in self.pids())


def serving(models: Path, *options: object, tree: Path = ROOT) -> Setup:
    return Setup(["fbmodel", "serve", models, *options, "--grpc-port", 0, "--http-port"], tree)


def allow_many_connections() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@contextlib.contextmanager
def running(setup: Setup) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, started = list(map(str, [*setup.program, *setup.command, port])), time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment = child_environment(dict(setup.variables))
    with subprocess.Popen(command, cwd=setup.tree, env=environment, **quiet) as process:
        try:
            yield Running(port, process.pid, started)
        finally:
            process.terminate()
