"""Export what the samplers have found to Prometheus."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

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


def monitor_metrics(repository: Repository, *, with_values: bool) -> Iterator[Metric]:
    """Of each model, the version that answers by default."""
    samplers = {name: s for name in repository.models if (s := repository.find(name).sampler)}
    for metric, (text, count_of) in _COUNTS.items():
        counts = [((name,), count_of(sampler)) for name, sampler in samplers.items()]
        yield family(metric, text, ["model"], counts, CounterMetricFamily)
    found = {name: s.findings for name, s in samplers.items() if s.findings.samples}
    ages = [((name,), time.time() - findings.sampled_at) for name, findings in found.items()]
    yield family("monitor_sample_age_seconds", "Time since the last sample.", ["model"], ages)
    for metric, (kind, text, values_of) in _BY_TENSOR.items():
        values = [((name, t), v) for name, f in found.items() for t, v in values_of(f).items()]
        yield family(metric, text, ["model", "tensor"], values, kind)
    if with_values:
        yield from _statistics(found)


def family(
    name: str,
    text: str,
    labels: list[str],
    samples: Iterable[tuple[tuple[str, ...], float]],
    kind: _Family = GaugeMetricFamily,
) -> Metric:
    made = kind(f"symserve_{name}", text, labels=labels)
    for values, value in samples:
        made.add_metric(values, value)
    return made


def _statistics(found: Mapping[str, Findings]) -> Iterator[Metric]:
    described = {name: f"{text} of the finite values." for name, text in BUILT_IN.items()}
    described |= {name: (each.__doc__ or name).strip() for name, each in REGISTERED.items()}
    for statistic, text in described.items():
        values = (
            ((model, tensor), statistics[statistic])
            for model, findings in found.items()
            for tensor, statistics in findings.statistics.items()
            if statistic in statistics
        )
        yield family(f"tensor_{statistic}", text, ["model", "tensor"], values)
