"""What REST, gRPC and Ray have in common: loading, a queue for each model, deadlines and readiness."""

import asyncio
import gc
import math
import os
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from fbmodel.runtime.working_memory import shared_arena
from fbmodel.serving import meters
from fbmodel.serving.faults import Faults
from fbmodel.serving.generating import Stepper
from fbmodel.serving.lane import Lane, Work
from fbmodel.serving.scheduling import Scheduling
from fbmodel.serving.served import Part
from fbmodel.serving.store import ModelStore
from fbmodel.serving.turns import Cores, Share

if TYPE_CHECKING:
    from fbmodel.text.generation import Generation

T = TypeVar("T")

# Loading is mostly waiting, for the disk or for the worker that prepares.
_LOADING_THREADS = 16
_TIDYING_SECONDS = 5


class Ticket:
    """An admitted request. Inside `async with`, `model` is the one version that answers it.

    Entering raises what the store does, and the `with` statement raises `TimeoutError` at the deadline.
    """

    def __init__(
        self, model: Any, load: Callable[[], Awaitable[Any]], lane: Lane, nbytes: int, timeout: float | None
    ) -> None:
        lane.enter(nbytes, timeout)
        self.model, self._load, self._lane, self._nbytes = model, load, lane, nbytes
        self.limits = lane.limits
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._timer = None if timeout is None else asyncio.timeout(timeout)

    async def __aenter__(self) -> Self:
        if self._timer:
            await self._timer.__aenter__()
        try:
            self.model = self.model or await self._load()
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        return self

    async def __aexit__(self, *raised: Any) -> None:
        self._lane.leave(self._nbytes)
        if self._timer:
            await self._timer.__aexit__(*raised)

    async def run(self, work: Work) -> Any:
        return await self._lane.run(work, self._deadline)

    async def prepare(self, function: Callable[[], T]) -> T:
        """Call it in a thread. It is for work in Python that is no run, such as rendering a prompt."""
        return await self._lane.prepare(function)

    async def generate(
        self, generations: Sequence["Generation"], on_news: Callable[[], object] | None = None
    ) -> None:
        """Returns once all are over. The first error, which may be that of `on_news`, cancels the others.

        `on_news` is called on the event loop when any has new pieces, or has ended.
        """
        if generations:
            steps = self.model._generator.steps
            await (self._lane.steppers.get(steps) or Stepper(steps, self._lane)).generate(
                generations, on_news
            )


class Scheduler:
    """Use it from one event loop. To cancel a request's task stops its run inside the engine."""

    def __init__(self, store: ModelStore, limits: Scheduling, counts: meters.Meters) -> None:
        self.store, self.limits, self.meters = store, limits.sized_for(1), counts
        self._arena = shared_arena(cast(int, self.limits.working_memory))
        self._loaders = ThreadPoolExecutor(_LOADING_THREADS)
        # Each lane limits its own runs. A limit on all would let one model take every thread.
        self._runners = ThreadPoolExecutor(sys.maxsize)
        self._cores = Cores(self.limits.cores)
        self._lanes: dict[str, Lane] = {}
        self._loads: dict[str, tuple[Part, asyncio.Future[Any]]] = {}
        self._tidying: asyncio.Task[None] | None = None
        self._warming: asyncio.Task[None] | None = None
        self._was_used = False
        self.faults = Faults(store, counts, self._loaded)

    def admit(self, name: str, part: Part, nbytes: int, timeout: float | None) -> Ticket:
        """Raises `KeyError` or `QueueFull`. The ticket holds its place, and so must be entered at once."""
        model, self._was_used = self.store._at_hand(name, part), True
        if (lane := self._lanes.get(name)) is None:
            meter, share = self.meters.of(name), Share(self._cores)
            lane = self._lanes[name] = Lane(self.limits, self._runners, meter, self._arena, share)
        if (longest := self.limits.timeout) is not None:
            timeout = longest if timeout is None else min(timeout, longest)
        return Ticket(model, lambda: self._loaded(name, part), lane, nbytes, timeout)

    async def model(self, name: str, part: Part) -> Any:
        return self.store._at_hand(name, part) or await self._loaded(name, part)

    def is_full(self, name: str) -> bool:
        return name in self._lanes and self._lanes[name].is_full

    def warm_up(self) -> None:
        """A file that is served alone is loaded now. In a folder, a model waits for its first request."""
        for name in self.store.names() if self.store._only else ():
            self._warming = asyncio.create_task(self.faults.try_out(name))

    async def why_not_ready(self) -> str | None:
        """One model in trouble is no reason to turn away the requests for the others."""
        if self._warming and not self._warming.done():
            return "its model is still loading"
        if not os.path.isdir(self.store.directory) or (self.store._only and not self.store.names()):
            return "what it serves has been removed"
        full = {name for name, lane in self._lanes.items() if lane.is_full}
        has_trouble = bool(full or self.store._refused)
        if has_trouble and await asyncio.to_thread(self._has_none_but, full):
            # A server that is not ready gets no requests, and so no other reason to try.
            self.faults.review(again=True)
            return "every model has a full queue, or cannot be loaded"
        return None

    def _has_none_but(self, full: set[str]) -> bool:
        names = self.store.names()
        faults = (self.faults.of(name) for name in names if name not in full)
        return bool(names) and all(fault and not fault.version for fault in faults)

    async def _loaded(self, name: str, part: Part) -> Any:
        """All who wait for one model share a thread, and leave the others to other models."""
        while name in self._loads and self._loads[name][0] != part:
            await asyncio.wait([self._loads[name][1]])
        if name not in self._loads:
            load = asyncio.get_running_loop().run_in_executor(self._loaders, self.store._get, name, part)
            load.add_done_callback(lambda ended: self._after_load(name, ended))
            self._loads[name] = part, load
        return await asyncio.shield(self._loads[name][1])

    def _after_load(self, name: str, load: asyncio.Future[Any]) -> None:
        del self._loads[name]
        load.exception()  # Its clients may all have left, and asyncio would then log it.
        self._was_used = True
        self._count_residents()
        self.faults.publish(name)
        self._tidying = self._tidying or asyncio.create_task(self._keep_tidy())

    def _count_residents(self) -> None:
        resident, meter = self.store.resident(), self.meters.of("")
        meter[meters.RESIDENT_MODELS], meter[meters.RESIDENT_BYTES] = len(resident), sum(resident.values())

    async def _keep_tidy(self) -> None:
        before = self.store.resident().keys()
        while True:
            await asyncio.sleep(_TIDYING_SECONDS)
            was_used, self._was_used = self._was_used, not all(lane.is_idle for lane in self._lanes.values())
            await self.faults.review_briefly()
            now = self.store.resident().keys()
            if before - now or (was_used and not self._was_used):
                gc.collect()  # In case a failed request's traceback holds its body or its model in a cycle.
            if was_used or before - now:
                await asyncio.to_thread(self._arena.shrink)
            self._lanes = {
                name: lane for name, lane in self._lanes.items() if name in now or not lane.is_idle
            }
            self._count_residents()
            before = now
