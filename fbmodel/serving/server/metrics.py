"""The statistics of all workers, for Prometheus."""

import itertools
import math
from collections.abc import Iterator, Sequence

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from fbmodel.serving import stats

MEDIA_TYPE = CONTENT_TYPE_LATEST

_HISTOGRAMS = {
    "fbmodel_request_seconds": (stats.SECONDS, "Time to answer an inference request, from its last byte."),
    "fbmodel_queue_wait_seconds": (stats.WAIT, "Time from being ready to run to the start of the run."),
    "fbmodel_batch_size": (stats.BATCH, "Requests that one run answered."),
}
_OF_WORKERS = {
    "fbmodel_resident_models": (stats.RESIDENT_MODELS, "Compiled models in the fullest worker."),
    "fbmodel_resident_bytes": (stats.RESIDENT_BYTES, "Budget in use in the fullest worker."),
}


def report(workers: Sequence[stats.WorkerStats]) -> bytes:
    return generate_latest(_Workers(workers))


class _Workers(Collector):
    def __init__(self, workers: Sequence[stats.WorkerStats]) -> None:
        self._totals = stats.combined(workers)

    def collect(self) -> Iterator[Metric]:
        labels = ["model", "protocol", "outcome"]
        requests = CounterMetricFamily("fbmodel_requests", "Inference requests.", labels=labels)
        tokens = CounterMetricFamily("fbmodel_tokens", "Tokens of generations.", labels=["model", "kind"])
        depth = GaugeMetricFamily("fbmodel_queue_depth", "Requests that are waiting.", labels=["model"])
        faults = GaugeMetricFamily(
            "fbmodel_model_faults",
            "Workers that cannot serve a model's file.",
            labels=["model", "state", "cause"],
        )
        for model, values in self._totals.items():
            for key, column in stats.FAULTS.items():
                if values[column]:
                    faults.add_metric([model, *key], values[column])
            for key, column in stats.REQUESTS.items():
                if values[column]:
                    requests.add_metric([model, *key], values[column])
            if values[stats.TOKENS["prompt"]]:
                for kind, column in stats.TOKENS.items():
                    tokens.add_metric([model, kind], values[column])
            if model:
                depth.add_metric([model], values[stats.DEPTH])
        yield from (requests, tokens, depth, faults)
        for name, (histogram, meaning) in _HISTOGRAMS.items():
            yield self._histogram(HistogramMetricFamily(name, meaning, labels=["model"]), histogram)
        for name, (column, meaning) in _OF_WORKERS.items():
            yield GaugeMetricFamily(name, meaning, self._totals[""][column])

    def _histogram(self, family: HistogramMetricFamily, histogram: stats.Histogram) -> Metric:
        bounds = list(map(floatToGoString, [*histogram.bounds, math.inf]))
        for model, values in self._totals.items():
            if (counts := list(itertools.accumulate(values[histogram.buckets])))[-1]:
                family.add_metric([model], list(zip(bounds, counts, strict=True)), values[histogram.total])
        return family
