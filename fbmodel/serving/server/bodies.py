"""Read the body of an HTTP request, and send that of its answer, within the server's limits."""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fbmodel.serving.server.connections import Connection
from fbmodel.serving.server.failures import Compressed, TooLarge
from fbmodel.serving.server.gateway import Gateway
from fbmodel.serving.server.transfers import SMALL

JSON = "application/json"

_SENT_AT_ONCE = 1 << 20

Chunk = bytes | bytearray | memoryview


@contextlib.asynccontextmanager
async def received(request: Request, gateway: Gateway) -> AsyncIterator[bytearray]:
    """The body counts as a transfer until the block ends. From then on, its model's queue should count it."""
    if request.headers.get("content-encoding", "identity") != "identity":
        raise Compressed("compressed requests are not supported; send the body as it is")
    limit, declared = gateway.settings.max_request_size, int(request.headers.get("content-length", 0))
    connection: Connection = request.scope["state"]["connection"]
    body, has_more = bytearray(), True
    with gateway.transfers.watching(connection.abort) as transfer:
        while has_more and max(declared, len(body)) <= limit:
            if len(body) > SMALL and not transfer.nbytes:
                await gateway.transfers.reserve(transfer, declared or limit)
            connection.waits_for_client()
            message = await request.receive()
            connection.waits_for_client(False)
            if message["type"] != "http.request":
                raise ClientDisconnect
            body += message["body"]
            transfer.moved(len(message["body"]))
            has_more = message["more_body"]
        if max(declared, len(body)) > limit:
            raise TooLarge(
                f"the request is larger than the limit of {limit:,} bytes; "
                "send less at a time, or raise the server's --max-request-size"
            )
        # A large body pauses the reading, and the client could then leave unnoticed.
        connection.flow.resume_reading()
        transfer.has_arrived()
        yield body


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, JSON)


class ChunkedResponse(Response):
    """Never joins large chunks, and hands the socket only as much as it takes."""

    def __init__(self, gateway: Gateway, chunks: Sequence[Chunk], headers: Mapping[str, str]) -> None:
        self._gateway, self._nbytes = gateway, sum(map(len, chunks))
        self._chunks = chunks if self._nbytes > SMALL else [b"".join(chunks)]
        super().__init__(headers={**headers, "content-length": str(self._nbytes)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if self._nbytes <= SMALL:
            await send({"type": "http.response.body", "body": self._chunks[0]})
            return
        with self._gateway.transfers.watching(scope["state"]["connection"].abort, self._nbytes) as transfer:
            for chunk in self._chunks:
                for start in range(0, len(chunk), _SENT_AT_ONCE):
                    part = memoryview(chunk)[start : start + _SENT_AT_ONCE]
                    await send({"type": "http.response.body", "body": part, "more_body": True})
                    transfer.moved(len(part))
        await send({"type": "http.response.body", "body": b""})
