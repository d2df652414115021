"""The calls that a Ray replica holds for each model, of which only so many go on to its queue at once."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable

from fbmodel.serving.model_queue import QueueFull

# In about this time Ray's routers hear that another replica has a model.
_RECRUITING_SECONDS = 0.2


class _ModelCalls:
    def __init__(self, at_once: int) -> None:
        self.turns = asyncio.Semaphore(at_once)
        self.calls = self.waiting_bytes = 0
        self.last_recruited = -math.inf


class CallLimiter:
    """A model with over `enough` calls is busy. Its further ones wait here, unless `most_calls` is None.

    For a busy model, `recruit` is called to have another replica take it up too.
    """

    def __init__(self, enough: int, most_calls: int | None, most_bytes: int) -> None:
        self._enough, self._most_calls, self._most_bytes = enough, most_calls, most_bytes
        self._models: dict[str, _ModelCalls] = {}

    @contextlib.asynccontextmanager
    async def turn(self, name: str, nbytes: int, recruit: Callable[[], object]) -> AsyncIterator[None]:
        model = self._models[name] = self._models.get(name) or _ModelCalls(self._enough)
        model.calls += 1
        try:
            if model.calls > self._enough and time.monotonic() > model.last_recruited + _RECRUITING_SECONDS:
                model.last_recruited = time.monotonic()
                recruit()
            async with contextlib.AsyncExitStack() as held:
                if self._most_calls is not None:
                    await self._wait(model, nbytes, self._most_calls)
                    held.callback(model.turns.release)
                yield
        finally:
            model.calls -= 1
            if not model.calls:
                del self._models[name]

    async def _wait(self, model: _ModelCalls, nbytes: int, most_calls: int) -> None:
        if model.calls > most_calls:
            raise QueueFull(f"{most_calls:,} requests are waiting for it")
        if model.waiting_bytes and model.waiting_bytes + nbytes > self._most_bytes:
            raise QueueFull(f"its requests hold {model.waiting_bytes:,} bytes")
        model.waiting_bytes += nbytes
        try:
            await model.turns.acquire()
        finally:
            model.waiting_bytes -= nbytes
