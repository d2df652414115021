"""A Ray Serve deployment over a `ModelStore`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from fbmodel.errors import require
from fbmodel.runtime.cores import usable_cores
from fbmodel.serving.scheduling import Scheduling
from fbmodel.serving.store import DEFAULT_MAX_MODELS, ModelStore

_DEFAULT = Scheduling()


def ray_deployment(
    *,
    max_models: int = DEFAULT_MAX_MODELS,
    max_queue: int = _DEFAULT.max_queue,
    max_queue_bytes: int = _DEFAULT.max_queue_bytes,
    max_runs: int | None = None,
    max_batch: int = _DEFAULT.max_batch,
    batch: Iterable[str] = (),
    timeout: float | None = None,
    max_run_tokens: int = _DEFAULT.max_run_tokens,
    max_response_size: int | None = None,
    working_memory: int | None = None,
    **store_options: Any,
) -> Any:
    """A deployment to `.bind(directory)`, whose replicas each keep a `ModelStore` with these options.

    Call it through a handle with `multiplexed_model_id` set to a model's name, and a dict of inputs.
    Requests are queued and batched as by `fbmodel serve`, whose flags the other options are.
    """
    patterns = (batch,) if isinstance(batch, str) else tuple(batch)
    limits = Scheduling(
        max_queue,
        max_queue_bytes,
        max_runs,
        max_batch,
        patterns,
        timeout,
        max_run_tokens,
        max_response_size,
        working_memory,
    )
    for option, value in limits._asdict().items():
        if option != "batch" and value is not None and not value > 0:
            raise ValueError(f"{option} must be more than 0, not {value}")
    serve = require("ray.serve", "ray")
    from ray.serve.exceptions import BackPressureError

    from fbmodel.serving.lane import QueueFull
    from fbmodel.serving.meters import Meters
    from fbmodel.serving.parts import answered, size_of
    from fbmodel.serving.scheduler import Scheduler

    class FbmodelStore:
        def __init__(self, directory: str | os.PathLike[str]) -> None:
            store = ModelStore(directory, max_models=max_models, **store_options)
            cores = max(usable_cores() // (store_options.get("threads") or usable_cores()), 1)
            self._scheduler = Scheduler(store, limits._replace(cores=cores), Meters())

        @serve.multiplexed(max_num_models_per_replica=max_models)  # type: ignore[untyped-decorator]
        async def _announce(self, name: str) -> str:
            # This tells the router which replica has the model. Ray keeps what it returns, so that is only
            # the name: a kept model would outlive its eviction, and hide its replacement.
            return name

        async def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
            address, scheduler = serve.get_multiplexed_model_id(), self._scheduler
            if not address or not isinstance(inputs, Mapping):
                raise ValueError(
                    "call this deployment as handle.options(multiplexed_model_id=name).remote(inputs)"
                )
            name, method = scheduler.store._split(address)
            try:
                async with scheduler.admit(name, method, size_of(inputs), None) as ticket:
                    await self._announce(address)
                    outputs = await answered(ticket, inputs, scheduler.limits)
                    scheduler.limits.check_response(size_of(outputs))
                    return dict(outputs)
            except QueueFull as error:
                raise BackPressureError(max_queue, max_queue, retry_after_s=1) from error

    # Enough for a full batch. Ray turns to another replica only when this many are in one.
    return serve.deployment(FbmodelStore, max_ongoing_requests=max(max_batch, _DEFAULT.max_batch))
