"""Probability densities and the cross entropy. Each parameter covers a block of the samples."""

import math
from collections.abc import Callable

from symserve.converter.attributes import INT64
from symserve.converter.builder import Builder
from symserve.converter.lowering.casts import FLOAT64, alike
from symserve.converter.lowering.normalization import along
from symserve.converter.lowering.reductions import at_least_1d, total
from symserve.converter.lowering.special_functions import gammaln
from symserve.converter.registry import lowering
from symserve.converter.value import Value


def _uniform(x: Value, low: Value, high: Value) -> Value:
    return (-x.g.Log(high - low)).broadcast_to(*x.shape)  # even outside the interval


def _normal(x: Value, mu: Value, sigma: Value) -> Value:
    z = (x - mu) / sigma
    return -0.5 * z * z - x.g.Log(math.sqrt(2 * math.pi) * sigma)


def _gamma(x: Value, alpha: Value, rate: Value) -> Value:
    """Its second parameter is a rate, although the sampler's is a scale."""
    return alpha * x.g.Log(rate) + (alpha - 1) * x.g.Log(x) - rate * x - gammaln(alpha)


def _exponential(x: Value, rate: Value) -> Value:
    return x.g.Log(rate) - rate * x


def log_poisson(x: Value, rate: Value) -> Value:
    return x * x.g.Log(rate) - gammaln(x + 1) - rate


def _negative_binomial(x: Value, k: Value, p: Value) -> Value:
    ways = gammaln(x + k) - gammaln(x + 1) - gammaln(k)
    return ways + k * x.g.Log(p) + x * x.g.Log(1 - p)


def _generalized_negative_binomial(x: Value, mu: Value, alpha: Value) -> Value:
    return _negative_binomial(x, 1 / alpha, 1 / (mu * alpha + 1))


def _define(name: str, log_density: Callable[..., Value]) -> None:
    @lowering(f"_random_pdf_{name}", f"random_pdf_{name}")
    def density(
        g: Builder, sample: Value, first: Value, *rest: Value, is_log: bool = False
    ) -> Value:
        parameters = [
            along(p.expect(sample.shape[: p.rank], "a parameter"), p.rank - 1, sample.rank)
            for p in alike(first, *rest)
        ]
        result = log_density(*(value.astype(FLOAT64) for value in (sample, *parameters)))
        return (result if is_log else g.Exp(result)).astype(sample.dtype)


_define("uniform", _uniform)
_define("normal", _normal)
_define("gamma", _gamma)
_define("exponential", _exponential)
_define("poisson", log_poisson)
_define("negative_binomial", _negative_binomial)
_define("generalized_negative_binomial", _generalized_negative_binomial)


@lowering("_random_pdf_dirichlet", "random_pdf_dirichlet")
def dirichlet(g: Builder, sample: Value, alpha: Value, *, is_log: bool = False) -> Value:
    blocks, classes = sample.shape[: alpha.rank - 1], sample.shape[-1]
    alpha = alpha.expect([*blocks, classes], "alpha").astype(FLOAT64)
    alpha = alpha.reshape(*blocks, *[1] * (sample.rank - alpha.rank), classes)
    scale = gammaln(total(alpha, [-1])) - total(gammaln(alpha), [-1])
    result = scale + total((alpha - 1) * g.Log(sample.astype(FLOAT64)), [-1])
    return at_least_1d(result if is_log else g.Exp(result)).astype(sample.dtype)


@lowering("softmax_cross_entropy")
def softmax_cross_entropy(g: Builder, data: Value, label: Value) -> Value:
    data = data.expect([None, None], "data")
    label = label.expect(data.shape[:1], "label").astype(INT64)
    scores = g.GatherElements(g.LogSoftmax(data, axis=1), label[:, None], axis=1)
    return -total(g.Max(scores, math.log(1e-8)), [0])
