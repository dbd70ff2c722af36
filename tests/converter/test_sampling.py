"""Samplers against their textbook distributions. Shapes and types are among the recorded cases.

Every bound is one that a correct sampler exceeds less than once in a billion runs.
"""

import itertools
import json
import math
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import symserve
from tests.checkpoints import Sketch

COUNT = 40_000
#: By the Dvoretzky-Kiefer-Wolfowitz inequality, which holds for discrete distributions too.
KS_BOUND = math.sqrt(math.log(2 / 1e-10) / (2 * COUNT))


def session_of(symbol, **inputs):
    model = symserve.convert(
        symbol,
        shapes={name: (None, *array.shape[1:]) for name, array in inputs.items()},
        dtypes={name: array.dtype for name, array in inputs.items()},
    )
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )


@pytest.fixture
def sample(tmp_path):
    def sample(op, *arrays, outputs=1, **attrs):
        inputs = {f"data{i}": np.float32(array) for i, array in enumerate(arrays)}
        sketch = Sketch()
        node = sketch.add(op, *map(sketch.variable, inputs), **attrs)
        symbol = sketch.save(tmp_path)
        graph = json.loads(symbol.read_text()) | {"heads": [[node, i, 0] for i in range(outputs)]}
        symbol.write_text(json.dumps(graph))
        results = session_of(symbol, **inputs).run(None, inputs)
        return results if outputs > 1 else results[0]

    return sample


def normal(mean, deviation):
    return np.vectorize(lambda x: math.erfc((mean - x) / deviation / math.sqrt(2)) / 2)


def gamma(alpha, scale):
    def cdf(x):
        z, terms = x[:, None] / scale, alpha + np.arange(400)
        return np.exp(terms * np.log(z) - z - [math.lgamma(t + 1) for t in terms]).sum(1)

    return cdf


def discrete(log_mass, start=0):
    def cdf(x):
        assert (x == np.floor(x)).all()
        assert x.min() >= start
        masses = np.exp([log_mass(k) for k in range(start, int(x.max()) + 1)])
        return masses.cumsum()[x.astype(int) - start]

    return cdf


def poisson(rate):
    return discrete(lambda k: k * math.log(rate) - rate - math.lgamma(k + 1))


def negative_binomial(r, p):
    def log_mass(k):
        ways = math.lgamma(k + r) - math.lgamma(k + 1) - math.lgamma(r)
        return ways + r * math.log(p) + k * math.log(1 - p)

    return discrete(log_mass)


def among(*masses, start=0):
    return discrete(lambda k: math.log(masses[k - start] or 1e-300), start)


def assert_follows(samples, cdf):
    """The Kolmogorov-Smirnov distance, taken at a few hundred of the values drawn."""
    assert samples.size == COUNT
    ordered = np.sort(samples, axis=None).astype(float)
    points = np.unique(ordered[np.linspace(0, COUNT - 1, 300, dtype=int)])
    share = np.searchsorted(ordered, points, side="right") / COUNT
    assert np.abs(share - cdf(points)).max() < KS_BOUND


def assert_uncorrelated(draws):
    for a, b in itertools.combinations(draws, 2):
        assert abs(np.corrcoef(a, b)[0, 1]) < 7 / math.sqrt(COUNT)


#: Name, parameters, distribution function, mean and variance.
CLASSIC = [
    ("uniform", {"low": -1, "high": 3}, lambda x: (x + 1) / 4, 1, 4 / 3),
    ("normal", {"loc": 2, "scale": 3}, normal(2, 3), 2, 9),
    ("exponential", {"lam": 4}, gamma(1, 1 / 4), 1 / 4, 1 / 16),
    *(("gamma", {"alpha": a, "beta": 2}, gamma(a, 2), 2 * a, 4 * a) for a in (0.4, 1, 2.5, 80)),
    *(("poisson", {"lam": n}, poisson(n), n, n) for n in (0.3, 4, 9.9, 10, 37, 5000)),
    ("negative_binomial", {"k": 5, "p": 0.3}, negative_binomial(5, 0.3), 35 / 3, 350 / 9),
    ("generalized_negative_binomial", {"mu": 6, "alpha": 0.5}, negative_binomial(2, 0.25), 6, 24),
    ("generalized_negative_binomial", {"mu": 6, "alpha": 0}, poisson(6), 6, 6),
]
NUMPY = [
    ("uniform", {"low": -1, "high": 3}, lambda x: (x + 1) / 4),
    ("normal", {"loc": 2, "scale": 3}, normal(2, 3)),
    ("gamma", {"shape": 3, "scale": 2}, gamma(3, 2)),
    ("gumbel", {"loc": 1, "scale": 2}, lambda x: np.exp(-np.exp((1 - x) / 2))),
    ("logistic", {"loc": 1, "scale": 2}, lambda x: 1 / (1 + np.exp((1 - x) / 2))),
    ("laplace", {"loc": 0, "scale": 2}, lambda x: (1 + np.sign(x) * -np.expm1(-abs(x) / 2)) / 2),
    ("exponential", {"scale": 4}, gamma(1, 4)),
    ("rayleigh", {"scale": 2}, lambda x: 1 - np.exp(-x * x / 8)),
    ("weibull", {"a": 3}, lambda x: 1 - np.exp(-(x**3))),
    ("pareto", {"a": 3}, lambda x: 1 - (1 + x) ** -3),
    ("powerd", {"a": 3}, lambda x: x**3),
]


@pytest.mark.parametrize("form", ["attributes", "like", "tensors"])
@pytest.mark.parametrize(("name", "parameters", "cdf", "mean", "variance"), CLASSIC)
def test_classic_distributions(sample, form, name, parameters, cdf, mean, variance):
    if form == "attributes":
        draws = sample(f"_random_{name}", shape=(COUNT,), **parameters)
    elif form == "like":
        draws = sample(f"_random_{name}_like", np.zeros(COUNT), **parameters)
    else:
        rows = ([0.5, value] for value in parameters.values())
        draws = sample(f"_sample_{name}", *rows, shape=(COUNT,))[1]
    assert_follows(draws, cdf)
    assert abs(draws.mean(dtype=float) - mean) < 7 * math.sqrt(variance / COUNT)
    assert draws.var(dtype=float) == pytest.approx(variance, rel=0.2)


@pytest.mark.parametrize(("name", "parameters", "cdf"), NUMPY)
def test_numpy_distributions(sample, name, parameters, cdf):
    assert_follows(sample(f"_npi_{name}", size=(COUNT,), **parameters), cdf)
    for key, value in parameters.items():
        assert_follows(sample(f"_npi_{name}", [value] * COUNT, **parameters | {key: None}), cdf)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "cdf"),
    [
        ("_random_randint", [], {"low": -2, "high": 2}, among(*[0.25] * 4, start=-2)),
        ("_sample_normal", [], {"loc": 2, "scale": 3}, normal(2, 3)),  # as MXNet 0.9 spells it
        ("_sample_multinomial", [[0.2, 0, 0.5, 0.3, 0]], {}, among(0.2, 0, 0.5, 0.3)),
        ("_npi_bernoulli", [], {"prob": 0.3, "is_logit": False}, among(0.7, 0.3)),
        ("_npi_bernoulli", [], {"logit": math.log(3), "is_logit": True}, among(0.25, 0.75)),
        ("_npi_choice", [], {"a": 4}, among(*[0.25] * 4)),
        ("_npi_choice", [[0.1, 0.9]], {"a": 2, "weighted": True}, among(0.1, 0.9)),
    ],
)
def test_other_distributions(sample, op, inputs, attrs, cdf):
    size = {"size" if op.startswith("_npi") else "shape": (COUNT,)}
    assert_follows(sample(op, *inputs, **attrs, **size), cdf)


def test_multinomial_gives_the_log_probability_of_each_class_drawn(sample):
    rows = np.random.default_rng(0).dirichlet([1] * 7, 5)
    classes, logs = sample("_sample_multinomial", rows, shape=(9,), get_prob=True, outputs=2)
    np.testing.assert_allclose(logs, np.log(np.take_along_axis(rows, classes, 1)), rtol=1e-4)


def test_numpy_multinomial_counts_are_binomial(sample):
    counts = sample("_npi_multinomial", n=3, pvals=(0.5, 0.2, 0), size=(COUNT,))
    assert (counts.sum(1) == 3).all()
    for column, p in zip(counts.T, (0.5, 0.2, 0.3), strict=True):
        assert_follows(
            column, among(*(math.comb(3, k) * p**k * (1 - p) ** (3 - k) for k in range(4)))
        )


def test_choice_without_replacement_takes_each_possible_element_once(sample):
    weights = np.arange(100) % 2 / 50
    chosen = sample("_npi_choice", weights, a=100, size=(50,), replace=False, weighted=True)
    assert sorted(chosen) == list(range(1, 100, 2)) != list(chosen)


def test_shuffle_moves_whole_rows(sample):
    rows = np.arange(2 * COUNT).reshape(COUNT, 2)
    shuffled = sample("_shuffle", rows)
    np.testing.assert_array_equal(shuffled[shuffled[:, 0].argsort()], rows)
    assert_uncorrelated([rows[:, 0], shuffled[:, 0]])


@pytest.mark.parametrize("op", ["_sample_gamma", "_sample_negative_binomial"])
def test_invalid_parameters_end_the_run(sample, op):
    assert sample(op, [math.nan, -5, 0, math.inf], [0.5] * 4).shape == (4,)


@pytest.mark.parametrize(
    "op", ["_random_uniform", "_random_normal", "_random_gamma", "_random_poisson"]
)
def test_identical_nodes_and_successive_runs_draw_apart(tmp_path, op):
    """Such nodes have no inputs, so an optimizer might merge them or take them for constants."""
    sketch = Sketch()
    twins = [sketch.add(op, name="twin", shape=(COUNT,)) for _ in range(3)]
    session = session_of(sketch.save(tmp_path, *twins))
    assert_uncorrelated([*session.run(None, {}), *session.run(None, {})])


def test_replicas_draw_apart(tmp_path):
    sketch = Sketch()
    sketch.add("_random_gamma", shape=(8,))
    onnx.save(symserve.convert(sketch.save(tmp_path)), tmp_path / "model.onnx")
    script = (
        "import sys, onnxruntime as ort\n"
        "print(ort.InferenceSession(sys.argv[1], providers=['CPUExecutionProvider']).run(None, {}))"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.onnx"]
    assert subprocess.check_output(command) != subprocess.check_output(command)
