"""Let a burst into the event loop a little at a time, so that what is urgent need not wait for all of it."""

import asyncio
import collections
import gc
import math
import time
from collections.abc import Callable

_LONGEST_POSTPONEMENT, _NEVER = 30, 2**31 - 1


class Throttle:
    """At most `most` go on in one pass of the loop, in the order in which they came."""

    def __init__(self, most: int) -> None:
        self._most, self._passed, self._loop = most, 0, asyncio.get_running_loop()
        self._waiting: collections.deque[Callable[[], object]] = collections.deque()

    def call(self, function: Callable[[], object]) -> None:
        if self._may_pass():
            function()
        else:
            self._waiting.append(function)

    async def wait(self) -> None:
        if not self._may_pass():
            self._waiting.append((turn := asyncio.Event()).set)
            await turn.wait()

    def _may_pass(self) -> bool:
        if not self._passed:
            self._loop.call_soon(self._next_pass)
        self._passed += 1
        return self._passed <= self._most

    def _next_pass(self) -> None:
        self._passed = min(len(self._waiting), self._most)
        for _ in range(self._passed):
            self._waiting.popleft()()
        if self._passed:
            self._loop.call_soon(self._next_pass)


class GcPostponer:
    """Python looks through all its objects whenever they have grown by a quarter, and nothing else runs.

    A burst would set that off again and again, for a tenth of a second each time.
    """

    def __init__(self) -> None:
        self._usual, self._since = gc.get_threshold(), math.inf

    def postpone(self, is_busy: bool) -> None:
        self._since = min(self._since, time.monotonic()) if is_busy else math.inf
        if time.monotonic() - self._since > _LONGEST_POSTPONEMENT:
            gc.collect()
            self._since = time.monotonic()
        gc.set_threshold(*self._usual[:2], _NEVER if is_busy else self._usual[2])
