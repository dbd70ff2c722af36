"""Export the server's counts to Prometheus."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from symserve.runtime.statistics import Histogram
from symserve.serving.endpoint import Endpoint

_HISTOGRAMS: dict[str, tuple[str, Callable[[Endpoint], Histogram]]] = {
    "symserve_request_duration_seconds": (
        "Time from a request's last byte to its reply.",
        lambda endpoint: endpoint.request_seconds,
    ),
    "symserve_queue_duration_seconds": (
        "Time that a request waited for the model.",
        lambda endpoint: endpoint.batcher.statistics.queue_seconds,
    ),
    "symserve_batch_duration_seconds": (
        "Time that the model took for a batch.",
        lambda endpoint: endpoint.batcher.statistics.run_seconds,
    ),
    "symserve_batch_size": (
        "Requests in a batch.",
        lambda endpoint: endpoint.batcher.statistics.batch_size,
    ),
}


class ServerMetrics(Collector):
    def __init__(self, endpoints: Mapping[str, Endpoint]) -> None:
        self._endpoints = endpoints
        #: Counted under an empty name: a label taken from the URL could grow without bound.
        self.unknown_model_requests = 0
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "symserve_requests", "Inference requests, by HTTP status.", labels=["model", "code"]
        )
        depth = GaugeMetricFamily(
            "symserve_queue_depth", "Requests waiting for the model.", labels=["model"]
        )
        for name, endpoint in self._endpoints.items():
            depth.add_metric([name], len(endpoint.batcher.queue))
            for code, count in endpoint.requests.items():
                requests.add_metric([name, str(code)], count)
        if self.unknown_model_requests:
            requests.add_metric(["", "404"], self.unknown_model_requests)
        yield from (requests, depth)
        for metric, (description, histogram_of) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(metric, description, labels=["model"])
            for name, endpoint in self._endpoints.items():
                histogram = histogram_of(endpoint)
                bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
                buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
                family.add_metric([name], buckets, histogram.total)
            yield family
