"""Send what a run emits as server-sent events, in the way of OpenAI's streams."""

import asyncio
import collections
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from fbmodel.serving.scheduler import AdmittedRequest
from fbmodel.serving.server.errors import RequestError, error_body
from fbmodel.serving.server.gateway import Gateway
from fbmodel.serving.server.openai.admission import Admission

Emit = Callable[[dict[str, Any]], None]

_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_DONE = b"data: [DONE]\n\n"


class EventStream:
    """A response. `run` may emit from one thread at a time, and the status waits for its first event.

    Events that are `named`, as those of /v1/responses, have their type as a name, and a number.
    """

    def __init__(
        self,
        gateway: Gateway,
        admission: Admission,
        run: Callable[[AdmittedRequest, Emit], Awaitable[object]],
        *,
        named: bool = False,
    ) -> None:
        self._limits, self._admission, self._run = gateway.limits, admission, run
        self._is_named, self._count = named, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The run never waits for the client, so a slow reader holds no place in the queue."""
        events, changed = collections.deque[bytes](), asyncio.Event()
        loop, loop_thread = asyncio.get_running_loop(), threading.get_ident()
        made = sent = 0

        def emit(event: dict[str, Any]) -> None:
            nonlocal made
            made += len(data := self._framed(event))
            self._limits.check_response(made - sent)
            events.append(data)
            self._count += 1
            if threading.get_ident() == loop_thread:
                changed.set()
            else:
                loop.call_soon_threadsafe(changed.set)

        async def run() -> None:
            try:
                async with self._admission as admitted:
                    await self._run(admitted, emit)
            finally:
                changed.set()

        def ready() -> bytes:
            changed.clear()
            return b"".join([events.popleft() for _ in range(len(events))])

        running = asyncio.create_task(run())
        try:
            await changed.wait()
            if not events:
                await running
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            while not running.done():
                if data := ready():
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                    sent += len(data)
                await changed.wait()
            try:
                await running
            except RequestError as failure:
                events.append(self._framed(self._error(failure)))
            await send({"type": "http.response.body", "body": ready() + (b"" if self._is_named else _DONE)})
        finally:
            running.cancel()

    def _framed(self, event: dict[str, Any]) -> bytes:
        if not self._is_named:
            return b"data: %b\n\n" % msgspec.json.encode(event)
        data = msgspec.json.encode(event | {"sequence_number": self._count})
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), data)

    def _error(self, failure: RequestError) -> dict[str, Any]:
        """The `openai` client raises for an event that has an `error`, whatever its type."""
        body = error_body(failure)
        return body["error"] | {"type": "error"} | body if self._is_named else body
