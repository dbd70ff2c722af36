"""Draw from probability distributions, in float64. All of them derive from `uniform`."""

import math
import zlib
from collections.abc import Callable

import onnx_ir as ir

from symserve.converter.attributes import BOOL, INT64
from symserve.converter.builder import Builder
from symserve.converter.control import Step, loop
from symserve.converter.lowering.arithmetic import any_of
from symserve.converter.lowering.casts import FLOAT64
from symserve.converter.lowering.densities import log_poisson
from symserve.converter.lowering.ordering import ranked, search_sorted
from symserve.converter.sizes import Dim, Shape
from symserve.converter.value import Value

#: No loop here needs as many turns, unless its parameters are invalid.
_MOST_TURNS = 100
#: Poisson rates from this one up are drawn by rejection, and lower ones by counting.
_HIGH_RATE = 10


def uniform(g: Builder, shape: Shape) -> Value:
    """On [0, 1), independent of every other draw.

    onnxruntime seeds a node by its index, which repeats from subgraph to subgraph, while a seed in
    the file would repeat from process to process. The sum of both streams, modulo 1, does neither.
    """

    def stream(seed: float | None) -> Value:
        double = int(ir.DataType.DOUBLE)
        if shape and all(isinstance(size, int) for size in shape):
            return g.multi("RandomUniform", 1, shape=shape, dtype=double, seed=seed)[0]
        return g.RandomUniformLike(g.full(shape, 0, "float32"), dtype=double, seed=seed)

    own_seed = zlib.crc32(g.unique(f"{g.layer}/draw").encode()) >> 8  # exact as a float32
    both = stream(float(own_seed)) + stream(None)
    return both - g.Floor(both)


def exponential(g: Builder, shape: Shape) -> Value:
    return -g.Log(1 - uniform(g, shape))


def rayleigh(g: Builder, shape: Shape) -> Value:
    return g.Sqrt(2 * exponential(g, shape))


def normal(g: Builder, shape: Shape) -> Value:
    """By the Box-Muller transform."""
    return rayleigh(g, shape) * g.Cos(2 * math.pi * uniform(g, shape))


def gumbel(g: Builder, shape: Shape) -> Value:
    return -g.Log(exponential(g, shape))


def logistic(g: Builder, shape: Shape) -> Value:
    u = uniform(g, shape)
    return g.Log(u / (1 - u))


def laplace(g: Builder, shape: Shape) -> Value:
    return exponential(g, shape) - exponential(g, shape)


def integers(g: Builder, shape: Shape, count: Dim) -> Value:
    """From 0 to `count - 1`, as int64."""
    return (uniform(g, shape) * g.tensor(count, FLOAT64)).astype(INT64)


def permutation(g: Builder, size: Dim) -> Value:
    return ranked(uniform(g, (size,)), 0)[1]


def categorical(probabilities: Value, draws: Dim) -> Value:
    """Class numbers, with `draws` of them in place of the last axis."""
    g = probabilities.g
    edges = g.CumSum(probabilities.astype(FLOAT64), -1)
    reach = g.Min(edges[..., -1:], 1)  # rounding may leave the sum just short of 1
    points = uniform(g, (*edges.shape[:-1], draws)) * reach
    return g.Min(search_sorted(edges, points), edges.shape[-1] - 1)


def gamma(g: Builder, shape: Shape, alpha: Value) -> Value:
    """By Marsaglia and Tsang's method, which reaches an alpha below 1 from alpha + 1."""
    small = alpha < 1
    d = g.Where(small, alpha + 1, alpha) - 1 / 3

    def propose() -> tuple[Value, Value]:
        z = normal(g, shape)
        root = 1 + z / g.Sqrt(9 * d)
        v = root * root * root
        too_far = -exponential(g, shape) >= z * z / 2 + d * (1 - v + g.Log(v))
        return d * v, (v <= 0) | too_far

    shrink = g.Where(small, g.Pow(uniform(g, shape), 1 / alpha), 1)
    return _until_accepted(g, shape, propose) * shrink


def poisson(g: Builder, shape: Shape, rate: Value) -> Value:
    low = _poisson_by_counting(g, shape, g.Min(rate, _HIGH_RATE))
    high = _poisson_by_rejection(g, shape, g.Max(rate, _HIGH_RATE))
    return g.Where(rate < _HIGH_RATE, low, high)


def _poisson_by_counting(g: Builder, shape: Shape, rate: Value) -> Value:
    """Spend one uniform draw on the probabilities of 0, 1, 2... until it runs out."""

    def spend(turn: Value, states: list[Value]) -> Step:
        events, rest, probability = states
        rest = rest - probability
        more = rest >= 0
        following = probability * rate / (turn + 1).astype(FLOAT64)
        return Step([events + more.astype(FLOAT64), rest, following], proceed=any_of(more))

    start = [g.full(shape, 0, FLOAT64), uniform(g, shape), g.Exp(-rate)]
    (events, _, _), _ = loop(g, _MOST_TURNS, spend, start)
    return events


def _poisson_by_rejection(g: Builder, shape: Shape, rate: Value) -> Value:
    """By Hörmann's transformed rejection (PTRS), without its shortcuts."""
    b = 0.931 + 2.53 * g.Sqrt(rate)
    a = 0.02483 * b - 0.059
    height = 1.1239 + 1.1328 / (b - 3.4)

    def propose() -> tuple[Value, Value]:
        u = uniform(g, shape) - 0.5
        margin = 0.5 - g.Abs(u)
        k = g.Floor((2 * a / margin + b) * u + rate + 0.43)
        level = uniform(g, shape) * height / (a / (margin * margin) + b)
        return k, (k < 0) | (g.Log(level) > log_poisson(k, rate))

    return _until_accepted(g, shape, propose)


def _until_accepted(g: Builder, shape: Shape, propose: Callable[[], tuple[Value, Value]]) -> Value:
    """The first candidate for each element that is not rejected. `propose` returns both."""

    def attempt(_turn: Value, states: list[Value]) -> Step:
        kept, pending = states
        candidate, rejected = propose()
        left = pending & rejected
        return Step([g.Where(pending, candidate, kept), left], proceed=any_of(left))

    start = [g.full(shape, 0, FLOAT64), g.full(shape, 1, BOOL)]
    (kept, _), _ = loop(g, _MOST_TURNS, attempt, start)
    return kept
