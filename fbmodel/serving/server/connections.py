"""HTTP connections: how many there may be, how long a client may stall, and what happens when it leaves.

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
from fbmodel.serving.server.throttling import GcPostponer, Throttle

_MOST_HEADER_BYTES, _MOST_UNSENT_BYTES = 64 << 10, 512 << 10
# A connection that has only just come, or been answered, is about to be used.
_FRESH_SECONDS = 1
_RETRY_SECONDS = 0.05
# In one pass of the event loop, which a health check has to wait for. More requests begin than connections,
# so that a burst of new clients leaves room for those that were there before.
_SOCKETS_AT_ONCE, _CONNECTIONS_AT_ONCE, _REQUESTS_AT_ONCE = 192, 2, 4
# Until so many have come lately, sockets are taken one in a pass, which spreads them over the workers.
_BURST = 32
_MANY_CONNECTIONS = 256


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
            # A handshake must end now, or its socket would stay open.
            self._owner.leaving.call(task.cancel) if self.transport else task.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # Each holds this in a cycle, and to collect those of a burst would stop the loop.
        self.app_state.clear()
        self.cycle = self.scope = None  # type: ignore[assignment]
        self.forget()

    def eof_received(self) -> bool:  # type: ignore[override]
        """Many may leave at once. TLS does not let a connection stay until its turn."""
        if is_plain := self.scheme == "http":
            self._owner.leaving.call(self.transport.close)
        return is_plain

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


class PendingSocket:
    """A socket until its turn to become a connection, which takes several times as long as to accept it."""

    def __init__(self, owner: "Connections", accepted: socket.socket) -> None:
        self._owner, self._socket = owner, accepted
        owner.pending.add(self)

    def look(self) -> None:
        """A health check begins with GET, and does not wait. With TLS that is hidden, so it waits."""
        try:
            first = self._socket.recv(3, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            if self not in self._owner.idle:
                self._owner.idle[self] = time.monotonic()
                asyncio.get_running_loop().add_reader(self._socket.fileno(), self.look)
            return
        except OSError:
            first = b""
        self._stop_watching()
        if not first:
            self.abort()
        elif first == b"GET":
            self._connect()
        else:
            self._owner.connecting.call(self._connect)

    def abort(self) -> None:
        self._stop_watching()
        self._owner.pending.remove(self)
        self._socket.close()

    def _connect(self) -> None:
        self._owner.pending.remove(self)
        self._owner.connect(self._socket)

    def _stop_watching(self) -> None:
        if self._owner.idle.pop(self, None) is not None:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())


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
            timeout_keep_alive=settings.limits.client_timeout,  # type: ignore[arg-type]
        )
        logging.getLogger("uvicorn.access").propagate = False
        self.state = ServerState()
        self.open: set[Connection] = set()
        self.pending: set[PendingSocket] = set()
        # Those that wait for their client, and since when, the longest first.
        self.idle: dict[Connection | PendingSocket, float] = {}
        self.connecting, self._requests = Throttle(_CONNECTIONS_AT_ONCE), Throttle(_REQUESTS_AT_ONCE)
        self.leaving, self._recent_accepts = Throttle(_REQUESTS_AT_ONCE), 0
        self._gc = GcPostponer()
        self.sweep()
        self._accepting = asyncio.create_task(self._accept())

    @property
    def _count(self) -> int:
        return len(self.open) + len(self.pending)

    def sweep(self) -> None:
        self._gc.postpone(self._count > _MANY_CONNECTIONS)
        self._recent_accepts //= 2
        self.state.default_headers = [(b"date", email.utils.formatdate(usegmt=True).encode())]
        while self._drop_one_idle_for(self._settings.limits.client_timeout):
            pass

    def connect(self, accepted: socket.socket) -> None:
        self.open.add(connection := Connection(self))
        connection.waits_for_client()
        connection.task = asyncio.create_task(self._connect(connection, accepted))

    async def close(self) -> None:
        """Returns once every request that was accepted has been answered."""
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        while self._count:
            await asyncio.sleep(_RETRY_SECONDS)
            for pending in list(self.pending):
                if pending in self.idle and time.monotonic() - self.idle[pending] > _FRESH_SECONDS:
                    pending.abort()
            for connection in list(self.open):
                if connection.cycle:
                    connection.shutdown()
                # TLS would wait for an idle client to agree to the end.
                would_stay = not connection.cycle or (self._settings.certificate and connection.task is None)
                if would_stay and time.monotonic() - self.idle.get(connection, 0) > _FRESH_SECONDS:
                    connection.abort()

    async def _accept(self) -> None:
        self._listener.setblocking(False)
        # Or the system takes megabytes at a time, and a slow reader looks like one that has stopped.
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
        while True:
            if self._count >= self._settings.max_connections and not self._drop_one_idle_for(_FRESH_SECONDS):
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            try:
                accepted = await self._next_socket()
            except OSError:  # Most likely no descriptor is free.
                self._drop_one_idle_for(_FRESH_SECONDS)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            PendingSocket(self, accepted).look()
            if self._count == _MANY_CONNECTIONS + 1:
                self._gc.postpone(True)

    async def _next_socket(self) -> socket.socket:
        """A burst is taken from the system quickly, since a health check may be behind it."""
        self._recent_accepts += 1
        may_hurry = self._recent_accepts > _BURST or self._settings.workers == 1
        if may_hurry and self._recent_accepts % _SOCKETS_AT_ONCE:
            with contextlib.suppress(BlockingIOError):
                return self._listener.accept()[0]
        return (await asyncio.get_running_loop().sock_accept(self._listener))[0]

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
            if scope["method"] != "GET":
                await self._requests.wait()
            if connection in self.open:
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
