"""A Ray Serve deployment over a `ModelStore`."""

import os
from collections.abc import Mapping
from typing import Any

from fbmodel.errors import require
from fbmodel.serving.store import DEFAULT_MAX_MODELS, ModelStore


def ray_deployment(*, max_models: int = DEFAULT_MAX_MODELS, **store_options: Any) -> Any:
    """A deployment to `.bind(directory)`, whose replicas each keep a `ModelStore` with these options.

    Call it through a handle with `multiplexed_model_id` set to a model's name, and a dict of inputs.
    """
    import asyncio

    serve = require("ray.serve", "ray")

    class FbmodelStore:
        def __init__(self, directory: str | os.PathLike[str]) -> None:
            self._store = ModelStore(directory, max_models=max_models, **store_options)

        @serve.multiplexed(max_num_models_per_replica=max_models)  # type: ignore[untyped-decorator]
        async def _announce(self, name: str) -> str:
            # This tells the router which replica has the model. Ray keeps what it returns, so that is only
            # the name: a kept model would outlive its eviction, and hide its replacement.
            await asyncio.to_thread(self._store.get, name)
            return name

        async def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
            name = serve.get_multiplexed_model_id()
            if not name or not isinstance(inputs, Mapping):
                raise ValueError(
                    "call this deployment as handle.options(multiplexed_model_id=name).remote(inputs)"
                )
            await self._announce(name)
            return await asyncio.to_thread(lambda: self._store.get(name).run(inputs))

    return serve.deployment(FbmodelStore)
