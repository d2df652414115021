"""Prometheus metrics. Workers write them to files in one folder, so any worker can report for all."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

REQUESTS = Counter("fbmodel_requests", "Inference requests.", ["model", "protocol", "outcome"], registry=None)
SECONDS = Histogram(
    "fbmodel_request_seconds",
    "Time to answer an inference request, from its last byte.",
    ["model"],
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
    registry=None,
)
RESIDENT_MODELS = Gauge(
    "fbmodel_resident_models",
    "Compiled models in the fullest worker.",
    multiprocess_mode="livemax",
    registry=None,
)
RESIDENT_BYTES = Gauge(
    "fbmodel_resident_bytes",
    "Budget in use in the fullest worker.",
    multiprocess_mode="livemax",
    registry=None,
)


def report() -> bytes:
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)


def forget_worker(pid: int | None) -> None:
    multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
