"""Export what the samplers have found to Prometheus."""

import time
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from symserve.runtime.monitoring.sampler import Findings, Sampler
from symserve.runtime.monitoring.summary import BUILT_IN, REGISTERED
from symserve.runtime.repository import Repository

_Family = type[CounterMetricFamily | GaugeMetricFamily]

_COUNTS: dict[str, tuple[str, Callable[[Sampler], float]]] = {
    "monitor_samples": ("Batches that were looked into.", lambda s: s.findings.samples),
    "monitor_missed_samples": (
        "Samples that were too many or large, or failed.",
        lambda s: s.missed,
    ),
    "monitor_seconds": ("Time that sampling took.", lambda s: s.seconds),
    "nonfinite_batches": (
        "Batches with NaN or infinity in a reply.",
        lambda s: s.nonfinite_batches,
    ),
}
_BY_TENSOR: dict[str, tuple[_Family, str, Callable[[Findings], Mapping[str, float]]]] = {
    "tensor_nonfinite": (
        CounterMetricFamily,
        "NaN and infinite values in the samples.",
        lambda findings: findings.nonfinite,
    ),
    "tensor_drift": (
        GaugeMetricFamily,
        "Distance of the recent samples from the baseline, in standard deviations.",
        lambda findings: findings.drift,
    ),
    "first_nonfinite_timestamp_seconds": (
        GaugeMetricFamily,
        "When a NaN or an infinity last began at this tensor.",
        lambda findings: findings.faults,
    ),
}


class MonitorMetrics(Collector):
    """Of each model, the version that answers by default."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    def collect(self) -> Iterator[Metric]:
        samplers = {
            name: sampler
            for name in self._repository.models
            if (sampler := self._repository.find(name).sampler)
        }
        for metric, (description, count_of) in _COUNTS.items():
            counts = CounterMetricFamily(f"symserve_{metric}", description, labels=["model"])
            for name, sampler in samplers.items():
                counts.add_metric([name], count_of(sampler))
            yield counts
        found = {name: s.findings for name, s in samplers.items() if s.findings.samples}
        age = GaugeMetricFamily(
            "symserve_monitor_sample_age_seconds", "Time since the last sample.", labels=["model"]
        )
        for name, findings in found.items():
            age.add_metric([name], time.time() - findings.sampled_at)
        yield age
        for metric, (kind, description, values_of) in _BY_TENSOR.items():
            yield _by_tensor(kind, metric, description, {n: values_of(f) for n, f in found.items()})
        described = {name: f"{text} of the finite values." for name, text in BUILT_IN.items()}
        described |= {name: (each.__doc__ or name).strip() for name, each in REGISTERED.items()}
        for statistic, description in described.items():
            values = {
                name: {t: each[statistic] for t, each in f.statistics.items() if statistic in each}
                for name, f in found.items()
            }
            yield _by_tensor(GaugeMetricFamily, f"tensor_{statistic}", description, values)


def _by_tensor(
    kind: _Family, metric: str, description: str, values: Mapping[str, Mapping[str, float]]
) -> Metric:
    family = kind(f"symserve_{metric}", description, labels=["model", "tensor"])
    for model, tensors in values.items():
        for tensor, value in tensors.items():
            family.add_metric([model, tensor], value)
    return family
