"""One worker process: REST and gRPC, on one event loop and one scheduler."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection

import uvloop

from fbmodel.serving.scheduler import Scheduler
from fbmodel.serving.server.connections import Connections
from fbmodel.serving.server.gateway import Gateway
from fbmodel.serving.server.http_app import HttpApp
from fbmodel.serving.server.settings import Settings
from fbmodel.serving.stats import WorkerStats
from fbmodel.serving.store import ModelStore, log

_SWEEP_SECONDS = 0.5
# After each call of the system, the event loop waits so long for a thread that is busy in Python.
_SWITCH_SECONDS = 0.0005


def run(
    store: ModelStore,
    settings: Settings,
    listener: socket.socket,
    stats: Sequence[WorkerStats],
    slot: int,
    parent: Connection,
) -> None:
    async def serve() -> None:
        stats[slot].take_over()
        scheduler = Scheduler(store, settings.limits, stats[slot])
        gateway = Gateway(scheduler, settings.keys, settings.origins, stats)
        stopping, loop = asyncio.Event(), asyncio.get_running_loop()
        loop.add_reader(parent.fileno(), stopping.set)
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stopping.set)
        scheduler.warm_up()
        rpc = None
        if settings.grpc:
            from fbmodel.serving.server.kserve.grpc_server import grpc_server  # --no-grpc starts without it.

            await (rpc := grpc_server(gateway, settings)).start()
        connections = Connections(HttpApp(gateway), listener, settings)

        def sweep() -> None:
            loop.call_later(_SWEEP_SECONDS, sweep)
            connections.sweep()
            gateway.uploads.sweep()
            gateway.downloads.sweep()

        sweep()
        parent.send_bytes(b"ready")
        await stopping.wait()
        loop.remove_reader(parent.fileno())
        gateway.is_stopping = True
        closing = [connections.close(), *([rpc.stop(settings.grace)] if rpc else [])]
        _, unfinished = await asyncio.wait(map(asyncio.create_task, closing), timeout=settings.grace)
        if unfinished:
            log.warning("stopping with requests unanswered after %g s", settings.grace)
        # An orderly exit would wait for every thread, and one may be in a node that has no end.
        os._exit(0)

    sys.setswitchinterval(_SWITCH_SECONDS)
    uvloop.run(serve())
