"""Statistics taken inside a graph, and the search for the layer that made a NaN."""

import math
import sys
from fractions import Fraction
from functools import cache
from unittest.mock import patch

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import symserve
from symserve.runtime.monitoring import summary
from symserve.runtime.monitoring.probe import Probe
from symserve.runtime.monitoring.summary import REGISTERED
from symserve.runtime.monitoring.tapping import Twin
from tests.support import DIGITS, model

NAN, INF = math.nan, math.inf
KINDS = {"float": "f4", "double": "f8"} | {
    name: name for name in ("float16", "bool", "int8", "uint8", "int32", "int64", "uint64")
}


def probe_of(source, pattern=None, most=sys.maxsize):
    session = symserve.Session(source, threads=1)
    return Probe("test", session, Twin(session), pattern, most)


@cache
def copying(kind, opset=21):
    text = f"({kind}[A, B] x) => ({kind}[A, B] y) {{ inner = Identity(x) y = Identity(inner) }}"
    return probe_of(model(text, opset))


def exact_statistics(array):
    values = [Fraction(value) for value in array.ravel().tolist() if math.isfinite(value)]
    if not values:
        return {}
    peak = max(map(abs, values)) or 1
    return {
        "rms": math.sqrt(sum((value / peak) ** 2 for value in values) / len(values)) * float(peak),
        "mean": float(sum(values) / len(values)),
        "mean_abs": float(sum(map(abs, values)) / len(values)),
        "min": float(min(values)),
        "max": float(max(values)),
        "zero_ratio": values.count(0) / len(values),
    }


def assert_exact(probe, array):
    reading, expected = probe.read({"x": array}), exact_statistics(array)
    for name in ("x", "inner"):  # one is reduced by NumPy, the other in the graph
        found = reading.statistics[name]
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            slack = expected["mean_abs"] * 1e-6 if key == "mean" else 0
            assert found[key] == pytest.approx(value, rel=1e-6, abs=slack + 1e-320), key
        assert reading.totals[name].nonfinite == np.count_nonzero(~np.isfinite(array))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(data=st.data())
def test_statistics_of_any_values(kind, data):
    shapes = arrays.array_shapes(min_dims=2, max_dims=2, min_side=0, max_side=7)
    with patch.object(summary, "_PART_SIZE", 5):
        assert_exact(copying(kind), data.draw(arrays.arrays(KINDS[kind], shapes)))


@pytest.mark.parametrize("opset", [7, 9, 11, 12, 13, 17, 18, 23])
@pytest.mark.parametrize("kind", ["float", "double"])
def test_every_opset(opset, kind):
    for values in ([[3e38, -3e38, 0, NAN, INF]], [[]], [[NAN]]):
        assert_exact(copying(kind, opset), np.array(values, KINDS[kind]))


def test_a_large_tensor_is_summed_without_loss():
    found = copying("float").read({"x": np.full((1, 1 << 22), 0.1, "f4")}).statistics["inner"]
    assert (found["rms"], found["mean"]) == pytest.approx((0.1, 0.1), rel=1e-7)


@pytest.mark.parametrize("dtype", ["float16", "float", "double"])
def test_one_nan_is_found_wherever_it_is(dtype):
    text = f"({dtype}[N] x) => (int64[1] y) {{ root = Sqrt(x) y = ArgMax(root) }}"
    probe = probe_of(model(text), pattern="none")
    for position in range(67):
        x = np.ones(67, KINDS[dtype])
        assert probe.read({"x": x}).faulty is None
        x[position] = -1
        assert probe.read({"x": x}).faulty == "root"


MASKED = "zero = Sub(x, x) mask = Log(zero)"
BRANCH = "g () => (float[N] out) { out = Neg(root) }"


@pytest.mark.parametrize(
    ("body", "x", "faulty"),
    [
        ("a = Neg(x) b = Log(a) y = Neg(b)", [1], "b"),
        ("a = Neg(x) b = Log(a) y = Neg(b)", [-1], None),
        ("a = Neg(x) y = Neg(a)", [1, NAN], "x"),
        ("a = Exp(x) b = Sub(a, a) y = Neg(b)", [100], "a"),
        ("y = Neg(b) b = Neg(a) a = Sqrt(x)", [-1], "a"),
        (f"{MASKED} y = Exp(mask)", [1], None),
        (f"{MASKED} root = Sqrt(x) y = Add(mask, root)", [-1], "root"),
        ("root = Sqrt(x) bad = IsNaN(root) y = Where(bad, x, root)", [-1], None),
        ("bad = Constant<value = float {nan}>() a = Mul(x, bad) y = Neg(a)", [1], "a"),
        (
            "root = Sqrt(x) go = Constant<value = bool {1}>() "
            f"y = If(go) <then_branch = {BRANCH}, else_branch = {BRANCH}>",
            [-1],
            "root",
        ),
    ],
)
def test_the_layer_that_began_a_fault(body, x, faulty):
    probe = probe_of(model(f"(float[N] x) => (float[N] y) {{ {body} }}"), most=2)
    assert probe.read({"x": np.array(x, "f4")}).faulty == faulty


@pytest.mark.parametrize(("optimize", "faulty"), [(False, "conv2_output"), (True, "bn2_output")])
def test_a_fault_is_named_after_mxnets_layer(optimize, faulty):
    converted = symserve.convert(DIGITS, optimize=optimize)
    weight = next(each for each in converted.graph.initializer if each.dims == [32, 16, 3, 3])
    weight.raw_data = np.float32(NAN).tobytes() + weight.raw_data[4:]
    assert probe_of(converted, most=2).read({"data": np.ones((1, 1, 8, 8), "f4")}).faulty == faulty


def test_what_is_no_tensor_of_numbers_is_passed_over():
    text = """(float[N] x, string[N] words) => (float[N] y, string[N] same) {
        parts = SplitToSequence(x)
        text = Cast<to = 8>(x)
        joined = ConcatFromSequence<axis = 0>(parts)
        noise = RandomUniformLike(x)
        y = Add(joined, noise)
        same = Identity(words)
    }"""
    feed = {"x": np.ones(2, "f4"), "words": np.array(["a", "b"], object)}
    reading = probe_of(model(text)).read(feed, {"y": np.full(2, 1.5, "f4")})
    assert list(reading.statistics) == ["x", "joined", "noise", "y"]
    assert reading.statistics["y"]["rms"] == 1.5  # the reply's, and not that of another draw


def test_an_old_file_that_lists_its_weights_as_inputs():
    old = model("(float[N, 2] x, float[2, 999] w) => (float[N, 999] y) { y = MatMul(x, w) }", 8)
    old.ir_version = 3
    old.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((2, 999), "f4"), "w"))
    assert probe_of(old).read({"x": np.ones((1, 2), "f4")}).statistics["y"]["max"] == 2


def test_the_cap_keeps_the_ends_and_spreads_over_the_layers_that_compute():
    body = " ".join(f"n{i} = Neg(s{i}) s{i + 1} = Identity(n{i})" for i in range(21))
    chain = model(f"(float[N] s0) => (float[N] s21) {{ {body} }}")
    probe = probe_of(chain, most=7)
    assert probe.watched == ["s0", "n0", "n5", "n10", "n15", "n20", "s21"]
    assert (probe.candidates, probe.position("n7")) == (43, 3)
    assert probe_of(chain, "n1|s2").watched == ["s0", "n1", "s2", "s21"]


def test_registered_statistics(monkeypatch, caplog):
    for name in ("median", "broken"):
        monkeypatch.setitem(REGISTERED, name, None)
        del REGISTERED[name]

    @symserve.statistic
    def broken(array):
        array[0] = 0

    symserve.statistic(np.median)
    probe = probe_of(model("(float[N] x) => (float[N] y) { a = Neg(x) y = Abs(a) }"))
    statistics = probe.read({"x": np.array([1, 2, 9], "f4")}).statistics
    assert {name: each["median"] for name, each in statistics.items()} == {"x": 2, "a": -2, "y": 2}
    assert caplog.text.count("the statistic broken failed") == 1

    for function in (np.ma.median, np.mean, lambda array: 0):
        with pytest.raises(ValueError, match=r"already a statistic|cannot name"):
            symserve.statistic(function)
