"""Bind the ports, start the workers, and replace any that dies."""

import contextlib
import gc
import importlib.util
import ipaddress
import multiprocessing
import signal
import socket
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from fbmodel.errors import ExecutionError, require
from fbmodel.interop.engine import engine
from fbmodel.serving.server.access import KEY_VARIABLE
from fbmodel.serving.server.settings import Address, Settings
from fbmodel.serving.stats import WorkerStats
from fbmodel.serving.store import ModelStore, log
from fbmodel.storage.system import descriptor_limit

_HTTP_PACKAGES = "httptools", "msgspec", "python_multipart", "starlette", "uvicorn", "uvloop"
_ENOUGH_DESCRIPTORS = 1 << 16
# A worker ends by itself when its grace is over. This much later it is killed.
_LAST_SECONDS = 1
_RESTART_SECONDS = 1


def allow_more_descriptors() -> int:
    """How many this process may now have. The usual 1,024 are for programs that call `select`."""
    limit = descriptor_limit(raise_to=_ENOUGH_DESCRIPTORS)
    return _ENOUGH_DESCRIPTORS if limit < 0 else min(limit, _ENOUGH_DESCRIPTORS)


def serve(store: ModelStore, settings: Settings, on_ready: Callable[[Settings], None]) -> None:
    """Serve until SIGINT or SIGTERM. Each worker gets its own copy of `store`, which must be unused."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_bound(settings.http, listen=True))
        settings = settings._replace(http=Address(*listener.getsockname()[:2]))
        if settings.grpc:
            # gRPC cannot adopt a socket, so each worker binds this port itself. Ours holds it for them.
            reservation = stack.enter_context(_bound(settings.grpc, listen=False))
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            settings = settings._replace(grpc=Address(*reservation.getsockname()[:2]))
        warn_if_exposed(settings)
        # Forked workers share the imported libraries, if the collector does not write to their pages.
        gc.disable()
        _import_stacks(settings)
        from fbmodel.serving.server import worker  # It needs the packages that were just checked.

        gc.freeze()
        gc.enable()
        stats = [WorkerStats() for _ in range(settings.workers)]
        pool = _Pool(lambda slot, parent: worker.run(store, settings, listener, stats, slot, parent))
        stop = stack.enter_context(_stop_signals())
        stack.callback(pool.close, settings.grace)
        pool.start_all(settings.workers)
        on_ready(settings)
        pool.keep_up(stop)
        listener.close()  # Refuse new connections, which no worker would accept.


def warn_if_exposed(settings: Settings) -> None:
    if not settings.keys and not ipaddress.ip_address(settings.http.host).is_loopback:
        log.warning(
            "anyone who can reach %s can use every model, as there is no API key; set %s or --api-key-file",
            settings.http.host,
            KEY_VARIABLE,
        )


def _import_stacks(settings: Settings) -> None:
    """A lone worker imports the rest when a request needs it. Several would each hold a copy."""
    engine()
    for package in (*_HTTP_PACKAGES, *["grpc"] * bool(settings.grpc)):
        require(package, "serve")
    for package in ("tokenizers", "prometheus_client", *["tritonclient"] * bool(settings.grpc)):
        if settings.workers > 1 or not importlib.util.find_spec(package):
            require(package, "serve")
    if settings.workers > 1:
        for module in ("metrics", *["kserve.grpc_server", "kserve.grpc_service"] * bool(settings.grpc)):
            importlib.import_module(f"{__package__}.{module}")


class _Worker(NamedTuple):
    slot: int
    process: BaseProcess
    started: float


class _Pool:
    """Worker processes. Each reports on its pipe once it is ready, and stops when the pipe is closed.

    The pipe also closes if this process is killed, so no worker is left behind.
    """

    def __init__(self, work: Callable[[int, Connection], None]) -> None:
        self._work = work
        self._workers: dict[Connection, _Worker] = {}

    def start_all(self, count: int) -> None:
        for slot in range(count):
            self._start(slot)
        if not all(map(_reports, self._workers)):
            raise ExecutionError("a worker could not start; its own error is above")

    def keep_up(self, stop: socket.socket) -> None:
        """Until `stop` is readable. A worker that cannot be replaced now is no reason to end the others."""
        due: dict[int, float] = {}
        while True:
            delay = max(min(due.values()) - time.monotonic(), 0) if due else None
            ready: list[Any] = wait([stop, *self._workers], delay)
            if stop in ready:
                return
            for pipe in ready:
                if not _reports(pipe):
                    slot, process, started = self._workers.pop(pipe)
                    pipe.close()
                    process.join()
                    log.warning(
                        "worker %s ended with status %s; starting another", process.pid, process.exitcode
                    )
                    due[slot] = started + _RESTART_SECONDS
            for slot in [slot for slot, when in due.items() if when <= time.monotonic()]:
                try:
                    self._start(slot)
                    del due[slot]
                except OSError as error:
                    log.warning("cannot start a worker: %s", str(error))
                    due[slot] = time.monotonic() + _RESTART_SECONDS

    def close(self, grace: float) -> None:
        deadline = time.monotonic() + grace + _LAST_SECONDS
        for pipe in self._workers:
            pipe.close()
        for worker in self._workers.values():
            worker.process.join(max(deadline - time.monotonic(), 0))
            worker.process.kill()

    def _start(self, slot: int) -> None:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        with theirs:
            process = context.Process(target=self._in_child, args=(slot, ours, theirs))
            process.start()
        self._workers[ours] = _Worker(slot, process, time.monotonic())

    def _in_child(self, slot: int, ours: Connection, parent: Connection) -> None:
        for pipe in (ours, *self._workers):
            pipe.close()
        signal.set_wakeup_fd(-1)
        self._work(slot, parent)


def _reports(pipe: Connection) -> bool:
    """Whether the next news of a worker is that it is ready, rather than that it has ended."""
    try:
        return bool(pipe.recv_bytes())
    except (EOFError, OSError):
        return False


def _bound(address: Address, *, listen: bool) -> socket.socket:
    try:
        family, _, _, _, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        # asyncio turns off Nagle's delay only on sockets that name their protocol.
        bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(resolved)
        if listen:
            bound.listen(socket.SOMAXCONN)
    except OSError as error:
        raise ExecutionError(
            f"cannot listen on {address}: {error.strerror}; choose another host or port"
        ) from error
    return bound


@contextlib.contextmanager
def _stop_signals() -> Iterator[socket.socket]:
    """Yield a socket that becomes readable on SIGINT or SIGTERM."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno())
    before = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGINT, signal.SIGTERM)}
    with reader, writer:
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(-1)
            for number, handler in before.items():
                signal.signal(number, handler)
