"""The gRPC server: its limits, its API key, and its status codes."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import grpc

from fbmodel.serving.server.errors import BadRequest, DeadlineExceeded, Overloaded, RequestError
from fbmodel.serving.server.gateway import Gateway
from fbmodel.serving.server.settings import Settings

if TYPE_CHECKING:
    from fbmodel.serving.server.kserve.grpc_service import Service

_SERVICE = "inference.GRPCInferenceService"
# A load balancer's probes carry no key.
_OPEN_METHODS = ("ServerLive", "ServerReady")
_METHODS = (
    *(*_OPEN_METHODS, "ServerMetadata", "ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics"),
    *("ModelInfer", "RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload"),
)
# The message travels in a header, and clients drop a response whose headers pass 8 KiB.
_MAX_MESSAGE_BYTES = 2000
# gRPC cannot drop a silent socket to make room for another, so those go sooner than over HTTP.
_HANDSHAKE_SECONDS = 10
_RETRY = (("retry-after", "1"), ("grpc-retry-pushback-ms", "1000"))


def grpc_server(gateway: Gateway, settings: Settings) -> Any:
    limits, calls, address = gateway.limits, _Calls(gateway), str(settings.grpc)
    options = {
        "max_receive_message_length": limits.max_request_size,
        "max_allowed_incoming_connections": settings.max_connections,
        "server_handshake_timeout_ms": 1000 * min(limits.client_timeout, _HANDSHAKE_SECONDS),
        "max_connection_idle_ms": 1000 * limits.client_timeout,
        "so_reuseport": 1,
    }
    # Taken as streams, so that the key is checked before a message is read, and the reading can be timed.
    handlers = {name: grpc.stream_unary_rpc_method_handler(calls.handler(name)) for name in _METHODS}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(_SERVICE, handlers)],
        # The options are C ints.
        options=[(f"grpc.{name}", int(min(value, 2**31 - 1))) for name, value in options.items()],
    )
    if certificate := settings.certificate:
        server.add_secure_port(address, grpc.ssl_server_credentials([(certificate.key, certificate.chain)]))
    else:
        server.add_insecure_port(address)
    return server


def _report(failure: RequestError, context: Any) -> None:
    context.set_code(grpc.StatusCode[failure.code])
    context.set_details(str(failure).encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore"))
    context.set_trailing_metadata(_RETRY if isinstance(failure, Overloaded) else ())


class _Calls:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def handler(self, method: str) -> Callable[[Any, Any], Awaitable[bytes | None]]:
        async def handle(_: Any, context: Any) -> bytes | None:
            try:
                metadata = dict(context.invocation_metadata())
                # With TLS a browser speaks HTTP/2. A call is a POST, so it names the page.
                if "origin" in metadata:
                    self._gateway.origins.check_origin(metadata["origin"])
                if (keys := self._gateway.keys) and method not in _OPEN_METHODS:
                    keys.check(metadata.get("authorization", ""))
                message = await self._received(context)
                return await self._service.answer(method, message, context.time_remaining())
            except Exception as error:
                _report(RequestError.of(error), context)
                return b""

        return handle

    async def _received(self, context: Any) -> bytes:
        try:
            async with asyncio.timeout(self._gateway.limits.client_timeout) as limit:

                def abandon() -> None:
                    if not limit.expired():
                        limit.reschedule(0)

                with self._gateway.uploads.tracking(abandon, is_seen=False):
                    message = await context.read()
        except TimeoutError:
            raise DeadlineExceeded("the request took too long to arrive") from None
        if not isinstance(message, bytes):
            raise BadRequest("the call has no request")
        return message

    @functools.cached_property
    def _service(self) -> "Service":
        """Its messages take as long to import as a small model takes to load, and many never use them."""
        from fbmodel.serving.server.kserve.grpc_service import Service

        return Service(self._gateway)
