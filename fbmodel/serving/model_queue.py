"""One model's queue, and the runs that empty it. Everything here happens on the event loop but the runs."""

import asyncio
import collections
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple, TypeVar, cast

from fbmodel.runtime.stopping import Stopper
from fbmodel.runtime.working_memory import SharedArena, is_lack_of_memory
from fbmodel.serving import stats
from fbmodel.serving.fair_share import CpuAccount
from fbmodel.serving.latency import LatencyEstimator
from fbmodel.serving.limits import ServingLimits

T = TypeVar("T")

# A longer batch gains nothing, and keeps others waiting.
BATCH_TOKENS = 4096
# A batch counts as stuck once it has taken this long, and this many times the usual.
_STUCK_SECONDS, _STUCK_FACTOR = 1, 4
# A longer queue would answer no more requests, and answer them all at the last moment.
_HEADROOM = 1.25
# More would only fight the event loop for the interpreter's lock, and with one a huge prompt stops all.
_PREPARED_AT_ONCE = 2


class QueueFull(Exception):
    pass


class Work(NamedTuple):
    """`run` gives a result for each of a list of items. Those of one `batch_key` may share a call of it.

    The time that it takes goes by `size`, in a unit that holds for its `method`. A size of 0 is unknown.
    """

    run: Callable[[list[Any]], Sequence[Any]]
    item: Any
    method: str = ""
    size: int = 0
    batch_key: object = None
    rows: int = 1
    tokens: int = 0


class Pending:
    """A result that a request waits for, and which may come after the request has gone."""

    def __init__(self) -> None:
        self.arrived = time.monotonic()
        self._result: asyncio.Future[Any] | None = asyncio.get_running_loop().create_future()

    @property
    def is_wanted(self) -> bool:
        return self._result is not None and not self._result.done()

    def end(self, outcome: Any) -> None:
        if (result := self._result) is not None and not result.done():
            (result.set_exception if isinstance(outcome, Exception) else result.set_result)(outcome)

    async def wait(self) -> Any:
        try:
            return await cast("asyncio.Future[Any]", self._result)
        finally:
            self._result = None  # An error's traceback holds this, so this must not hold the error.


class _Job(Pending):
    def __init__(self, work: Work, deadline: float, max_batch_jobs: int, seconds: float) -> None:
        super().__init__()
        self.work, self.deadline, self.max_batch_jobs, self.seconds = work, deadline, max_batch_jobs, seconds
        self.run: _Run | None = None
        self.was_tried = False


class _JobQueue:
    """`seconds` is how long its jobs should take one after the other, those that are running included."""

    def __init__(self, most_runs: int) -> None:
        self.jobs: collections.OrderedDict[_Job, None] = collections.OrderedDict()
        self.most_runs, self.runs, self.seconds, self.was_used = most_runs, 0, 0.0, False

    def check_time(self, left: float) -> None:
        """Refusing now is far cheaper than at the deadline, and the client can try elsewhere."""
        if self.jobs and _HEADROOM * self.seconds / self.most_runs > left:
            raise QueueFull("those that are waiting for it would take until after the deadline")

    def add(self, job: _Job) -> None:
        self.was_used = True
        self.jobs[job] = None
        self.seconds += job.seconds

    def remove(self, job: _Job) -> None:
        del self.jobs[job]
        self.seconds -= job.seconds


class _Run:
    def __init__(self, jobs: list[_Job], queue: _JobQueue) -> None:
        self.jobs, self.stopper, self.began = jobs, Stopper(), time.monotonic()
        self.work, self.size = jobs[0].work, sum(job.work.size for job in jobs)
        self.seconds = sum(job.seconds for job in jobs)
        self.is_stuck = False
        self.stuck_timer: asyncio.TimerHandle | None = None
        self._queue = queue
        self._count(1)

    def move_to(self, queue: _JobQueue) -> None:
        self._count(-1)
        self._queue = queue
        self._count(1)

    def leave(self) -> None:
        self._count(-1)
        if self.stuck_timer:
            self.stuck_timer.cancel()

    def _count(self, sign: int) -> None:
        self._queue.runs += sign
        self._queue.seconds += sign * self.seconds


class ModelQueue:
    """No request waits for others: a batch is whatever came while the cores were busy with the last."""

    def __init__(
        self,
        limits: ServingLimits,
        threads: Executor,
        counters: stats.Counters,
        arena: SharedArena,
        account: CpuAccount,
    ) -> None:
        self.limits, self._threads, self.counters, self._arena = limits, threads, counters, arena
        self.account = account
        self._requests = self._bytes = self._running_jobs = 0
        self._alone = _JobQueue(limits.runs_at_once)
        self._together = _JobQueue(min(limits.cores, limits.runs_at_once))
        self._latencies: dict[str, LatencyEstimator] = collections.defaultdict(LatencyEstimator)
        self._preparing = asyncio.Semaphore(_PREPARED_AT_ONCE)
        # A `GenerationLoop` for each version of the model that is generating. Each adds and removes itself.
        self.generation_loops: dict[object, Any] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._requests or self._running_jobs or self.generation_loops)

    @property
    def is_full(self) -> bool:
        return self._depth() >= self.limits.max_queue

    def enter(self, nbytes: int, timeout: float | None) -> None:
        """Take a place in the queue, from before the model is loaded until the request is answered."""
        if self.is_full:
            raise QueueFull(f"{self._depth():,} requests are waiting for it")
        if self._requests and self._bytes + nbytes > self.limits.max_queue_bytes:
            raise QueueFull(f"its requests hold {self._bytes:,} bytes")
        # Where all requests go one way, there is no need to decode this one to know which.
        if timeout is not None and self._alone.was_used != self._together.was_used:
            (self._alone if self._alone.was_used else self._together).check_time(timeout)
        self.count(1, nbytes)

    def leave(self, nbytes: int) -> None:
        self.count(-1, -nbytes)

    async def run(self, work: Work, deadline: float) -> Any:
        """If it cannot end in time and others are waiting, raises `QueueFull` now or `TimeoutError` later."""
        if work.rows > self.limits.max_batch or self.limits.max_batch == 1:
            work = work._replace(batch_key=None)
        queue, max_jobs = (
            (self._alone, 1) if work.batch_key is None else (self._together, self.limits.max_batch)
        )
        queue.check_time(deadline - time.monotonic())
        queue.add(job := _Job(work, deadline, max_jobs, self._latencies[work.method].under_load(work.size)))
        self._dispatch()
        try:
            return await job.wait()
        finally:
            if job in queue.jobs:
                queue.remove(job)
            elif job.run:
                self._stop_if_unwanted(job.run)

    async def prepare(self, function: Callable[[], T]) -> T:
        await self._preparing.acquire()
        pending = Pending()

        def finish(outcome: object) -> None:
            self._preparing.release()
            pending.end(outcome)

        self.in_thread(function, finish)
        return cast(T, await pending.wait())

    def in_thread(self, function: Callable[[], object], then: Callable[[Any], object]) -> None:
        """`then` gets its result or its error, on the event loop."""
        loop = asyncio.get_running_loop()

        def execute() -> None:
            try:
                loop.call_soon_threadsafe(then, self.account.call(function))
            except BaseException as error:  # A panic in a Rust library is no `Exception`.
                loop.call_soon_threadsafe(then, self.explained(error))

        self._threads.submit(execute)

    def _depth(self) -> int:
        return max(self._requests - self._running_jobs, 0)

    def count(self, requests: int = 0, nbytes: int = 0, running_jobs: int = 0) -> None:
        self._requests += requests
        self._bytes += nbytes
        self._running_jobs += running_jobs
        self.counters[stats.DEPTH] = self._depth()

    def _stop_if_unwanted(self, run: _Run) -> None:
        """Whoever has left a batch that is stuck may be the one whose input has no end."""
        wanted = sum(job.is_wanted for job in run.jobs)
        if not wanted or (run.is_stuck and wanted < len(run.jobs)):
            run.stopper.stop()

    def _set_aside(self, run: _Run) -> None:
        """A batch that takes far longer than usual lets the next one start."""
        run.is_stuck = True
        self._stop_if_unwanted(run)
        if self._alone.runs + self._together.runs < self.limits.runs_at_once:
            run.move_to(self._alone)
            self._dispatch()

    def _dispatch(self) -> None:
        for queue in (self._alone, self._together):
            while queue.jobs and queue.runs < queue.most_runs:
                job = next(iter(queue.jobs))
                if job.is_wanted and not self._is_hopeless(job, queue):
                    self._start(self._batch_of(job, queue), queue)
                else:
                    queue.remove(job)
                    job.end(TimeoutError())

    def _is_hopeless(self, first: _Job, queue: _JobQueue) -> bool:
        if first.deadline == math.inf or len(queue.jobs) == 1:
            return False
        return time.monotonic() + self._latencies[first.work.method].seconds(first.work.size) > first.deadline

    def _batch_of(self, first: _Job, queue: _JobQueue) -> list[_Job]:
        """As many as fit, and let the first end in time."""
        jobs, (rows, tokens, seconds) = [first], (first.work.rows, first.work.tokens, first.seconds)
        left = first.deadline - time.monotonic()
        alike = (job for job in queue.jobs if job is not first and job.work.batch_key == first.work.batch_key)
        # If one batch took all that wait, the other cores would be left with requests that run alone.
        even_split = math.ceil((self._running_jobs + len(queue.jobs)) / queue.most_runs)
        for job in itertools.islice(alike, min(first.max_batch_jobs, even_split) - 1):
            rows, tokens, seconds = rows + job.work.rows, tokens + job.work.tokens, seconds + job.seconds
            if rows > self.limits.max_batch or tokens > BATCH_TOKENS or seconds > left:
                break
            jobs.append(job)
        return jobs

    def _start(self, jobs: list[_Job], queue: _JobQueue) -> None:
        run, loop = _Run(jobs, queue), asyncio.get_running_loop()
        for job in jobs:
            queue.remove(job)
            if not job.was_tried:
                stats.WAIT.observe(self.counters, run.began - job.arrived)
            job.run, job.was_tried = run, True
        self.count(running_jobs=len(jobs))
        if queue is self._together:
            usual = self._latencies[run.work.method].seconds(run.size)
            run.stuck_timer = loop.call_later(
                max(_STUCK_SECONDS, _STUCK_FACTOR * usual), self._set_aside, run
            )
        self.in_thread(
            lambda: run.stopper.call(lambda: run.work.run([job.work.item for job in jobs])),
            functools.partial(self._finish, run),
        )

    def explained(self, error: BaseException) -> Exception:
        """On the run's thread. One that lacked memory gives back what it took, since others lack it too."""
        if not is_lack_of_memory(error):
            return error if isinstance(error, Exception) else RuntimeError(error)
        self._arena.shrink()
        return MemoryError(
            f"the run found too little memory, of the {self.limits.working_memory:,} bytes that all runs "
            "share; send less at a time, try again later, or raise the server's --working-memory"
        )

    def _finish(self, run: _Run, outcome: Sequence[Any] | Exception) -> None:
        run.leave()
        self.count(running_jobs=-len(run.jobs))
        for job in run.jobs:
            job.run = None
        if not isinstance(outcome, Exception):
            self._record(run)
            for job, result in zip(run.jobs, outcome, strict=True):
                job.end(result)
        elif len(run.jobs) > 1:
            # Halving finds the one at fault, which then fails alone.
            self._requeue(run.jobs, 1 if run.stopper.is_stopped else len(run.jobs) // 2)
        else:
            run.jobs[0].end(outcome)
        self._dispatch()

    def _record(self, run: _Run) -> None:
        seconds = time.monotonic() - run.began
        was_unbatched = run.work.batch_key is not None and len(run.jobs) == 1
        self._latencies[run.work.method].add(run.size, seconds, is_as_under_load=not was_unbatched)
        stats.BATCH.observe(self.counters, len(run.jobs))
        self.counters[stats.RUN_SECONDS] += seconds * len(run.jobs)
        self.counters[stats.ROWS] += sum(job.work.rows for job in run.jobs)

    def _requeue(self, jobs: list[_Job], max_batch_jobs: int) -> None:
        for job in reversed(jobs):
            if job.is_wanted:
                job.max_batch_jobs = max_batch_jobs
                self._together.add(job)
                self._together.jobs.move_to_end(job, last=False)
