"""The shapes and types of samples. Their distributions are tested in test_sampling.py."""

from __future__ import annotations

from typing import Any

from mxnet.symbol import Symbol

from tests.recorder.draw import OMIT, Builder, Draw, table

ONE_PARAMETER = "exponential poisson"
TWO_PARAMETERS = "uniform normal gamma negative_binomial generalized_negative_binomial"


def outline(build: Builder) -> Builder:
    """Ones in the shape and type of the first output, which are the same on every run."""
    return lambda g: g.op("_equal", sample := build(g)[0], sample)


def precision(g: Draw) -> Any:
    return g.cycle(OMIT, "float64", "float16")


def from_tensors(count: int) -> Builder:
    def build(g: Draw) -> Symbol:
        shape = g.ns(g.n(1, 2))
        parameters = [g.x(shape, 0.4, 0.9) for _ in range(count)]
        return g(*parameters, shape=g.cycle(OMIT, g.ns(2), (), g.n()), dtype=precision(g))

    return outline(build)


def numpy_style(*names: str, typed: bool = False) -> Builder:
    """Each parameter is an attribute in some cases and an input in others."""

    def build(g: Draw) -> Symbol:
        size, attrs, inputs = g.ns(2), {}, []
        for index, name in enumerate(names):
            as_input = g.k >> index & 1
            attrs[name] = None if as_input else 0.5 + index
            inputs += [g.x(g.thin(size), 0.5 + index, 0.9 + index)] if as_input else []
        return g(*inputs, **attrs, size=g.pick(size, None), dtype=precision(g) if typed else OMIT)

    return outline(build)


_shaped = outline(lambda g: g(shape=g.ns(g.n(1, 3)), dtype=precision(g), ctx=g.maybe("cpu(0)")))
for _name in f"{ONE_PARAMETER} {TWO_PARAMETERS}".split():
    table(f"_random_{_name}", 2, _shaped)
    table(f"_random_{_name}_like", 1, outline(lambda g: g(g.x())), "f64")
table(ONE_PARAMETER, 3, from_tensors(1), prefix="_sample_")
table(TWO_PARAMETERS, 4, from_tensors(2), prefix="_sample_")
table("_random_normal", 1, outline(lambda g: g.x((3, 4)) + g(shape=(0, 4))))
table(
    "_random_randint",
    2,
    outline(lambda g: g(low=-3, high=9, shape=g.ns(2), dtype=g.cycle(OMIT, "int64"))),
)
table("_shuffle", 2, lambda g: g.op("sort", g(g.x(g.ns(g.cycle(1, 3)))), axis=0), "i32")
table(
    "_sample_multinomial",
    6,
    lambda g: g(
        g.feed(g.rng.permuted([[0, 0, 1, 0]] * 3, axis=1)[g.cycle(0, ...)]),
        shape=g.cycle(OMIT, 1, (2, 3), every=2),
        get_prob=g.flag(),
        dtype=g.pick(OMIT, "float32"),
    ),
)
table("uniform uniform_n", 4, numpy_style("low", "high", typed=True), prefix="_npi_")
table("normal normal_n", 4, numpy_style("loc", "scale", typed=True), prefix="_npi_")
table("gumbel logistic", 4, numpy_style("loc", "scale"), prefix="_npi_")
table("_npi_gamma", 4, numpy_style("shape", "scale", typed=True))
table("exponential rayleigh", 2, numpy_style("scale"), prefix="_npi_")
table("weibull pareto powerd", 2, numpy_style("a"), prefix="_npi_")
table(
    "_npi_bernoulli",
    2,
    lambda g: g(g.among((0, 1)), prob=None, logit=None, is_logit=False, dtype=precision(g)),
)
table(
    "_npi_multinomial",
    2,
    lambda g: g(
        g.feed([0, 0, 0]) if g.k else OMIT,
        n=g.n(),
        pvals=OMIT if g.k else (0, 1, 0),
        size=g.cycle(None, g.ns(2)),
    ),
)
table(
    "_npi_choice",
    2,
    outline(lambda g: g(a=20, size=g.ns(2), replace=g.cycle(True, False), weighted=False)),
)
