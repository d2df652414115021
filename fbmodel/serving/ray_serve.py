"""A Ray Serve deployment over a `ModelStore`. Ray and asyncio are imported late, for the store's sake."""

import functools
import inspect
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from fbmodel.errors import require
from fbmodel.runtime.cores import usable_cores
from fbmodel.serving.limits import ServingLimits
from fbmodel.serving.store import DEFAULT_MAX_MODELS, ModelStore

if TYPE_CHECKING:
    from fbmodel.serving.server.access import ApiKeys

_LIMITS = [name for name in ServingLimits._fields if name not in ("batch", "cores")]
# A model has a run for each of a replica's cores at most, and those are not known until it starts.
_MOST_CORES = 256
_HTTP_PACKAGES = "httptools", "msgspec", "python_multipart", "tokenizers"
_NO_ROUTES = "this deployment has no HTTP routes; make it with ray_deployment(http=True)"


def ray_deployment(
    *,
    http: bool = False,
    api_key_file: str | os.PathLike[str] | None = None,
    allow_host: Iterable[str] = (),
    batch: Iterable[str] = (),
    **options: Any,
) -> Any:
    """A Ray Serve deployment to `.bind(directory)`, whose replicas each keep a `ModelStore` of that folder.

    Call it as `handle.options(multiplexed_model_id=name).remote(inputs)`. With `http`, it also has the REST
    routes of `fbmodel serve`, which `api_key_file` and `allow_host` guard. Otherwise those give HTTP 404.
    Keys are read here, from that file and `FBMODEL_API_KEY`. If there are none, each replica reads its own
    `FBMODEL_API_KEY`.

    `options` are those of `ModelStore`, and these limits for each replica. They and `batch` have the meanings
    and defaults of [the server's flags](commands.md#serve), in bytes and seconds: `max_queue`,
    `max_queue_bytes`, `max_runs`, `max_batch`, `timeout`, `max_run_tokens`, `max_response_size`,
    `working_memory`, `max_request_size`, `max_transfer_size`, `max_texts`, `max_characters`,
    `max_audio_seconds` and `client_timeout`. A body that stalls gets HTTP 408, and one beyond
    `max_transfer_size` gets 429.

    Without `max_queue`, calls enter a model's queue 64 at a time, or `max_batch` if that is more. Their
    deadlines start then, and about 17,000 more may wait. If you set Ray's `max_ongoing_requests`, keep it
    well above `max_queue`, or one busy model can fill a replica.
    """
    given = {name: options.pop(name) for name in _LIMITS if name in options}
    given = {name: value for name, value in given.items() if value is not None}
    for option, value in given.items():
        if not value > 0:
            raise ValueError(f"{option} must be more than 0, not {value}")
    inspect.signature(ModelStore).bind("", **options)  # A misspelled option should stop here too.
    limits, max_queue = ServingLimits(batch=_as_tuple(batch), **given), given.get("max_queue")
    hosts = _as_tuple(allow_host)
    keys = _checked_access(api_key_file, hosts) if http else None
    serve = require("ray.serve", "ray")
    from ray.serve.exceptions import BackPressureError
    from starlette.requests import Request
    from starlette.responses import JSONResponse

    from fbmodel.serving.call_limiter import CallLimiter
    from fbmodel.serving.model_queue import QueueFull
    from fbmodel.serving.scheduler import Scheduler
    from fbmodel.serving.splitting import run_tensors, size_of
    from fbmodel.serving.stats import WorkerStats

    at_once = max(limits.max_batch, ServingLimits().max_batch)
    max_models = options.get("max_models", DEFAULT_MAX_MODELS)
    # Ray gives its places to whoever comes first, so a replica has twice as many as one model can hold.
    most_held = limits.max_queue + (limits.max_runs or _MOST_CORES) * limits.max_batch

    class FbmodelStore:
        async def __init__(self, directory: str | os.PathLike[str]) -> None:  # type: ignore[misc]
            store = ModelStore(directory, **options)
            cores = max(usable_cores() // (options.get("threads") or usable_cores()), 1)
            self._scheduler = Scheduler(store, limits._replace(cores=cores), WorkerStats())
            most_calls = most_held if max_queue is None else None
            self._limiter = CallLimiter(at_once, most_calls, limits.max_queue_bytes)
            self._handle: Any = None
            self._routes = None
            if keys is not None:
                from fbmodel.serving.server.access import ApiKeys
                from fbmodel.serving.server.ray_app import RayApp

                # A key that is set on either side must never leave the routes open.
                self._routes = RayApp(self._scheduler, keys or ApiKeys(None), hosts)

        @serve.multiplexed(max_num_models_per_replica=max_models)  # type: ignore[untyped-decorator]
        async def _announce(self, name: str) -> str:
            # This tells the router which replica has the model. Ray keeps what it returns, so that is only
            # the name: a kept model would outlive its eviction, and hide its replacement.
            return name

        async def _take_up(self, address: str) -> None:
            await self._announce(address)

        def _recruit_replica(self, address: str) -> None:
            """Ray itself turns to another replica only when this one is full. This call finds an idle one."""
            if self._handle is None:
                own = serve.get_replica_context()
                self._handle = serve.get_deployment_handle(own.deployment, own.app_name)
            self._handle._take_up.remote(address)

        async def __call__(self, inputs: Mapping[str, Any]) -> Any:
            if isinstance(inputs, Request):
                return self._routes.response() if self._routes else JSONResponse({"error": _NO_ROUTES}, 404)
            address, scheduler = serve.get_multiplexed_model_id(), self._scheduler
            if not address or not isinstance(inputs, Mapping):
                raise ValueError(
                    "call this deployment as handle.options(multiplexed_model_id=name).remote(inputs)"
                )
            (name, method), nbytes = scheduler.store._split(address), size_of(inputs)
            try:
                async with (
                    self._limiter.turn(name, nbytes, functools.partial(self._recruit_replica, address)),
                    scheduler.admit(name, method, nbytes, None) as admitted,
                ):
                    await self._announce(address)
                    outputs = await run_tensors(admitted, inputs)
                    scheduler.limits.check_response(size_of(outputs))
                    return dict(outputs)
            except QueueFull as error:
                most = max_queue or most_held
                raise BackPressureError(most, most, retry_after_s=1) from error

    return serve.deployment(FbmodelStore, max_ongoing_requests=2 * most_held)


def _as_tuple(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _checked_access(key_file: str | os.PathLike[str] | None, hosts: tuple[str, ...]) -> "ApiKeys":
    """What is wrong is raised here, and not by replicas that Ray would start again and again."""
    from fbmodel.serving.server.access import ApiKeys
    from fbmodel.serving.server.origins import Origins

    for package in _HTTP_PACKAGES:
        require(package, "serve")
    Origins("127.0.0.1", hosts, is_guarded=False)
    return ApiKeys(None if key_file is None else os.fspath(key_file))
