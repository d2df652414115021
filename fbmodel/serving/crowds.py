"""The calls that a Ray replica holds for each model, of which only so many go on to its queue at once."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable

from fbmodel.serving.lane import QueueFull

# In about this time Ray's routers hear that another replica has a model.
_CALLING_SECONDS = 0.2


class _Crowd:
    def __init__(self, at_once: int) -> None:
        self.turns = asyncio.Semaphore(at_once)
        self.calls = self.waiting_bytes = 0
        self.last_called_help = -math.inf


class Crowds:
    """A model with over `enough` calls is busy. Its further ones wait here, unless `most_calls` is None."""

    def __init__(self, enough: int, most_calls: int | None, most_bytes: int) -> None:
        self._enough, self._most_calls, self._most_bytes = enough, most_calls, most_bytes
        self._crowds: dict[str, _Crowd] = {}

    @contextlib.asynccontextmanager
    async def turn(self, name: str, nbytes: int, call_help: Callable[[], object]) -> AsyncIterator[None]:
        crowd = self._crowds[name] = self._crowds.get(name) or _Crowd(self._enough)
        crowd.calls += 1
        try:
            if crowd.calls > self._enough and time.monotonic() > crowd.last_called_help + _CALLING_SECONDS:
                crowd.last_called_help = time.monotonic()
                call_help()
            async with contextlib.AsyncExitStack() as held:
                if self._most_calls is not None:
                    await self._wait(crowd, nbytes, self._most_calls)
                    held.callback(crowd.turns.release)
                yield
        finally:
            crowd.calls -= 1
            if not crowd.calls:
                del self._crowds[name]

    async def _wait(self, crowd: _Crowd, nbytes: int, most_calls: int) -> None:
        if crowd.calls > most_calls:
            raise QueueFull(f"{most_calls:,} requests are waiting for it")
        if crowd.waiting_bytes and crowd.waiting_bytes + nbytes > self._most_bytes:
            raise QueueFull(f"its requests hold {crowd.waiting_bytes:,} bytes")
        crowd.waiting_bytes += nbytes
        try:
            await crowd.turns.acquire()
        finally:
            crowd.waiting_bytes -= nbytes
