"""HTTP connections: how many there may be, how long a client may dawdle, and what happens when it leaves.

uvicorn speaks the protocol. Its own server is not used, since that has no limit on a silent socket.
"""

import asyncio
import contextlib
import email.utils
import logging
import socket
import time
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from fbmodel.serving.server.settings import Settings

_MOST_HEADER_BYTES, _MOST_UNSENT_BYTES = 64 << 10, 512 << 10
# A connection that has only just come, or been answered, is about to be used.
_FRESH_SECONDS = 1
_RETRY_SECONDS = 0.05


class Connection(HttpToolsProtocol):
    """A request finds it in its scope's state."""

    def __init__(self, owner: "Connections") -> None:
        super().__init__(owner.config, owner.state, {"connection": self})
        self._owner = owner
        self._header_bytes: int | None = 0
        # The handshake at first, and then each request in turn.
        self.task: asyncio.Task[Any] | None = None

    def waits_for_client(self, is_waiting: bool = True) -> None:
        """Start the client's time anew, or stop it unless it has yet to read an answer."""
        self._owner.idle.pop(self, None)
        if (is_waiting or (self.flow and self.flow.write_paused)) and self in self._owner.open:
            self._owner.idle[self] = time.monotonic()

    def abort(self) -> None:
        if self.transport:
            self.transport.abort()
        self.forget()

    def forget(self) -> None:
        self._owner.open.discard(self)
        self.waits_for_client(False)
        if task := self.task:
            self.task = None
            task.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.forget()

    def data_received(self, data: bytes) -> None:
        was_in_headers = self._header_bytes is not None
        super().data_received(data)
        if was_in_headers and self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MOST_HEADER_BYTES:
                self.send_400_response(f"The headers are longer than {_MOST_HEADER_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def pause_writing(self) -> None:
        super().pause_writing()
        self.waits_for_client()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.waits_for_client(self.task is None)


class Connections:
    def __init__(self, app: ASGIApp, listener: socket.socket, settings: Settings) -> None:
        self._app, self._listener, self._settings = app, listener, settings
        self.config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=settings.client_timeout,  # type: ignore[arg-type]
        )
        logging.getLogger("uvicorn.access").propagate = False
        self.state = ServerState()
        self.open: set[Connection] = set()
        # Those that wait for their client, and since when, the longest first.
        self.idle: dict[Connection, float] = {}
        self.sweep()
        self._accepting = asyncio.create_task(self._accept())

    def sweep(self) -> None:
        self.state.default_headers = [(b"date", email.utils.formatdate(usegmt=True).encode())]
        while self._drop_one_idle_for(self._settings.client_timeout):
            pass

    async def close(self) -> None:
        """Returns once every request that was accepted has been answered."""
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        while self.open:
            await asyncio.sleep(_RETRY_SECONDS)
            for connection in list(self.open):
                if connection.cycle:
                    connection.shutdown()
                # TLS would wait for an idle client to agree to the end.
                would_stay = not connection.cycle or (self._settings.certificate and connection.task is None)
                if would_stay and time.monotonic() - self.idle.get(connection, 0) > _FRESH_SECONDS:
                    connection.abort()

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        # Or the system takes megabytes at a time, and a slow reader looks like one that has stopped.
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
        while True:
            if len(self.open) >= self._settings.max_connections and not self._drop_one_idle_for(
                _FRESH_SECONDS
            ):
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            try:
                accepted, _ = await loop.sock_accept(self._listener)
            except OSError:  # Most likely no descriptor is free.
                self._drop_one_idle_for(_FRESH_SECONDS)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            self.open.add(connection := Connection(self))
            connection.waits_for_client()
            connection.task = asyncio.create_task(self._connect(connection, accepted))

    async def _connect(self, connection: Connection, accepted: socket.socket) -> None:
        context = self._settings.certificate.context if self._settings.certificate else None
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, accepted, ssl=context
            )
        except OSError:
            connection.forget()
        if connection.task is asyncio.current_task():
            connection.task = None

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]
        if connection not in self.open:
            return
        connection.task = task = asyncio.current_task()
        connection.waits_for_client(False)
        # A request is cancelled when its client leaves, and there is then no one to tell.
        with contextlib.suppress(asyncio.CancelledError):
            await self._app(scope, receive, send)
        if connection.task is task:
            connection.task = None
            connection.waits_for_client()

    def _drop_one_idle_for(self, seconds: float) -> bool:
        connection = next(iter(self.idle), None)
        if connection is None or time.monotonic() - self.idle[connection] < seconds:
            return False
        connection.abort()
        return True
