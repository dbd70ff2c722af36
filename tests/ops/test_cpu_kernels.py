"""The CPU provider against onnxruntime's own kernels, and against NumPy in float64."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import symserve
from symserve import features
from symserve.ops.cpu import schedule, selectors, winograd
from tests.ops import random_networks
from tests.ops.random_networks import Sketch, needs_kernels

pytestmark = needs_kernels
SEEDS = range(int(os.environ.get("SYMSERVE_SEEDS", 12)))


@pytest.fixture(autouse=True)
def take_everything(monkeypatch):
    for selector in (selectors.Convolutions, selectors.Chains):
        monkeypatch.setattr(selector, "pays", lambda self, nodes: True)
    for module in (selectors, winograd):
        monkeypatch.setattr(module, "winograd_saving", lambda *sizes: 1)


def plain(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return session.run(None, inputs)


def ours(model, threads=1):
    session = symserve.Session(model, threads=threads)
    assert session.claims
    return session


def assert_agree(session, model, inputs):
    for actual, expected in zip(session.run(inputs).values(), plain(model, inputs), strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * scale, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_regions(seed, monkeypatch):
    if seed % 4 == 3:  # as on a processor with AVX2 alone
        has = features.is_enabled
        monkeypatch.setattr(features, "is_enabled", lambda name: name != "CPU_AVX512" and has(name))
    model, inputs = random_networks.images(seed)
    assert_agree(ours(model, threads=1 + seed % 3), model, inputs)


@pytest.mark.parametrize("seed", [*SEEDS, *(-1 - seed for seed in SEEDS)])
def test_random_chains(seed):
    model, inputs = random_networks.chain(seed % 10**6)
    assert_agree(ours(model), model, inputs)


def residual(shape, seed=0):
    s = Sketch(seed)
    x = s.input(shape)
    inner = s.conv(s.conv(x, 64, pads=[1] * 4), shape[1], pads=[1] * 4)
    return s.model([s.add("Add", [inner, x])]), s.inputs


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_one_session_takes_any_size(threads, monkeypatch):
    monkeypatch.setattr(schedule, "PASS_FLOATS", 1 << 18)
    model, _ = residual((1, 192, 1, 1))
    session, rng = ours(model, threads), np.random.default_rng(0)
    for images, *sides in [(1, 1, 1), (7, 14, 14), (0, 8, 8), (2, 3, 61), (1, 45, 47), (33, 2, 2)]:
        assert_agree(session, model, {"in0": rng.random((images, 192, *sides), "f4")})


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_reaches_just_what_it_should(value):
    s = Sketch(0)
    model = s.model([s.conv(s.input((2, 64, 16, 16)), 64, pads=[1] * 4)])
    s.inputs["in0"][1, 5, 6, 9] = value
    session = ours(model)
    (result,) = session.run(s.inputs).values()
    assert np.count_nonzero(~np.isfinite(result)) == 64 * 3 * 3
    assert_agree(session, model, s.inputs)


def test_values_near_the_largest_float_do_not_overflow():
    s = Sketch(0)
    model = s.model([s.conv(s.input((1, 64, 16, 16)), 64, pads=[1] * 4)])
    assert_agree(ours(model), model, {"in0": s.inputs["in0"] * np.float32(3e37)})


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("Tanh", np.tanh),
        ("Relu", lambda x: np.maximum(x, 0)),
        ("LeakyRelu", lambda x: np.where(x < 0, 0.01 * x, x)),
        ("HardSigmoid", lambda x: np.clip(0.2 * x + 0.5, 0, 1)),
    ],
)
def test_functions_over_the_whole_range(op, expected):
    s = Sketch(0)
    model = s.model([s.add(op, [s.input((1,))])])
    magnitudes = np.geomspace(1e-30, 3e38, 20_001)
    x = np.array([*magnitudes, *-magnitudes, 0, np.nan, np.inf, -np.inf], "f4")
    with np.errstate(all="ignore"):
        wanted = expected(x.astype(float))
    (actual,) = ours(model).run({"in0": x}).values()
    np.testing.assert_allclose(actual, wanted, 1e-6, 1e-7 if op == "HardSigmoid" else 1e-37)


@pytest.mark.parametrize("op", ["Max", "Min"])
def test_a_nan_on_either_side_wins(op):
    s = Sketch(0)
    model = s.model([s.add(op, [s.input((2,)), s.input((2,))])])
    (result,) = ours(model).run({"in0": [np.nan, 1], "in1": [1, np.nan]}).values()
    assert np.isnan(result).all()


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_rounding_up_and_same_padding(op):
    s = Sketch(0)
    x = s.conv(s.input((1, 16, 8, 8)), 16, auto_pad="SAME_UPPER")
    x = s.conv(x, 16, (4, 3), auto_pad="SAME_UPPER", strides=[2, 1])
    window = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1}
    model = s.model([s.add(op, [x], **window)])
    session = ours(model)
    for side in range(3, 12):
        assert_agree(session, model, {"in0": s.rng.random((1, 16, side, side), "f4")})


@pytest.mark.parametrize("pads", [[6] * 4, [12, 0, 0, 12], [0, 12, 12, 0], [30, 30, 0, 0]])
def test_windows_that_lie_mostly_in_the_padding(pads):
    s = Sketch(0)
    x = s.conv(s.input((2, 16, 3, 3)), 128, pads=[1] * 4)
    model = s.model([s.conv(x, 128, dilations=[6, 6], strides=[2, 1], pads=pads)])
    session = ours(model)
    for side in (1, 3, 7, 13):
        assert_agree(session, model, {"in0": s.rng.random((2, 16, side, side), "f4")})


def test_inputs_that_do_not_suit_are_refused():
    s = Sketch(0)
    x = s.conv(s.input((1, 16, 8, 8)), 16)
    session = ours(s.model([s.add("Add", [x, s.input((1, 16, 6, 6))])]))
    with pytest.raises(symserve.InputError, match="too small for a window"):
        session.run(s.inputs | {"in0": np.ones((1, 16, 2, 8))})
    with pytest.raises(symserve.InputError, match="do not broadcast"):
        session.run(s.inputs | {"in1": np.ones((1, 16, 5, 6))})


def test_runs_at_once_do_not_share_memory():
    model, _ = residual((1, 64, 1, 1))
    session, rng = ours(model, threads=2), np.random.default_rng(0)
    inputs = [{"in0": rng.random((1, 64, side, 9), "f4")} for side in range(1, 200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(session.run, inputs))
    for given, together in zip(inputs, results, strict=True):
        np.testing.assert_equal(together, session.run(given))
