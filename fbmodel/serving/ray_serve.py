"""A Ray Serve deployment over a `ModelStore`."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from fbmodel.errors import require
from fbmodel.runtime.cores import usable_cores
from fbmodel.serving.scheduling import Scheduling
from fbmodel.serving.server.request_limits import RequestLimits
from fbmodel.serving.store import DEFAULT_MAX_MODELS, ModelStore

if TYPE_CHECKING:
    from fbmodel.serving.server.access import ApiKeys

_DEFAULT, _REQUESTS = Scheduling(), RequestLimits()
# A model has a run for each of a replica's cores at most, and those are not known until it starts.
_MOST_CORES = 256
_HTTP_PACKAGES = "httptools", "msgspec", "python_multipart", "tokenizers"
_NO_ROUTES = "this deployment has no HTTP routes; make it with ray_deployment(http=True)"


def ray_deployment(
    *,
    max_models: int = DEFAULT_MAX_MODELS,
    max_queue: int | None = None,
    max_queue_bytes: int = _DEFAULT.max_queue_bytes,
    max_runs: int | None = None,
    max_batch: int = _DEFAULT.max_batch,
    batch: Iterable[str] = (),
    timeout: float | None = None,
    max_run_tokens: int = _DEFAULT.max_run_tokens,
    max_response_size: int | None = None,
    working_memory: int | None = None,
    http: bool = False,
    api_key_file: str | os.PathLike[str] | None = None,
    allow_host: Iterable[str] = (),
    max_request_size: int = _REQUESTS.max_request_size,
    max_transfer_size: int = _REQUESTS.max_transfer_size,
    max_texts: int = _REQUESTS.max_texts,
    max_characters: int = _REQUESTS.max_characters,
    max_audio_seconds: float = _REQUESTS.max_audio_seconds,
    client_timeout: float = _REQUESTS.client_timeout,
    **store_options: Any,
) -> Any:
    """A deployment to `.bind(directory)`, whose replicas each keep a `ModelStore` with these options.

    Call it through a handle with `multiplexed_model_id` set to a model's name, and a dict of inputs.
    With `http`, it also has the HTTP routes of `fbmodel serve`, whose flags the other options are.
    """
    limits = Scheduling(
        max_queue=_DEFAULT.max_queue if max_queue is None else max_queue,
        max_queue_bytes=max_queue_bytes,
        max_runs=max_runs,
        max_batch=max_batch,
        batch=_as_tuple(batch),
        timeout=timeout,
        max_run_tokens=max_run_tokens,
        max_response_size=max_response_size,
        working_memory=working_memory,
    )
    of_requests = RequestLimits(
        max_request_size, max_transfer_size, max_texts, max_characters, max_audio_seconds, client_timeout
    )
    for option, value in (limits._asdict() | of_requests._asdict()).items():
        if option != "batch" and value is not None and not value > 0:
            raise ValueError(f"{option} must be more than 0, not {value}")
    hosts = _as_tuple(allow_host)
    keys = _checked_access(api_key_file, hosts) if http else None
    serve = require("ray.serve", "ray")
    from ray.serve.exceptions import BackPressureError
    from starlette.requests import Request
    from starlette.responses import JSONResponse

    from fbmodel.serving.crowds import Crowds
    from fbmodel.serving.lane import QueueFull
    from fbmodel.serving.meters import Meters
    from fbmodel.serving.parts import answered, size_of
    from fbmodel.serving.scheduler import Scheduler

    # Ray gives its places to whoever comes first, so a replica has twice as many as one model can hold.
    most_held = limits.max_queue + (max_runs or _MOST_CORES) * max_batch

    class FbmodelStore:
        async def __init__(self, directory: str | os.PathLike[str]) -> None:  # type: ignore[misc]
            store = ModelStore(directory, max_models=max_models, **store_options)
            cores = max(usable_cores() // (store_options.get("threads") or usable_cores()), 1)
            self._scheduler = Scheduler(store, limits._replace(cores=cores), Meters())
            most_calls = most_held if max_queue is None else None
            self._crowds = Crowds(max(max_batch, _DEFAULT.max_batch), most_calls, max_queue_bytes)
            self._handle: Any = None
            self._routes = None
            if keys is not None:
                from fbmodel.serving.server.access import ApiKeys
                from fbmodel.serving.server.behind_ray import Routes

                # A key that is set on either side must never leave the routes open.
                self._routes = Routes(self._scheduler, keys or ApiKeys(None), hosts, of_requests)

        @serve.multiplexed(max_num_models_per_replica=max_models)  # type: ignore[untyped-decorator]
        async def _announce(self, name: str) -> str:
            # This tells the router which replica has the model. Ray keeps what it returns, so that is only
            # the name: a kept model would outlive its eviction, and hide its replacement.
            return name

        async def _help_with(self, address: str) -> None:
            await self._announce(address)

        def _call_help(self, address: str) -> None:
            """Ray itself turns to another replica only when this one is full. This call finds an idle one."""
            if self._handle is None:
                own = serve.get_replica_context()
                self._handle = serve.get_deployment_handle(own.deployment, own.app_name)
            self._handle._help_with.remote(address)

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
                    self._crowds.turn(name, nbytes, functools.partial(self._call_help, address)),
                    scheduler.admit(name, method, nbytes, None) as ticket,
                ):
                    await self._announce(address)
                    outputs = await answered(ticket, inputs, scheduler.limits)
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
