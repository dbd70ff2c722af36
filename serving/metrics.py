"""Export the server's counts to Prometheus."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sized
from itertools import accumulate
from operator import attrgetter

from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from symserve.serving.models import Models
from symserve.serving.monitor_metrics import family, monitor_metrics

_HISTOGRAMS = {
    "request_duration_seconds": (
        "request_seconds",
        "Time from a request's last byte to its reply.",
    ),
    "queue_duration_seconds": ("queue_seconds", "Time that a request waited for the model."),
    "batch_duration_seconds": ("run_seconds", "Time that the model took for a batch."),
    "batch_size": ("batch_size", "Requests in a batch."),
}


class _Snapshot(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


class ServerMetrics:
    """Every series is made from the present state, so that an unloaded model's are gone."""

    def __init__(self, models: Models, connections: Sized) -> None:
        self._models, self._repository, self._connections = models, models.repository, connections
        self._process = ProcessCollector(registry=None)
        self._features: dict[str, bool] | None = None

    async def snapshot(self, *, with_values: bool) -> Collector:
        """`with_values` adds the statistics of tensors, which say something of requests."""
        if self._features is None:
            self._features = await asyncio.to_thread(_probe)
        features = [((name,), on) for name, on in self._features.items()]
        return _Snapshot(
            [
                *self._requests(),
                *self._load(),
                *self._states(),
                family("feature", "Whether a feature is usable.", ["name"], features),
                *monitor_metrics(self._repository, with_values=with_values),
                *self._process.collect(),
            ]
        )

    def _requests(self) -> Iterator[Metric]:
        by_name = self._models.statistics
        counts = Counter({("", str(code)): n for code, n in self._models.unnamed_refusals.items()})
        for name, versions in by_name.items():
            for each in versions.values():
                counts.update({(name, str(code)): n for code, n in each.requests.items()})
        text = "Inference requests, by HTTP status."
        yield family("requests", text, ["model", "code"], counts.items(), CounterMetricFamily)
        for metric, (attribute, text) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"symserve_{metric}", text, labels=["model"])
            for name, versions in by_name.items():
                parts = list(map(attrgetter(attribute), versions.values()))
                bounds = [*map(floatToGoString, parts[0].bounds), "+Inf"]
                totals = accumulate(map(sum, zip(*(part.counts for part in parts), strict=True)))
                buckets = list(zip(bounds, totals, strict=True))
                histogram.add_metric([name], buckets, sum(part.total for part in parts))
            yield histogram

    def _load(self) -> Iterator[Metric]:
        models, waiting = self._models, Counter[tuple[str, ...]]()
        for model, endpoint in models.endpoints.items():
            waiting[model.name,] += endpoint.waiting
        yield family("queue_depth", "Requests waiting for the model.", ["model"], waiting.items())
        for name, text, value in [
            ("queue_limit", "The most requests that may wait.", models.limits.queue_length),
            ("in_flight_bytes", "Bytes held for requests and replies.", models.budget.used),
            ("in_flight_limit_bytes", "The most bytes that may be held.", models.budget.limit),
            ("connections", "Open connections.", len(self._connections)),
            ("ready", "Whether the server reports itself ready.", models.ready),
        ]:
            yield family(name, text, [], [((), value)])

    def _states(self) -> Iterator[Metric]:
        repository = self._repository
        info = [((m.name, m.version, str(m.session.device)), 1) for m in self._models.endpoints]
        yield family("model_info", "A loaded model.", ["model", "version", "device"], info)
        wanted = [status for status in repository.index() if status.reason != "unloaded"]
        states = [((s.name, s.version, s.state.lower()), 1) for s in wanted]
        yield family("model_state", "A version's state.", ["model", "version", "state"], states)
        names = dict.fromkeys(status.name for status in wanted)
        ready = [((name,), name in repository.models) for name in names]
        yield family("model_ready", "Whether a version of the model is loaded.", ["model"], ready)
        failed = [((name,), repository.failed(name)) for name in names]
        yield family("model_load_failed", "Whether its latest load failed.", ["model"], failed)
        loads = [
            ((name, result), counts[result])
            for name, counts in repository.loads.items()
            for result in ("success", "failure")
        ]
        text = "Attempts to load the model."
        yield family("model_loads", text, ["model", "result"], loads, CounterMetricFamily)


def _probe() -> dict[str, bool]:
    from symserve.features import probe

    return probe()
