"""Between the protocols and the scheduler: names, versions, failures and their counts."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fbmodel.errors import ExecutionError, FbmodelError, LimitError, ValidationError
from fbmodel.serving import stats
from fbmodel.serving.model_queue import QueueFull
from fbmodel.serving.scheduler import AdmittedRequest, Scheduler
from fbmodel.serving.served import MissingExtra, NoSuchTarget, ServedModel, Target
from fbmodel.serving.server import errors
from fbmodel.serving.server.access import ApiKeys
from fbmodel.serving.server.origins import Origins
from fbmodel.serving.server.transfers import SMALL, Transfers
from fbmodel.storage.watch import FileChangedError
from fbmodel.text.stepping.memory import MemoryInUse

T = TypeVar("T")

# Triton numbers versions, and its tools ask for the first.
VERSION_ALIAS = "1"
# The system's buffers make a reader's progress show in leaps.
UPLOAD_STALL_SECONDS, _DOWNLOAD_STALL_SECONDS = 2, 10


class Gateway:
    def __init__(
        self, scheduler: Scheduler, keys: ApiKeys, origins: Origins, workers: Sequence[stats.WorkerStats]
    ) -> None:
        self.scheduler, self.store, self.limits = scheduler, scheduler.store, scheduler.limits
        self.keys, self.origins, self.workers = keys, origins, workers
        self.uploads = Transfers(self.limits, UPLOAD_STALL_SECONDS)
        self.downloads = Transfers(self.limits, _DOWNLOAD_STALL_SECONDS)
        self.is_stopping = False
        # Decoding holds the interpreter's lock, so more threads would only take more memory.
        self._coders = ThreadPoolExecutor(2)

    async def offload(self, nbytes: int, function: Callable[..., T], *arguments: Any) -> T:
        """Decode or encode in a thread, unless that is quicker than handing it over."""
        if nbytes <= SMALL:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._coders, function, *arguments)

    @contextlib.asynccontextmanager
    async def request(
        self, name: str, target: Target, protocol: str, nbytes: int, timeout: float | None
    ) -> AsyncIterator[AdmittedRequest]:
        """Admit and count a request. Whatever goes wrong with it leaves here as a `RequestError`."""
        start, admitted, outcome = time.monotonic(), None, "cancelled"
        try:
            async with self.scheduler.admit(name, target, nbytes, timeout) as admitted:
                yield admitted
            outcome = "ok"
        except Exception as error:
            try:
                raise self._failure(name, error, is_loaded=admitted is not None) from None
            # Under no lasting name, or its traceback would hold the body in a cycle.
            except errors.RequestError as failure:
                outcome = failure.outcome
                raise
        finally:
            seconds = time.monotonic() - start
            # gRPC cancels a call when its deadline passes, which its own clock may see first.
            if outcome == "cancelled" and timeout is not None and seconds > 0.9 * timeout:
                outcome = errors.DeadlineExceeded.outcome
            counters = self.scheduler.stats.of("" if outcome == errors.NotFound.outcome else name)
            counters[stats.REQUESTS[protocol, outcome]] += 1
            if outcome == "ok":
                stats.SECONDS.observe(counters, seconds)
                counters[stats.LAST_ANSWER] = time.time()
            else:
                counters[stats.FAILED_SECONDS] += seconds

    async def model(self, address: str, version: str) -> ServedModel:
        name, method = self.store._split(address)
        try:
            model: ServedModel = await self.scheduler.model(name, method)
        except Exception as error:
            raise self._failure(name, error, is_loaded=False) from None
        check_version(model, version)
        return model

    async def check_model_ready(self, address: str, version: str) -> None:
        if self.scheduler.is_full((await self.model(address, version)).name):
            raise errors.Unavailable(f"Model with name {address} is not ready. Its queue is full.")

    async def check_ready(self) -> None:
        if reason := "it is stopping" if self.is_stopping else await self.scheduler.why_not_ready():
            raise errors.Unavailable(f"Server is not ready. {reason.capitalize()}.")

    def without_paths(self, error: BaseException) -> str:
        """Clients have no use for the server's."""
        return str(error).replace(os.path.join(self.store.directory, ""), "")

    def _failure(self, name: str, error: Exception, *, is_loaded: bool) -> errors.RequestError:
        if isinstance(error, QueueFull | MemoryInUse):
            return errors.Overloaded(f"model {name!r} is busy, as {error}; try again shortly")
        if isinstance(error, TimeoutError):
            return errors.DeadlineExceeded(f"model {name!r} could not answer before the request's deadline")
        if is_loaded and isinstance(error, LimitError):
            return errors.TooLarge(str(error))
        if is_loaded and not isinstance(error, FileChangedError):
            is_of_request = isinstance(error, ExecutionError | ValidationError)
            return errors.BadRequest(str(error)) if is_of_request else errors.RequestError.of(error)
        if isinstance(error, MissingExtra):
            return errors.Unimplemented(f"model {error}", "model")
        if isinstance(error, NoSuchTarget):
            return errors.NotFound(f"model {error}", "model")
        if isinstance(error, KeyError):
            return no_such_model(name)
        if isinstance(error, FbmodelError | OSError):
            return errors.Unavailable(f"Model with name {name} is not ready. {self.without_paths(error)}")
        return errors.RequestError.of(error)


def no_such_model(name: str) -> errors.NotFound:
    return errors.NotFound(f"Model with name {name[:256]} does not exist.", "model")


def check_version(model: ServedModel, version: str) -> None:
    if version not in ("", VERSION_ALIAS, model.version):
        raise no_such_model(f"{model.name[:100]} and version {version[:64]} (its version is {model.version})")


def deadline_parameter(microseconds: object) -> float | None:
    """Triton's `timeout`, in seconds. As there, 0 is none. Another type is some other client's parameter."""
    return microseconds / 1e6 if type(microseconds) is int and 0 < microseconds < 2**64 else None


def deadline_header(text: str | None) -> float | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise errors.BadRequest(f"the header Request-Timeout must be a number of seconds above 0, not {text!r}")
