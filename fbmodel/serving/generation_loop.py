"""Continuous batching for one version of a model. All but its steps happens on the event loop."""

import asyncio
import collections
import functools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from fbmodel.runtime.stopping import Stopper
from fbmodel.serving import stats
from fbmodel.serving.fair_share import LONGEST_TURN
from fbmodel.serving.model_queue import ModelQueue, Pending
from fbmodel.text.stepping.decoder import PREFILL_CHUNK

if TYPE_CHECKING:
    from fbmodel.text.generation import Generation
    from fbmodel.text.stepping.jobs import Job
    from fbmodel.text.stepping.scheduler import StepScheduler

T = TypeVar("T")

# Beside other models, a chunk of a prompt should end well within a turn.
_CHUNK_SECONDS = 0.6 * LONGEST_TURN
# A smaller chunk would take nearly as long, to read the weights.
_LEAST_CHUNK = 16


class _Request(Pending):
    def __init__(self, generations: Sequence["Generation"], on_output: Callable[[], object] | None) -> None:
        super().__init__()
        self.waiting, self.on_output = collections.deque(generations), on_output
        self.running: set[Generation] = set()
        self.began = 0.0


class GenerationLoop:
    """A generation begins only when the steps have room for it, so one that waits costs them nothing."""

    def __init__(self, steps: "StepScheduler", queue: ModelQueue) -> None:
        self._steps, self._queue = steps, queue
        queue.generation_loops[steps] = self
        steps.most_at_once = queue.limits.max_runs or steps.most_at_once
        self._loop = asyncio.get_running_loop()
        self._waiting: collections.OrderedDict[_Request, None] = collections.OrderedDict()
        self._started: set[_Request] = set()
        self._running, self._has_thread = 0, False
        self._outputs: collections.deque[tuple[_Request, Generation]] = collections.deque()
        self._is_delivery_due = False
        self._step: tuple[Sequence[Job], Stopper] | None = None
        self._chunk = 2 * _LEAST_CHUNK

    async def generate(
        self, generations: Sequence["Generation"], on_output: Callable[[], object] | None
    ) -> None:
        request = _Request(generations, on_output)
        self._waiting[request] = None
        try:
            self._dispatch()
            await request.wait()
            self._record(request, len(generations))
        finally:
            request.on_output = None
            self._waiting.pop(request, None)
            for generation in request.running:
                generation.cancel()
            self._stop_if_unwanted()
            if request in self._started:
                self._started.remove(request)
                self._queue.count(running_jobs=-1)
            self._dispatch()

    def _dispatch(self) -> None:
        while self._running < self._steps.most_at_once and (request := self._next()):
            self._begin(request)
        if self._has_thread:
            return
        if not self._steps.is_idle:
            self._has_thread = True
            self._queue.in_thread(self._take_steps, self._after_steps)
        elif not (self._running or self._waiting or self._started):
            del self._queue.generation_loops[self._steps]  # Or a replaced model would never go.

    def _next(self) -> _Request | None:
        """The oldest of those with the fewest running, so that one with many prompts keeps nobody out."""
        best = None
        for request in self._waiting:
            if request.is_wanted and (best is None or len(request.running) < len(best.running)):
                best = request
            if best and not best.running:
                break
        return best

    def _begin(self, request: _Request) -> None:
        if request not in self._started:
            self._started.add(request)
            self._queue.count(running_jobs=1)
            request.began = time.monotonic()
            stats.WAIT.observe(self._queue.counters, request.began - request.arrived)
        request.running.add(generation := request.waiting.popleft())
        self._running += 1
        if not request.waiting:
            del self._waiting[request]
        try:
            generation.begin(functools.partial(self._notify, request, generation))
        except Exception as error:
            request.running.remove(generation)
            self._running -= 1
            request.end(error)

    def _take_steps(self) -> None:
        self._steps.take_step = self._take_step
        self._size_chunks()
        try:
            self._steps.run_until(lambda: self._steps.is_idle)
        finally:
            self._steps.take_step = None

    def _after_steps(self, _: object) -> None:
        """If the thread failed, the steps have told those that were running."""
        self._has_thread = False
        self._dispatch()

    def _take_step(self, jobs: Sequence["Job"], step: Callable[[], T]) -> T:
        """Each has a stopper of its own, so that stopping one harms no other."""
        self._step = jobs, (stopper := Stopper())
        try:
            self._stop_if_unwanted()
            result = stopper.call(step)
        except Exception as error:
            raise self._queue.explained(error)  # noqa: B904
        finally:
            self._step = None
        self._size_chunks(min(getattr(jobs[0], "unread", 0), self._steps.most_read))
        return result

    def _size_chunks(self, just_read: int = 0) -> None:
        """A run that outlasts its turn goes on beside the others, which then take many times as long."""
        account = self._queue.account
        if just_read >= _LEAST_CHUNK and account.last_run:
            fitting = int(just_read * _CHUNK_SECONDS / account.last_run)
            self._chunk = min(max(fitting, _LEAST_CHUNK), PREFILL_CHUNK)
        self._steps.most_read = self._chunk if account.is_contended else PREFILL_CHUNK

    def _stop_if_unwanted(self) -> None:
        if (step := self._step) and all(job.is_cancelled for job in step[0]):
            step[1].stop()

    def _notify(self, request: _Request, generation: "Generation") -> None:
        """On the thread that steps. One call of the loop takes all the outputs that have come by then."""
        if request.on_output or generation.is_over:
            self._outputs.append((request, generation))
            if not self._is_delivery_due:
                self._is_delivery_due = True
                self._loop.call_soon_threadsafe(self._deliver_outputs)

    def _deliver_outputs(self) -> None:
        self._is_delivery_due = False
        if not (outputs := [self._outputs.popleft() for _ in range(len(self._outputs))]):
            return
        ended = [(request, generation) for request, generation in outputs if generation.is_over]
        # First, so that a stream gets the tokens that came before an error.
        for request in dict.fromkeys(request for request, _ in outputs):
            try:
                if request.on_output and request.is_wanted:
                    request.on_output()
            except Exception as error:
                request.end(error)
        for request, generation in ended:
            if generation in request.running:
                self._finish(request, generation)
            if not (request.running or request.waiting):
                request.end(None)
        self._dispatch()

    def _finish(self, request: _Request, generation: "Generation") -> None:
        request.running.remove(generation)
        self._running -= 1
        for kind, column in stats.TOKENS.items():
            self._queue.counters[column] += getattr(generation, f"{kind}_tokens")
        if generation.error:
            request.end(generation.error)
            generation.error = None  # Its traceback holds the generation.

    def _record(self, request: _Request, rows: int) -> None:
        counters = self._queue.counters
        stats.BATCH.observe(counters, len(self._started))
        counters[stats.RUN_SECONDS] += time.monotonic() - request.began
        counters[stats.ROWS] += rows
