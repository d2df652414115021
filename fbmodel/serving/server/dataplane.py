"""kserve's DataPlane over a `ModelStore`: what REST and gRPC have in common."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kserve.errors import InvalidInput, ModelNotFound, ModelNotReady
from kserve.protocol.dataplane import DataPlane

from fbmodel.errors import ExecutionError, FbmodelError, ValidationError
from fbmodel.serving.server import metrics, tensors
from fbmodel.serving.store import ModelStore, ServedModel
from fbmodel.version import __version__

T = TypeVar("T")

# Loading is mostly waiting, for the disk or for the worker that prepares.
_LOADING_THREADS = 16
# Triton's clients can ask for these, and would misread an answer that ignored them.
_OTHER_EXTENSIONS = frozenset({"classification", "shared_memory_region"})


class StoreDataPlane(DataPlane):  # type: ignore[misc]
    """Loads, decodes, runs and encodes in threads, so that the event loop only moves bytes."""

    def __init__(self, store: ModelStore) -> None:
        super().__init__(model_registry=None)
        self.store = store
        self._loaders = ThreadPoolExecutor(_LOADING_THREADS)
        self._first_loads: dict[str, asyncio.Future[ServedModel]] = {}

    def metadata(self) -> dict[str, Any]:
        return {"name": "fbmodel", "version": __version__, "extensions": ["binary_tensor_data"]}

    async def ready(self) -> bool:
        return os.path.isdir(self.store.directory)

    async def model_ready(self, model_name: str, version: str = "") -> bool:
        await self._served(model_name, version)
        return True

    async def model_metadata(self, model_name: str, version: str = "") -> dict[str, Any]:
        model = await self._served(model_name, version)
        return {
            "name": model.name,
            "versions": [model.version],
            "platform": "fbmodel",
            "inputs": list(map(tensors.describe, model.inputs)),
            "outputs": list(map(tensors.describe, model.outputs)),
        }

    async def answer(self, name: str, version: str, protocol: str, respond: Callable[[ServedModel], T]) -> T:
        """Call `respond` with one version of a model, and count the request."""
        # Only a model that exists gets a label. The names that clients make up would grow without bound.
        start, label, outcome = time.perf_counter(), "", "failed"
        try:
            model = await self._served(name, version)
            label = name
            response = await asyncio.to_thread(respond, model)
            outcome = "ok"
            metrics.SECONDS.labels(name).observe(time.perf_counter() - start)
            return response
        except InvalidInput:
            outcome = "invalid"
            raise
        except ModelNotFound:
            outcome = "not_found"
            raise
        except ModelNotReady:
            label = name
            raise
        finally:
            metrics.REQUESTS.labels(label, protocol, outcome).inc()

    async def _served(self, name: str, version: str) -> ServedModel:
        if name in self.store.resident():
            model = await asyncio.to_thread(self._get, name)
        else:
            # All who wait for one model share a thread, and leave the others to the models that are ready.
            if name not in self._first_loads:
                load = asyncio.get_running_loop().run_in_executor(self._loaders, self._get, name)
                load.add_done_callback(lambda _: self._first_loads.pop(name))
                self._first_loads[name] = load
            model = await asyncio.shield(self._first_loads[name])
        if version not in ("", model.version):
            raise ModelNotFound(f"{name} and version {version[:64]} (its version is {model.version})")
        return model

    def _get(self, name: str) -> ServedModel:
        try:
            return self.store.get(name)
        except KeyError:
            raise ModelNotFound(name[:256]) from None
        except (FbmodelError, OSError) as error:
            # Clients have no use for the server's paths.
            raise ModelNotReady(name, str(error).replace(self.store.directory + os.sep, "")) from None
        finally:
            resident = self.store.resident()
            metrics.RESIDENT_MODELS.set(len(resident))
            metrics.RESIDENT_BYTES.set(sum(resident.values()))


def run_request(
    model: ServedModel,
    inputs: Iterable[tuple[str, str, Sequence[int], tensors.Data]],
    wanted: Mapping[str, Mapping[str, Any]],
) -> dict[str, Any]:
    """An input is a name, datatype, shape and data. `wanted` has the parameters of each output to return."""
    known = [value.name for value in model.outputs]
    for name, parameters in wanted.items():
        if name not in known:
            raise InvalidInput(f"model {model.name!r} has no output {name!r}; it has {known}")
        if unsupported := _OTHER_EXTENSIONS.intersection(parameters):
            raise InvalidInput(f"output {name!r}: the parameter {min(unsupported)!r} is not supported")
    arrays = {}
    for name, datatype, shape, data in inputs:
        if name in arrays:
            raise InvalidInput(f"input {name!r} is given twice")
        arrays[name] = tensors.decode(name, datatype, shape, data)
    try:
        results = model.run(arrays)
    except (ExecutionError, ValidationError) as error:
        raise InvalidInput(str(error)) from error
    return {name: results[name] for name in wanted or known}
