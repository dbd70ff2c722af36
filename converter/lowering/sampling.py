"""The operators that draw random samples. They follow MXNet's distributions, not its streams."""

from collections.abc import Callable

from symserve.converter.attributes import (
    FLOAT32,
    INT64,
    DType,
    Floats,
    Ints,
    is_on,
    parse_attribute,
)
from symserve.converter.builder import Builder
from symserve.converter.lowering import distributions as draw
from symserve.converter.lowering.casts import FLOAT64, alike
from symserve.converter.lowering.constants import full
from symserve.converter.lowering.counting import tally
from symserve.converter.lowering.normalization import along
from symserve.converter.lowering.ordering import ranked
from symserve.converter.lowering.reductions import at_least_1d
from symserve.converter.registry import lowering, numbered
from symserve.converter.sizes import Shape, product
from symserve.converter.symbol import Node
from symserve.converter.value import Value
from symserve.errors import ConversionError

#: Takes the builder, the shape of the result, and float64 parameters that broadcast to it.
Sampler = Callable[..., Value]

#: As the first of the sizes, it says that the parameters' own axes follow the others.
_PREFIX = -2


def _located(noise: Callable[[Builder, Shape], Value]) -> Sampler:
    return lambda g, shape, loc, scale: loc + scale * noise(g, shape)


def _uniform(g: Builder, shape: Shape, low: Value, high: Value) -> Value:
    return low + (high - low) * draw.uniform(g, shape)


def _gamma(g: Builder, shape: Shape, alpha: Value, scale: Value) -> Value:
    return draw.gamma(g, shape, alpha) * scale


def _negative_binomial(g: Builder, shape: Shape, k: Value, p: Value) -> Value:
    return draw.poisson(g, shape, _gamma(g, shape, k, (1 - p) / p))


def _generalized_negative_binomial(g: Builder, shape: Shape, mu: Value, alpha: Value) -> Value:
    rate = g.Where(g.Equal(alpha, 0), mu, _gamma(g, shape, 1 / alpha, alpha * mu))
    return draw.poisson(g, shape, rate)


def _attribute(g: Builder, node: Node, name: str, default: float | None) -> Value | None:
    number = parse_attribute(node.attrs[name], float | None) if name in node.attrs else default
    return None if number is None else g.tensor(number, FLOAT64)


def _declared_shape(g: Builder, shape: Ints | None) -> Shape:
    """Read as a constant's is: sizes may be left for the consumer to determine."""
    return full(g, value=0, shape=shape).shape


def _define_classic(name: str, sample: Sampler, *aliases: str, **defaults: float) -> None:
    """Register a distribution with its parameters as attributes, or as inputs."""

    def from_attributes(g: Builder, node: Node, shape: Shape) -> Value:
        return sample(g, shape, *(_attribute(g, node, *item) for item in defaults.items()))

    @lowering(f"_random_{name}_like", ignore=defaults)
    def like(g: Builder, data: Value, *, node: Node) -> Value:
        return from_attributes(g, node, data.shape).astype(data.dtype)

    # Early releases used the `_sample_` names for parameters in attributes, so inputs decide.
    names = (f"{prefix}{name}" for prefix in ("_random_", "random_", "_sample_", "sample_"))

    @lowering(*names, *aliases, ignore={"ctx", *defaults})
    def shaped(
        g: Builder,
        *inputs: Value,
        node: Node,
        shape: Ints | None = None,
        dtype: DType | None = None,
    ) -> Value:
        if inputs:
            inputs = tuple(alike(*inputs))
            sizes = (*inputs[0].shape, *(shape or ()))
            parameters = [along(p.astype(FLOAT64), p.rank - 1, len(sizes)) for p in inputs]
            result = sample(g, sizes, *parameters)
        else:
            result = from_attributes(g, node, _declared_shape(g, shape))
        return result.astype(FLOAT32 if dtype is None else dtype)


def _numpy_sample(g: Builder, sample: Sampler, parameters: list[Value], size: Ints | None) -> Value:
    shape = g.broadcast_shape(*(p.shape for p in parameters))
    if size is not None and size[:1] == (_PREFIX,):
        shape = (*size[1:], *shape)
    elif size is not None:
        if g.broadcast_shape(size, shape) != size:
            raise ConversionError(f"its parameters do not broadcast to the size {size}")
        shape = size
    return sample(g, shape, *(p.astype(FLOAT64) for p in parameters))


def _define_numpy(name: str, sample: Sampler, outputs: int, **defaults: float | None) -> None:
    """Register a distribution whose inputs stand in for the attributes that are None."""

    @lowering(f"_npi_{name}", ignore={"ctx", *defaults}, outputs=numbered(outputs))
    def sized(
        g: Builder, *inputs: Value, node: Node, size: Ints | None = None, dtype: DType | None = None
    ) -> Value:
        given = [_attribute(g, node, *item) for item in defaults.items()]
        if given.count(None) != len(inputs):
            raise ConversionError(f"it needs an attribute or an input for each of {[*defaults]}")
        tensors = iter(inputs)
        parameters = [next(tensors) if value is None else value for value in given]
        if name.endswith("_n"):
            size = (_PREFIX, *(size or ()))
        return _numpy_sample(g, sample, parameters, size).astype(
            FLOAT32 if dtype is None else dtype
        )


_define_classic("uniform", _uniform, "uniform", low=0, high=1)
_define_classic("normal", _located(draw.normal), "normal", loc=0, scale=1)
_define_classic("gamma", _gamma, alpha=1, beta=1)
_define_classic("exponential", lambda g, shape, lam: draw.exponential(g, shape) / lam, lam=1)
_define_classic("poisson", draw.poisson, "_npx_scalar_poisson", "_npx_tensor_poisson", lam=1)
_define_classic("negative_binomial", _negative_binomial, "_sample_negbinomial", k=1, p=1)
_define_classic(
    "generalized_negative_binomial",
    _generalized_negative_binomial,
    "_sample_gennegbinomial",
    mu=1,
    alpha=1,
)

_define_numpy("uniform", _uniform, 1, low=None, high=None)
_define_numpy("uniform_n", _uniform, 1, low=None, high=None)
_define_numpy("normal", _located(draw.normal), 2, loc=None, scale=None)
_define_numpy("normal_n", _located(draw.normal), 2, loc=None, scale=None)
_define_numpy("gumbel", _located(draw.gumbel), 2, loc=None, scale=None)
_define_numpy("logistic", _located(draw.logistic), 2, loc=None, scale=None)
_define_numpy("laplace", _located(draw.laplace), 1, loc=None, scale=None)
_define_numpy("gamma", _gamma, 1, shape=None, scale=None)
_define_numpy("exponential", lambda g, size, scale: scale * draw.exponential(g, size), 2, scale=1)
_define_numpy("rayleigh", lambda g, size, scale: scale * draw.rayleigh(g, size), 2, scale=1)
_define_numpy("weibull", lambda g, size, a: g.Pow(draw.exponential(g, size), 1 / a), 2, a=None)
_define_numpy("pareto", lambda g, size, a: g.Exp(draw.exponential(g, size) / a) - 1, 2, a=None)
_define_numpy("powerd", lambda g, size, a: g.Pow(draw.uniform(g, size), 1 / a), 1, a=None)


@lowering("_npi_bernoulli", ignore={"ctx"})
def bernoulli(
    g: Builder,
    odds: Value | None = None,
    *,
    prob: float | None = None,
    logit: float | None = None,
    is_logit: bool,
    size: Ints | None = None,
    dtype: DType = FLOAT32,
) -> Value:
    if (number := logit if is_logit else prob) is not None:
        odds = g.tensor(number, FLOAT64)
    if odds is None:
        raise ConversionError("it needs prob, logit or an input")
    noise = draw.logistic if is_logit else draw.uniform
    return _numpy_sample(g, lambda g, shape, p: noise(g, shape) < p, [odds], size).astype(dtype)


@lowering("_random_randint", "random_randint", "_npi_random_randint", ignore={"ctx"})
def randint(
    g: Builder, *, low: int, high: int, shape: Ints | None = None, dtype: DType | None = None
) -> Value:
    if not 0 < high - low <= 2**53:
        raise ConversionError("high must exceed low, by 2**53 at most")
    result = draw.integers(g, _declared_shape(g, shape), high - low) + low
    return result.astype("int32" if dtype is None else dtype)


@lowering("_shuffle", "shuffle", "_npi_shuffle")
def shuffle(g: Builder, data: Value) -> Value:
    return g.Gather(data, draw.permutation(g, data.shape[0]))


@lowering(
    *("_sample_multinomial", "sample_multinomial"),
    *("_sample_categorical", "sample_categorical", "_npx__random_categorical"),
    outputs=lambda node: numbered(1 + is_on(node.attrs.get("get_prob"))),
)
def categorical(
    g: Builder, data: Value, *, shape: Ints = (), get_prob: bool = False, dtype: DType | None = None
) -> list[Value]:
    classes = draw.categorical(data, product(shape))
    results = [classes.astype("int32" if dtype is None else dtype)]
    if get_prob:
        results.append(g.Log(g.GatherElements(data, classes, axis=-1)))
    return [at_least_1d(result.reshape(*data.shape[:-1], *shape)) for result in results]


@lowering("_npi_multinomial")
def multinomial(
    g: Builder,
    data: Value | None = None,
    *,
    n: int,
    pvals: Floats | None = None,
    size: Ints | None = None,
) -> Value:
    if pvals is not None:
        data = g.tensor(pvals, FLOAT64)
    if data is None:
        raise ConversionError("it needs pvals or an input")
    (classes,), size = data.shape, size or ()
    open_ended = g.concat([data[:-1], g.tensor([1], data.dtype)], 0)  # the last takes what is left
    drawn = draw.categorical(open_ended, product(size) * n).reshape(*size, n)
    return tally(drawn, classes, g.tensor(1, INT64))


@lowering("_npi_choice", ignore={"ctx"})
def choice(
    g: Builder,
    *inputs: Value,
    a: int | None,
    size: Ints | None,
    replace: bool = True,
    weighted: bool = False,
) -> Value:
    """Indices into the population, of which a separate operator takes the elements."""
    population, size = inputs[0].size if a is None else a, size or ()
    weights = inputs[-1].expect([population], "the probabilities") if weighted else None
    if replace and weights is None:
        return draw.integers(g, size, population)
    if replace and weights is not None:
        return draw.categorical(weights, product(size)).reshape(*size)
    # The largest log probabilities, each with Gumbel noise, are a sample without replacement.
    keys = draw.gumbel(g, (population,))
    if weights is not None:
        keys += g.Log(weights.astype(FLOAT64))
    return ranked(keys, 0, product(size), ascending=False)[1].reshape(*size)
