"""Bind the ports, start the workers, and replace any that dies."""

import contextlib
import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from fbmodel.errors import ExecutionError, require
from fbmodel.serving.server.settings import GRACE_SECONDS, Address
from fbmodel.serving.store import ModelStore, log


def serve(
    store: ModelStore,
    http: Address,
    grpc: Address,
    *,
    workers: int,
    max_request_bytes: int,
    on_ready: Callable[[Address, Address], None],
) -> None:
    """Serve until SIGINT or SIGTERM. Each worker gets its own copy of `store`, which must be unused."""
    with (
        _bound(http, listen=True) as listener,
        _bound(grpc, listen=False) as reservation,
        tempfile.TemporaryDirectory(prefix="fbmodel-metrics-") as metrics_folder,
    ):
        # gRPC cannot adopt a socket, so each worker binds this port itself. Ours holds it for them.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        http, grpc = (Address(*bound.getsockname()[:2]) for bound in (listener, reservation))
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_folder
        _import_kserve()
        from fbmodel.serving.server import metrics, worker

        # Forked workers share the imported libraries, if the collector does not write to their pages.
        gc.freeze()
        pool = _Pool(lambda parent: worker.run(store, listener, grpc, max_request_bytes, parent))
        with _stop_signals() as stop, contextlib.closing(pool):
            pool.start(workers)
            on_ready(http, grpc)
            while lost := pool.wait_for_loss(stop):
                log.warning("worker %s ended with status %s; starting another", lost.pid, lost.exitcode)
                metrics.forget_worker(lost.pid)
                pool.start(1)
            listener.close()  # Refuse new connections, which no worker would accept.


class _Pool:
    """Worker processes. Each reports on its pipe once it is ready, and stops when the pipe is closed.

    The pipe also closes if this process is killed, so no worker is left behind.
    """

    def __init__(self, work: Callable[[Connection], None]) -> None:
        self._work = work
        self._workers: dict[Connection, BaseProcess] = {}

    def start(self, count: int) -> None:
        context = multiprocessing.get_context("fork")
        started = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            self._workers[ours] = context.Process(target=self._in_child, args=(theirs,))
            self._workers[ours].start()
            theirs.close()
            started.append(ours)
        for pipe in started:
            try:
                pipe.recv_bytes()
            except EOFError:
                raise ExecutionError("a worker could not start; its own error is above") from None

    def _in_child(self, parent: Connection) -> None:
        for pipe in self._workers:
            pipe.close()
        signal.set_wakeup_fd(-1)
        self._work(parent)

    def wait_for_loss(self, stop: socket.socket) -> BaseProcess | None:
        """The next worker to end, or None once `stop` is readable."""
        ready: list[Any] = wait([stop, *self._workers])
        if stop in ready:
            return None
        lost = self._workers.pop(ready[0])
        ready[0].close()
        lost.join()
        return lost

    def close(self) -> None:
        for pipe in self._workers:
            pipe.close()
        for process in self._workers.values():
            process.join(GRACE_SECONDS + 5)
            process.kill()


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


def _import_kserve() -> None:
    # On import it parses the command line as its own, and exits if it does not like it.
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        require("kserve", "serve")
    finally:
        sys.argv = arguments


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
