"""The requests that one version of a model generates for. All but its steps happens on the event loop."""

import asyncio
import collections
import functools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from fbmodel.runtime.stopping import Stopper
from fbmodel.serving import meters
from fbmodel.serving.lane import Lane, Pending
from fbmodel.serving.turns import LONGEST_TURN
from fbmodel.text.decoding import TOKENS_AT_ONCE

if TYPE_CHECKING:
    from fbmodel.text.generation import Generation
    from fbmodel.text.stepping.jobs import Job
    from fbmodel.text.stepping.steps import Steps

T = TypeVar("T")

# Beside other models, a piece of a prompt should end well within a turn.
_PIECE_SECONDS = 0.6 * LONGEST_TURN
# A smaller piece would take nearly as long, to read the weights.
_LEAST_PIECE = 16


class _Request(Pending):
    def __init__(self, generations: Sequence["Generation"], on_news: Callable[[], object] | None) -> None:
        super().__init__()
        self.waiting, self.on_news = collections.deque(generations), on_news
        self.running: set[Generation] = set()
        self.began = 0.0


class Stepper:
    """A generation begins only when the steps have room for it, so one that waits costs them nothing."""

    def __init__(self, steps: "Steps", lane: Lane) -> None:
        self._steps, self._lane, lane.steppers[steps] = steps, lane, self
        steps.most_at_once = lane.limits.max_runs or steps.most_at_once
        self._loop = asyncio.get_running_loop()
        self._waiting: collections.OrderedDict[_Request, None] = collections.OrderedDict()
        self._started: set[_Request] = set()
        self._running, self._has_thread = 0, False
        self._news: collections.deque[tuple[_Request, Generation]] = collections.deque()
        self._is_told = False
        self._step: tuple[Sequence[Job], Stopper] | None = None
        self._piece = 2 * _LEAST_PIECE

    async def generate(
        self, generations: Sequence["Generation"], on_news: Callable[[], object] | None
    ) -> None:
        request = _Request(generations, on_news)
        self._waiting[request] = None
        try:
            self._dispatch()
            await request.wait()
            self._record(request, len(generations))
        finally:
            request.on_news = None
            self._waiting.pop(request, None)
            for generation in request.running:
                generation.cancel()
            self._stop_if_unwanted()
            if request in self._started:
                self._started.remove(request)
                self._lane.count(running_jobs=-1)
            self._dispatch()

    def _dispatch(self) -> None:
        while self._running < self._steps.most_at_once and (request := self._next()):
            self._begin(request)
        if self._has_thread:
            return
        if not self._steps.is_idle:
            self._has_thread = True
            self._lane.in_thread(self._take_steps, self._after_steps)
        elif not (self._running or self._waiting or self._started):
            del self._lane.steppers[self._steps]  # Or a replaced model would never go.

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
            self._lane.count(running_jobs=1)
            request.began = time.monotonic()
            meters.WAIT.observe(self._lane.meter, request.began - request.arrived)
        request.running.add(generation := request.waiting.popleft())
        self._running += 1
        if not request.waiting:
            del self._waiting[request]
        try:
            generation.begin(functools.partial(self._tell, request, generation))
        except Exception as error:
            request.running.remove(generation)
            self._running -= 1
            request.end(error)

    def _take_steps(self) -> None:
        self._steps.take_step = self._take_step
        self._size_pieces()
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
            raise self._lane.explained(error)  # noqa: B904
        finally:
            self._step = None
        self._size_pieces(min(getattr(jobs[0], "unread", 0), self._steps.most_read))
        return result

    def _size_pieces(self, just_read: int = 0) -> None:
        """A run that outlasts its turn goes on beside the others, which then take many times as long."""
        share = self._lane.share
        if just_read >= _LEAST_PIECE and share.last_run:
            fitting = int(just_read * _PIECE_SECONDS / share.last_run)
            self._piece = min(max(fitting, _LEAST_PIECE), TOKENS_AT_ONCE)
        self._steps.most_read = self._piece if share.is_contended else TOKENS_AT_ONCE

    def _stop_if_unwanted(self) -> None:
        if (step := self._step) and all(job.is_cancelled for job in step[0]):
            step[1].stop()

    def _tell(self, request: _Request, generation: "Generation") -> None:
        """On the thread that steps. One call of the loop takes all the news that has come by then."""
        if request.on_news or generation.is_over:
            self._news.append((request, generation))
            if not self._is_told:
                self._is_told = True
                self._loop.call_soon_threadsafe(self._pass_on_news)

    def _pass_on_news(self) -> None:
        self._is_told = False
        if not (news := [self._news.popleft() for _ in range(len(self._news))]):
            return
        for request, generation in news:
            if generation.is_over and generation in request.running:
                self._finish(request, generation)
        for request in dict.fromkeys(request for request, _ in news):
            try:
                if request.on_news and request.is_wanted:
                    request.on_news()
            except Exception as error:
                request.end(error)
            if not (request.running or request.waiting):
                request.end(None)
        self._dispatch()

    def _finish(self, request: _Request, generation: "Generation") -> None:
        request.running.remove(generation)
        self._running -= 1
        for kind, column in meters.TOKENS.items():
            self._lane.meter[column] += getattr(generation, f"{kind}_tokens")
        if generation.error:
            request.end(generation.error)
            generation.error = None  # Its traceback holds the generation.

    def _record(self, request: _Request, rows: int) -> None:
        meter = self._lane.meter
        meters.BATCH.observe(meter, len(self._started))
        meter[meters.RUN_SECONDS] += time.monotonic() - request.began
        meter[meters.ROWS] += rows
