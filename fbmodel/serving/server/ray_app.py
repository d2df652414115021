"""The HTTP routes in a Ray replica. Ray's proxy has the sockets, and passes on each request's messages."""

import asyncio
import functools
import ipaddress
from collections.abc import Sequence
from typing import Self

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fbmodel.serving.scheduler import Scheduler
from fbmodel.serving.server.access import KEY_VARIABLE, ApiKeys
from fbmodel.serving.server.errors import Overloaded, RequestError
from fbmodel.serving.server.gateway import UPLOAD_STALL_SECONDS, Gateway
from fbmodel.serving.server.http_app import HttpApp, error_response
from fbmodel.serving.server.origins import Origins
from fbmodel.serving.server.transfers import Transfer, Transfers
from fbmodel.serving.store import log

_LOOPBACK, _ANY = "127.0.0.1", "0.0.0.0"
_SWEEP_SECONDS = 0.5


class _RequestTimeout(RequestError):
    status = 408


class _Uploads(Transfers):
    async def room_to_grow(self, transfer: Transfer) -> None:
        """To pause would save nothing, since Ray takes a body as fast as it comes."""
        if not self._may_grow(transfer):
            raise Overloaded("too many large requests are arriving; try again shortly")


class RayApp(HttpApp):
    """Make it on the replica's event loop."""

    def __init__(self, scheduler: Scheduler, keys: ApiKeys, allowed: Sequence[str]) -> None:
        self._local, self._public = (Origins(h, allowed, is_guarded=bool(keys)) for h in (_LOOPBACK, _ANY))
        gateway = Gateway(scheduler, keys, self._local, [scheduler.stats])
        gateway.uploads = _Uploads(gateway.limits, UPLOAD_STALL_SECONDS)
        super().__init__(gateway)
        self._should_warn = not keys
        scheduler.warm_up()
        self._sweep()

    def response(self) -> Response:
        """Ray takes an ASGI application from a deployment only in this guise."""
        return _Exchange(self, self._gateway.limits.client_timeout)

    def _origins(self, scope: Scope) -> Origins:
        """A replica is not told where the proxy listens, so this goes by where the request arrived."""
        if not _is_public(host := (scope.get("server") or [_LOOPBACK])[0]):
            return self._local
        if self._should_warn:
            self._should_warn = False
            log.warning(
                "anyone who can reach %s can use every model, as there is no API key; set %s or api_key_file",
                host,
                KEY_VARIABLE,
            )
        return self._public

    def _sweep(self) -> None:
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        self._gateway.uploads.sweep()


class _Exchange(Response):
    """One request and its answer. It is to the routes what a `Connection` is in our own server."""

    def __init__(self, app: ASGIApp, client_timeout: float) -> None:
        self._app, self._client_timeout = app, client_timeout
        self._timer = asyncio.timeout(None)
        self._is_aborted = self._has_answered = False
        self._disconnect: asyncio.Task[None] | None = None

    @property
    def flow(self) -> Self:
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"] = {"connection": self}
        try:
            async with self._timer:
                await self._app(
                    scope, functools.partial(self._receive, receive), functools.partial(self._send, send)
                )
        except TimeoutError:
            if not self._has_answered:
                stalled = _RequestTimeout("the request's body came too slowly")
                await error_response(scope, stalled)(scope, receive, send)
        finally:
            self._is_aborted = True
            if self._disconnect:
                self._disconnect.cancel()

    def waits_for_client(self, is_waiting: bool = True) -> None:
        if not (self._is_aborted or self._timer.expired()):
            self._timer.reschedule(
                asyncio.get_running_loop().time() + self._client_timeout if is_waiting else None
            )

    def abort(self) -> None:
        if not (self._is_aborted or self._timer.expired()):
            self._is_aborted = True
            self._timer.reschedule(0)

    def resume_reading(self) -> None:
        """Ray never pauses."""

    async def _receive(self, receive: Receive) -> Message:
        message = await receive()
        if not message.get("more_body"):
            self._disconnect = asyncio.create_task(self._wait_for_disconnect(receive))
        return {"body": b"", "more_body": False, **message}

    async def _wait_for_disconnect(self, receive: Receive) -> None:
        """Ray cancels a request whose client leaves too, unless that client has asked it not to."""
        await receive()
        self.abort()

    async def _send(self, send: Send, message: Message) -> None:
        """Ray pickles it, which a view does not allow."""
        self._has_answered = True
        await send({**message, "body": bytes(message["body"])} if "body" in message else message)


@functools.lru_cache(64)
def _is_public(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return not (getattr(address, "ipv4_mapped", None) or address).is_loopback
