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
from fbmodel.serving import stats
from fbmodel.serving.fair_share import CoreScheduler, CpuAccount
from fbmodel.serving.generation_loop import GenerationLoop
from fbmodel.serving.health import ModelHealth
from fbmodel.serving.limits import ServingLimits
from fbmodel.serving.model_queue import ModelQueue, Work
from fbmodel.serving.served import Target
from fbmodel.serving.store import ModelStore

if TYPE_CHECKING:
    from fbmodel.text.generation import Generation

T = TypeVar("T")

# Loading is mostly waiting, for the disk or for the worker that prepares.
_LOADING_THREADS = 16
_CLEANING_SECONDS = 5


class AdmittedRequest:
    """Inside `async with`, `model` is the one version that answers it.

    Entering raises what the store does, and the `with` statement raises `TimeoutError` at the deadline.
    """

    def __init__(
        self,
        model: Any,
        load: Callable[[], Awaitable[Any]],
        queue: ModelQueue,
        nbytes: int,
        timeout: float | None,
    ) -> None:
        queue.enter(nbytes, timeout)
        self.model, self._load, self._queue, self._nbytes = model, load, queue, nbytes
        self.limits = queue.limits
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
        self._queue.leave(self._nbytes)
        if self._timer:
            await self._timer.__aexit__(*raised)

    async def run(self, work: Work) -> Any:
        return await self._queue.run(work, self._deadline)

    async def prepare(self, function: Callable[[], T]) -> T:
        """Call it in a thread. It is for work in Python that is no run, such as rendering a prompt."""
        return await self._queue.prepare(function)

    async def generate(
        self, generations: Sequence["Generation"], on_output: Callable[[], object] | None = None
    ) -> None:
        """Returns once all are over. The first error, which may be that of `on_output`, cancels the others.

        `on_output` is called on the event loop when any has new outputs, or has ended.
        """
        if generations:
            steps = self.model._generator.steps
            loop = self._queue.generation_loops.get(steps) or GenerationLoop(steps, self._queue)
            await loop.generate(generations, on_output)


class Scheduler:
    """Use it from one event loop. To cancel a request's task stops its run inside the engine."""

    def __init__(self, store: ModelStore, limits: ServingLimits, counts: stats.WorkerStats) -> None:
        self.store, self.limits, self.stats = store, limits.sized_for(1), counts
        self._arena = shared_arena(cast(int, self.limits.working_memory))
        self._loaders = ThreadPoolExecutor(_LOADING_THREADS)
        # Each queue limits its own runs. A limit on all would let one model take every thread.
        self._runners = ThreadPoolExecutor(sys.maxsize)
        self._cores = CoreScheduler(self.limits.cores)
        self._queues: dict[str, ModelQueue] = {}
        self._loads: dict[str, tuple[Target, asyncio.Future[Any]]] = {}
        self._cleaning: asyncio.Task[None] | None = None
        self._warming: asyncio.Task[None] | None = None
        self._was_used = False
        self.health = ModelHealth(store, counts, self._loaded)

    def admit(self, name: str, target: Target, nbytes: int, timeout: float | None) -> AdmittedRequest:
        """Raises `KeyError` or `QueueFull`. The result holds its place, and so must be entered at once."""
        model, self._was_used = self.store._if_compiled(name, target), True
        if (queue := self._queues.get(name)) is None:
            counters, account = self.stats.of(name), CpuAccount(self._cores)
            queue = self._queues[name] = ModelQueue(
                self.limits, self._runners, counters, self._arena, account
            )
        if (longest := self.limits.timeout) is not None:
            timeout = longest if timeout is None else min(timeout, longest)
        return AdmittedRequest(model, lambda: self._loaded(name, target), queue, nbytes, timeout)

    async def model(self, name: str, target: Target) -> Any:
        return self.store._if_compiled(name, target) or await self._loaded(name, target)

    def is_full(self, name: str) -> bool:
        return name in self._queues and self._queues[name].is_full

    def warm_up(self) -> None:
        """A file that is served alone is loaded now. In a folder, a model waits for its first request."""
        for name in self.store.names() if self.store._only else ():
            self._warming = asyncio.create_task(self.health.try_load(name))

    async def why_not_ready(self) -> str | None:
        """One model in trouble is no reason to turn away the requests for the others."""
        if self._warming and not self._warming.done():
            return "its model is still loading"
        if not os.path.isdir(self.store.directory) or (self.store._only and not self.store.names()):
            return "what it serves has been removed"
        full = {name for name, queue in self._queues.items() if queue.is_full}
        has_trouble = bool(full or self.store._refused)
        if has_trouble and await asyncio.to_thread(self._has_none_but, full):
            # A server that is not ready gets no requests, and so no other reason to try.
            self.health.review(again=True)
            return "every model has a full queue, or cannot be loaded"
        return None

    def _has_none_but(self, full: set[str]) -> bool:
        names = self.store.names()
        faults = (self.health.of(name) for name in names if name not in full)
        return bool(names) and all(fault and not fault.version for fault in faults)

    async def _loaded(self, name: str, target: Target) -> Any:
        """All who wait for one model share a thread, and leave the others to other models."""
        while name in self._loads and self._loads[name][0] != target:
            await asyncio.wait([self._loads[name][1]])
        if name not in self._loads:
            load = asyncio.get_running_loop().run_in_executor(self._loaders, self.store._get, name, target)
            load.add_done_callback(lambda ended: self._after_load(name, ended))
            self._loads[name] = target, load
        return await asyncio.shield(self._loads[name][1])

    def _after_load(self, name: str, load: asyncio.Future[Any]) -> None:
        del self._loads[name]
        load.exception()  # Its clients may all have left, and asyncio would then log it.
        self._was_used = True
        self._count_residents()
        self.health.publish(name)
        self._cleaning = self._cleaning or asyncio.create_task(self._clean_up_regularly())

    def _count_residents(self) -> None:
        resident, counters = self.store.resident(), self.stats.of("")
        counters[stats.RESIDENT_MODELS], counters[stats.RESIDENT_BYTES] = (
            len(resident),
            sum(resident.values()),
        )

    async def _clean_up_regularly(self) -> None:
        before = self.store.resident().keys()
        while True:
            await asyncio.sleep(_CLEANING_SECONDS)
            was_used, self._was_used = (
                self._was_used,
                not all(queue.is_idle for queue in self._queues.values()),
            )
            await self.health.review_briefly()
            now = self.store.resident().keys()
            if before - now or (was_used and not self._was_used):
                gc.collect()  # In case a failed request's traceback holds its body or its model in a cycle.
            if was_used or before - now:
                await asyncio.to_thread(self._arena.shrink)
            self._queues = {
                name: queue for name, queue in self._queues.items() if name in now or not queue.is_idle
            }
            self._count_residents()
            before = now
