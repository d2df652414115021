"""One worker process: REST under uvicorn and gRPC, on one event loop and one store."""

import asyncio
import socket
from multiprocessing.connection import Connection

import uvicorn

from fbmodel.serving.server.dataplane import StoreDataPlane
from fbmodel.serving.server.grpc_service import grpc_server
from fbmodel.serving.server.rest import rest_app
from fbmodel.serving.server.settings import GRACE_SECONDS, Address
from fbmodel.serving.store import ModelStore


def run(
    store: ModelStore, listener: socket.socket, grpc: Address, max_request_bytes: int, parent: Connection
) -> None:
    async def serve() -> None:
        dataplane = StoreDataPlane(store)
        config = uvicorn.Config(
            rest_app(dataplane, max_request_bytes),
            lifespan="off",
            log_config=None,
            access_log=False,
            # Longer than the idle time of common load balancers, which would else reuse a closed connection.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        rest = uvicorn.Server(config)
        rpc = grpc_server(dataplane, grpc, max_request_bytes)
        await rpc.start()

        stopping, loop = asyncio.Event(), asyncio.get_running_loop()
        loop.add_reader(parent.fileno(), stopping.set)
        serving = asyncio.create_task(rest.serve([listener]))
        # uvicorn ends by itself on SIGINT or SIGTERM.
        serving.add_done_callback(lambda _: stopping.set())
        parent.send_bytes(b"ready")
        await stopping.wait()
        loop.remove_reader(parent.fileno())
        rest.should_exit = True
        await asyncio.gather(serving, rpc.stop(GRACE_SECONDS))

    asyncio.run(serve())
