"""Read the body of an HTTP request, and send that of its answer, within the server's limits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fbmodel.serving.server.connections import Connection
from fbmodel.serving.server.errors import TooLarge, UnsupportedEncoding
from fbmodel.serving.server.gateway import Gateway
from fbmodel.serving.server.transfers import SMALL

T = TypeVar("T")

JSON = "application/json"

_SENT_AT_ONCE = 256 << 10

Chunk = bytes | bytearray | memoryview


def header(request: Request, name: bytes) -> str | None:
    """Starlette's own look-up raises and catches an exception for each one that is absent."""
    for key, value in request.scope["headers"]:
        if key == name:
            return str(value, "latin-1")
    return None


async def parsed_body(request: Request, gateway: Gateway, parse: Callable[[bytearray], T]) -> tuple[T, int]:
    """What `parse` makes of the body, and its size. From then on, its model's queue should count it."""
    if header(request, b"content-encoding") not in (None, "identity"):
        raise UnsupportedEncoding("compressed requests are not supported; send the body as it is")
    limit, declared = gateway.limits.max_request_size, int(header(request, b"content-length") or 0)
    connection: Connection = request.scope["state"]["connection"]
    body, has_more = bytearray(), True
    while has_more and len(body) <= SMALL:
        has_more = await _receive(request, body, declared, limit)
    if len(body) <= SMALL:
        return parse(body), len(body)
    with gateway.uploads.tracking(connection.abort, declared) as transfer:
        gateway.uploads.hold(transfer, len(body))
        while has_more:
            await gateway.uploads.room_to_grow(transfer)
            has_more = await _receive(request, body, declared, limit)
            transfer.moved(len(body) - transfer.held)
            gateway.uploads.hold(transfer, len(body))
        transfer.waits_for_server()
        # A large body pauses the reading, and the client could then leave unnoticed.
        connection.flow.resume_reading()
        return await gateway.offload(len(body), parse, body), len(body)


async def _receive(request: Request, body: bytearray, declared: int, limit: int) -> bool:
    """Add what has come to `body`, and say whether there is more."""
    if declared <= limit:
        connection: Connection = request.scope["state"]["connection"]
        connection.waits_for_client()
        message = await request.receive()
        connection.waits_for_client(False)
        if message["type"] != "http.request":
            raise ClientDisconnect
        body += message["body"]
        if len(body) <= limit:
            return bool(message["more_body"])
    raise TooLarge(
        f"the request is larger than the limit of {limit:,} bytes; "
        "send less at a time, or raise the server's --max-request-size"
    )


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, JSON)


class ChunkedResponse(Response):
    """Never joins large chunks, and hands the socket only as much as it takes."""

    def __init__(
        self, gateway: Gateway, chunks: Sequence[Chunk], media_type: str = JSON, **headers: str
    ) -> None:
        self._gateway, self._nbytes = gateway, sum(map(len, chunks))
        self._chunks = chunks if self._nbytes > SMALL else [b"".join(chunks)]
        super().__init__(headers={"content-type": media_type, **headers, "content-length": str(self._nbytes)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if self._nbytes <= SMALL:
            await send({"type": "http.response.body", "body": self._chunks[0]})
            return
        downloads = self._gateway.downloads
        with downloads.tracking(scope["state"]["connection"].abort) as transfer:
            downloads.hold(transfer, self._nbytes)
            for chunk in self._chunks:
                for start in range(0, len(chunk), _SENT_AT_ONCE):
                    part = memoryview(chunk)[start : start + _SENT_AT_ONCE]
                    await send({"type": "http.response.body", "body": part, "more_body": True})
                    transfer.moved(len(part))
        await send({"type": "http.response.body", "body": b""})
