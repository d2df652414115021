"""One model's queue, and the runs that empty it. Everything here happens on the event loop but the runs."""

import asyncio
import collections
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

from fbmodel.runtime.stopping import Stopper
from fbmodel.serving import meters
from fbmodel.serving.scheduling import Scheduling

# A longer batch gains nothing, and keeps others waiting.
BATCH_TOKENS = 4096
_RECENT_RUNS, _MARGIN = 15, 1.25
# A batch that someone has left is thought stuck once it has taken this long, and this many times the usual.
_STUCK_SECONDS, _STUCK_FACTOR = 1, 4


class QueueFull(Exception):
    pass


class Work(NamedTuple):
    """`run` gives a result for each of a list of items. Works of an equal `kind` may share a call of it.

    The time that it takes goes by `size`, in a unit that holds for its `method`. A size of 0 is unknown.
    """

    run: Callable[[list[Any]], Sequence[Any]]
    item: Any
    method: str = ""
    size: int = 0
    kind: object = None
    rows: int = 1
    tokens: int = 0


class _Job:
    def __init__(self, work: Work, deadline: float, most_company: int) -> None:
        self.work, self.deadline, self.most_company = work, deadline, most_company
        self.arrived = time.monotonic()
        self.result: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.run: _Run | None = None
        self.was_tried = False


class _Run:
    def __init__(self, jobs: list[_Job]) -> None:
        self.jobs, self.stopper, self.began = jobs, Stopper(), time.monotonic()
        self.work, self.size = jobs[0].work, sum(job.work.size for job in jobs)


class _Pace:
    """How long the last runs of a method took."""

    def __init__(self) -> None:
        self._recent: collections.deque[tuple[float, float]] = collections.deque(maxlen=_RECENT_RUNS)

    def add(self, size: int, seconds: float) -> None:
        if size:
            self._recent.append((seconds / size, seconds))

    def seconds(self, size: int) -> float:
        """Never more than the longest, since a run's time need not grow with its size."""
        if not self._recent:
            return 0
        usual_rate, _ = sorted(self._recent)[(len(self._recent) - 1) // 2]
        return _MARGIN * min(usual_rate * size, max(seconds for _, seconds in self._recent))


class Lane:
    """Nothing waits for company: a batch is whatever came while the cores were busy with the one before."""

    def __init__(self, limits: Scheduling, threads: Executor, meter: meters.Meter) -> None:
        self._limits, self._threads, self._meter = limits, threads, meter
        self._requests = self._bytes = self._running_jobs = 0
        # Each has two entries: for the jobs that run alone, and for those that may be batched.
        self._queues: tuple[collections.OrderedDict[_Job, None], ...] = tuple(
            collections.OrderedDict() for _ in range(2)
        )
        self._runs = [0, 0]
        self._most_runs = limits.runs_at_once, min(limits.cores, limits.runs_at_once)
        self._paces: dict[str, _Pace] = collections.defaultdict(_Pace)
        # How much longer the queue takes for each request in it: of late, and as a rule.
        self._turns: collections.deque[float] = collections.deque(maxlen=_RECENT_RUNS)
        self._turn = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._requests and not self._running_jobs

    @property
    def is_full(self) -> bool:
        return self._depth() >= self._limits.max_queue

    def enter(self, nbytes: int, timeout: float | None) -> None:
        """Take a place in the queue, from before the model is loaded until the request is answered."""
        if self.is_full:
            raise QueueFull(f"{self._depth():,} requests are waiting for it")
        if self._requests and self._bytes + nbytes > self._limits.max_queue_size:
            raise QueueFull(f"its requests hold {self._bytes:,} bytes")
        # Refusing now is far cheaper than at the deadline, and the client can try elsewhere.
        if timeout is not None and any(self._queues) and self._requests * self._turn > timeout:
            raise QueueFull("those that are waiting for it would take until after the deadline")
        self._count(1, nbytes)

    def leave(self, nbytes: int) -> None:
        self._count(-1, -nbytes)

    async def run(self, work: Work, deadline: float) -> Any:
        """Raises `TimeoutError` if it cannot end in time, and others are waiting who can."""
        if work.rows > self._limits.max_batch or self._limits.max_batch == 1:
            work = work._replace(kind=None)
        job = _Job(work, deadline, 1 if work.kind is None else self._limits.max_batch)
        self._queues[work.kind is not None][job] = None
        self._dispatch()
        try:
            return await job.result
        except asyncio.CancelledError:
            self._abandon(job)
            raise

    def _depth(self) -> int:
        return max(self._requests - self._running_jobs, 0)

    def _count(self, requests: int = 0, nbytes: int = 0, running_jobs: int = 0) -> None:
        self._requests += requests
        self._bytes += nbytes
        self._running_jobs += running_jobs
        self._meter[meters.DEPTH] = self._depth()

    def _abandon(self, job: _Job) -> None:
        self._queues[job.work.kind is not None].pop(job, None)
        if (run := job.run) is None:
            return
        if all(other.result.done() for other in run.jobs):
            run.stopper.stop()
        else:
            # It may be the one whose input has no end.
            patience = max(_STUCK_SECONDS, _STUCK_FACTOR * self._paces[run.work.method].seconds(run.size))
            asyncio.get_running_loop().call_later(run.began + patience - time.monotonic(), run.stopper.stop)

    def _dispatch(self) -> None:
        for which, queue in enumerate(self._queues):
            while queue and self._runs[which] < self._most_runs[which]:
                job = next(iter(queue))
                if not job.result.done() and not self._is_hopeless(job, queue):
                    self._start(self._batch_of(job, queue), queue)
                    continue
                del queue[job]
                if not job.result.done():
                    job.result.set_exception(TimeoutError())

    def _is_hopeless(self, first: _Job, queue: dict[_Job, None]) -> bool:
        if first.deadline == math.inf or len(queue) == 1:
            return False
        return time.monotonic() + self._paces[first.work.method].seconds(first.work.size) > first.deadline

    def _batch_of(self, first: _Job, queue: dict[_Job, None]) -> list[_Job]:
        """As many as let the first end in time."""
        jobs = list(self._company(first, queue))
        if (left := first.deadline - time.monotonic()) < math.inf:
            pace, sizes = self._paces[first.work.method], itertools.accumulate(job.work.size for job in jobs)
            del jobs[max(sum(pace.seconds(size) <= left for size in sizes), 1) :]
        return jobs

    def _company(self, first: _Job, queue: dict[_Job, None]) -> Iterator[_Job]:
        yield first
        rows, tokens = first.work.rows, first.work.tokens
        alike = (job for job in queue if job is not first and job.work.kind == first.work.kind)
        for job in itertools.islice(alike, first.most_company - 1):
            rows, tokens = rows + job.work.rows, tokens + job.work.tokens
            if rows > self._limits.max_batch or tokens > BATCH_TOKENS:
                return
            yield job

    def _start(self, jobs: list[_Job], queue: dict[_Job, None]) -> None:
        run, loop = _Run(jobs), asyncio.get_running_loop()
        for job in jobs:
            del queue[job]
            if not job.was_tried:
                meters.WAIT.observe(self._meter, run.began - job.arrived)
            job.run, job.was_tried = run, True
        self._runs[run.work.kind is not None] += 1
        self._count(running_jobs=len(jobs))

        def execute() -> None:
            outcome: Sequence[Any] | Exception
            try:
                outcome = run.stopper.call(lambda: run.work.run([job.work.item for job in jobs]))
            except BaseException as error:  # A panic in a Rust library is no `Exception`.
                outcome = error if isinstance(error, Exception) else RuntimeError(error)
            loop.call_soon_threadsafe(self._finish, run, outcome)

        self._threads.submit(execute)

    def _finish(self, run: _Run, outcome: Sequence[Any] | Exception) -> None:
        self._runs[run.work.kind is not None] -= 1
        self._count(running_jobs=-len(run.jobs))
        for job in run.jobs:
            job.run = None
        if not isinstance(outcome, Exception):
            self._record(run)
            for job, result in zip(run.jobs, outcome, strict=True):
                if not job.result.done():
                    job.result.set_result(result)
        elif len(run.jobs) > 1:
            # Halving finds the one at fault, which then fails alone.
            self._requeue(run.jobs, 1 if run.stopper.is_stopped else len(run.jobs) // 2)
        elif not run.jobs[0].result.done():
            run.jobs[0].result.set_exception(outcome)
        self._dispatch()

    def _record(self, run: _Run) -> None:
        seconds = time.monotonic() - run.began
        self._paces[run.work.method].add(run.size, seconds)
        if run.size:
            self._turns.append(seconds / len(run.jobs) / self._most_runs[run.work.kind is not None])
            self._turn = _MARGIN * sorted(self._turns)[(len(self._turns) - 1) // 2]
        meters.BATCH.observe(self._meter, len(run.jobs))
        self._meter[meters.RUN_SECONDS] += seconds * len(run.jobs)
        self._meter[meters.ROWS] += sum(job.work.rows for job in run.jobs)

    def _requeue(self, jobs: list[_Job], most_company: int) -> None:
        for job in reversed(jobs):
            if not job.result.done():
                job.most_company, self._queues[True][job] = most_company, None
                self._queues[True].move_to_end(job, last=False)
