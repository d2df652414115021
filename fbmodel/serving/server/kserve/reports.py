"""What the server says of itself and its models. Each is a REST body, and the fields of a gRPC message."""

import asyncio
from typing import Any

from fbmodel.errors import FbmodelError
from fbmodel.ir.graph import Value
from fbmodel.serving import stats
from fbmodel.serving.server.gateway import VERSION_ALIAS, Gateway
from fbmodel.serving.server.kserve import tensors
from fbmodel.serving.store import LoadFailure
from fbmodel.version import __version__

Report = dict[str, Any]

SERVER: Report = {
    "name": "fbmodel",
    "version": __version__,
    "extensions": ["binary_tensor_data", "model_configuration", "statistics"],
}


async def metadata(gateway: Gateway, address: str, version: str) -> Report:
    model = await gateway.model(address, version)
    return {
        "name": address,
        "versions": [model.version],
        "platform": "fbmodel",
        "inputs": list(map(tensors.describe, model.inputs)),
        "outputs": list(map(tensors.describe, model.outputs)),
    }


async def config(gateway: Gateway, address: str, version: str) -> Report:
    """To Triton, a `max_batch_size` of 0 means that the shapes have every axis, as ours do."""
    model = await gateway.model(address, version)
    return {
        "name": address,
        "platform": "fbmodel",
        "backend": "fbmodel",
        "max_batch_size": 0,
        "input": list(map(_configured, model.inputs)),
        "output": list(map(_configured, model.outputs)),
    }


async def statistics(gateway: Gateway, address: str, version: str) -> Report:
    """Of all workers, and for all methods and versions of a model together. With no name, of every model."""
    if address:
        names = {address: (await gateway.model(address, version)).name}
    else:
        names = {name: name for name in await asyncio.to_thread(gateway.store.names)}
    totals = stats.combined(gateway.workers)
    nothing = 0 * totals[""]
    return {"model_stats": [_statistics(shown, totals.get(name, nothing)) for shown, name in names.items()]}


async def index(gateway: Gateway, *, only_ready: bool) -> list[Report]:
    """A model that no worker has loaded is ready if its file opens, since its first request loads it."""
    store, health = gateway.store, gateway.scheduler.health
    names = await asyncio.to_thread(store.names)
    totals, columns = stats.combined(gateway.workers), list(stats.FAULTS.values())

    def is_in_doubt(name: str) -> bool:
        try:
            if store._untried(name, again=True):
                return True
            if store._loaded.peek(name) or health.of(name):
                return False
            store._from_index(name, type)
        except (FbmodelError, OSError, KeyError):
            return True
        return name in totals and bool(totals[name][columns].any())

    # Each worker finds a reason by itself, so that all give the same.
    for name in await asyncio.to_thread(lambda: list(filter(is_in_doubt, names))):
        await health.try_load(name)
    entries = await asyncio.to_thread(lambda: [_entry(gateway, name, health.of(name)) for name in names])
    return [entry for entry in entries if entry["state"] == "READY" or not only_ready]


def _entry(gateway: Gateway, name: str, fault: LoadFailure | None) -> Report:
    entry = {"name": name, "version": VERSION_ALIAS, "state": "READY"}
    if fault is None:
        return entry
    reason = gateway.without_paths(fault.error)
    if not fault.version:
        return entry | {"state": "UNAVAILABLE", "reason": reason}
    served = f"still serving version {fault.version}" if fault.is_old else "served only in part"
    return entry | {"reason": f"{served}, because {reason}"}


def _configured(value: Value) -> Report:
    described = tensors.describe(value)
    datatype = described["datatype"] if described["datatype"] in tensors.DTYPES else "INVALID"
    data_type = "TYPE_" + datatype.replace("BYTES", "STRING")
    return {"name": value.name, "data_type": data_type, "dims": described["shape"]}


def _statistics(name: str, values: Any) -> Report:
    def duration(count: float, seconds: float) -> Report:
        return {"count": int(count), "ns": int(seconds * 1e9)}

    answered = values[stats.SECONDS.buckets].sum()
    failed = values[list(stats.REQUESTS.values())].sum() - answered
    return {
        "name": name,
        "version": VERSION_ALIAS,
        "last_inference": int(values[stats.LAST_ANSWER] * 1e3),
        "inference_count": int(values[stats.ROWS]),
        "execution_count": int(values[stats.BATCH.buckets].sum()),
        "inference_stats": {
            "success": duration(answered, values[stats.SECONDS.total]),
            "fail": duration(failed, values[stats.FAILED_SECONDS]),
            "queue": duration(values[stats.WAIT.buckets].sum(), values[stats.WAIT.total]),
            "compute_infer": duration(values[stats.BATCH.total], values[stats.RUN_SECONDS]),
            # Triton's tools expect these too. Nothing here is copied to a device, or cached.
            **dict.fromkeys(("compute_input", "compute_output"), duration(values[stats.BATCH.total], 0)),
            **dict.fromkeys(("cache_hit", "cache_miss"), duration(0, 0)),
        },
        "batch_stats": [],
    }
