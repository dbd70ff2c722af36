"""Unusual graphs and inputs give the same results with the CPU provider as without it."""

import ctypes
import signal

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from symserve import InputError, Session
from symserve.ops import abi, dispatch, program
from symserve.ops.cpu import network, schedule, selectors
from tests.ops.random_networks import needs_kernels
from tests.ops.samples import X, define_twice, unary

pytestmark = needs_kernels
rng = np.random.default_rng(0)
IMAGE = rng.standard_normal((1, 64, 16, 16), "f4")
TRAINED = rng.standard_normal((64, 64, 3, 3), "f4") / 24
CONV = "Conv<pads = [1, 1, 1, 1]>"
CHAIN = "(float[N,3] x) => (float[N,3] y) { a = Tanh(x) b = Abs(a) y = Sigmoid(b) }"


def model(text, **constants):
    header = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>'
    parsed = onnx.parser.parse_model(f"{header} test {text}")
    parsed.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in constants.items())
    return parsed


def on_images(body, **constants):
    return model(f"(float[N,64,H,W] x) => (float[N,64,?,?] y) {{ {body} }}", **constants)


def both(graph, *, is_taken=True, **inputs):
    ours, plain = (Session(graph, threads=1, accelerate=on) for on in (True, False))
    assert bool(ours.claims) == is_taken
    return ours.run(inputs)["y"], plain.run(inputs)["y"]


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize(
    "pool",
    [
        "MaxPool<kernel_shape = [3, 3], strides = [2, 2]>",
        "MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>",
        'AveragePool<kernel_shape = [2, 2], auto_pad = "VALID">',
    ],
)
def test_an_image_too_low_for_a_pool_is_refused_and_does_not_end_the_process(pool, accelerate):
    graph = on_images(f"y = {pool}(x)")
    session = Session(graph, accelerate=accelerate)
    with pytest.raises(InputError, match="too small for a window"):
        session.run({"x": IMAGE[:, :, :1]})
    (expected,) = ReferenceEvaluator(graph).run(None, {"x": IMAGE[..., :5, :5]})
    np.testing.assert_allclose(session.run({"x": IMAGE[..., :5, :5]})["y"], expected, atol=1e-6)


def test_a_model_with_local_functions():
    text = """(float[N,3] x) => (float[N,3] y) {
        a = Tanh(x) b = Abs(a) c = Sigmoid(b) y = local.f(c) }
        <domain: "local", opset_import: ["" : 21]> f (p) => (q) { q = Neg(p) }"""
    np.testing.assert_allclose(*both(model(text), x=X), 1e-5)


@pytest.mark.parametrize("condition", [True, False])
def test_branches_that_differ_only_in_their_constants(condition):
    branch = "b () => (float[N,3] r) <float k = {%s}> { a = Mul(x, k) b = Abs(a) r = Tanh(b) }"
    text = f"""(float[N,3] x, bool c) => (float[N,3] y) {{
        y = If<then_branch = {branch % 0.5}, else_branch = {branch % 2}>(c) }}"""
    np.testing.assert_allclose(*both(model(text), x=X, c=condition), 1e-5)


def test_clip_without_a_limit_stops_at_the_largest_float():
    text = "(float[N] x) => (float[N] y) { a = Neg(x) b = Clip(a) y = Neg(b) }"
    np.testing.assert_array_equal(*both(model(text), x=[np.inf, -np.inf, 1]))


@pytest.mark.parametrize(
    "last",
    [
        "MaxPool<kernel_shape = [17, 3], strides = [2, 2]>(b)",
        "AveragePool<kernel_shape = [3, 18], strides = [1, 3]>(b)",
        'Conv<strides = [8, 8], auto_pad = "SAME_UPPER">(b, w)',
    ],
)
def test_windows_that_overhang_or_skip(last):
    graph = on_images(f"a = {CONV}(x, w) b = {CONV}(a, w) y = {last}", w=TRAINED)
    np.testing.assert_allclose(*both(graph, x=IMAGE), atol=1e-4, strict=True)


@pytest.mark.parametrize("outlier", [1e4, -1e9, 1e30])
def test_a_huge_pixel_does_not_drown_its_neighbours(outlier):
    x = IMAGE.copy()
    x[0, 7, 4, 4] = outlier
    np.testing.assert_allclose(*both(on_images(f"y = {CONV}(x, w)", w=TRAINED), x=x), 1e-5, 1e-5)


def test_a_field_of_zeros_gives_exact_zeros():
    x = IMAGE * (np.arange(16) < 5)
    actual, expected = both(on_images(f"y = {CONV}(x, w)", w=TRAINED), x=x)
    np.testing.assert_array_equal(actual == 0, expected == 0)


@pytest.mark.parametrize(
    "weights",
    [np.abs(TRAINED), np.sign(TRAINED), TRAINED * np.eye(64, dtype="f4")[..., None, None]],
    ids=["one sign", "binary", "diagonal"],
)
def test_designed_filters_keep_their_exact_zeros_and_signs(weights):
    x = np.sign(IMAGE) * (IMAGE[:, :, :1] > 0)
    alone = on_images(f"y = {CONV}(x, w)", w=weights)
    _, expected = both(alone, is_taken=False, x=x)
    body = f"y = {CONV}(x, w) a = {CONV}(y, t) b = {CONV}(a, t)"
    text = f"(float[N,64,H,W] x) => (float[N,64,H,W] y, float[N,64,H,W] b) {{ {body} }}"
    actual, _ = both(model(text, w=weights, t=TRAINED), x=x)
    np.testing.assert_array_equal(np.sign(actual), np.sign(expected))


def test_a_group_that_cannot_be_compiled_is_left_to_onnxruntime(monkeypatch, caplog):
    monkeypatch.setattr(network, "as_elementwise", lambda node: 1 / 0)
    np.testing.assert_array_equal(*both(model(CHAIN), is_taken=False, x=X))
    assert "without acceleration: elementwise: ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("owner", "method"), [(selectors.Chains, "pays"), (schedule.NetworkPlanner, "plan")]
)
def test_ctrl_c_stops_a_load(owner, method, monkeypatch):
    original, before = (
        getattr(owner, method),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    monkeypatch.setattr(
        owner, method, lambda *a: signal.raise_signal(signal.SIGINT) or original(*a)
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            Session(model(CHAIN))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("callback", ["planner", "step"])
def test_a_callback_that_ctrl_c_kept_from_starting_fails_the_run(callback, monkeypatch):
    skipped = abi.address_of(ctypes.CDLL(None).getpid)
    if callback == "planner":
        helpers = (skipped, *dispatch._helpers()[1:])
        monkeypatch.setattr(dispatch, "_helpers", lambda: helpers)
    else:
        monkeypatch.setattr(program, "_python_entry", lambda: skipped)
    define_twice()
    with pytest.raises(KeyboardInterrupt):
        Session(unary("twice"))
