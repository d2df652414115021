"""Send what a run emits as server-sent events, in the way of OpenAI's streams."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from fbmodel.serving.scheduler import Ticket
from fbmodel.serving.server.admitting import Admission
from fbmodel.serving.server.failures import Failure, error_body
from fbmodel.serving.server.gateway import Gateway

Emit = Callable[[dict[str, Any]], None]

_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class EventStream:
    """A response. `run` may emit from any thread, and the status waits for its first event."""

    def __init__(
        self, gateway: Gateway, admission: Admission, run: Callable[[Ticket, Emit], Awaitable[object]]
    ) -> None:
        self._limits, self._admission, self._run = gateway.scheduler.limits, admission, run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The run never waits for the client, so a slow reader holds no place in the queue."""
        events, loop = asyncio.Queue[bytes | None](), asyncio.get_running_loop()
        made = sent = 0

        def emit(event: dict[str, Any]) -> None:
            nonlocal made
            made += len(data := msgspec.json.encode(event))
            self._limits.check_response(made - sent)
            loop.call_soon_threadsafe(events.put_nowait, data)

        async def run() -> None:
            try:
                async with self._admission as ticket:
                    await self._run(ticket, emit)
            finally:
                events.put_nowait(None)

        async def write(data: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": more})

        running = asyncio.create_task(run())
        try:
            if (event := await events.get()) is None:
                await running
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            while event is not None:
                await write(event)
                sent += len(event)
                event = await events.get()
            try:
                await running
            except Failure as failure:
                await write(msgspec.json.encode(error_body(failure)))
            await write(b"[DONE]", more=False)
        finally:
            running.cancel()
