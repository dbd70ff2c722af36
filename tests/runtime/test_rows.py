import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import symserve
from symserve.runtime.rows import examine
from tests.support import DIGITS, SLOW, model

CONSTANTS = """<
    int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] last = {-1},
    int64[1] many = {100}, int64[1] least = {-1000}, int64 first = {0}, int64 second = {1},
    int64[2] column = {-1, 1}, int64[2] fours = {-1, 4}, int64[3] cube = {0, 2, 2}, int64[2] twice = {2, 1},
    int64[4] shift_down = {1, 0, -1, 0}, int64[4] shift_right = {0, 1, 0, -1}, int64[2] wide = {4, -1},
    float[4, 4] w = {1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4, 5, 6, 7}, float[1, 4] row = {1, 2, 3, 4},
    float huge = {1e6}, float[2] taller = {1.2, 1}, int64 stride = {4}, int64[4] columns = {3, 2, 1, 0}
>"""

# Each maps x to y, both of shape [N, 4].
APART = [
    "y = Relu(x)",
    "y = MatMul(x, w)",
    "y = Softmax(x)",
    "y = CumSum(x, second)",
    "y = Pad(x, shift_right)",
    "y = Slice(x, last, least, one, last)",
    "t = ReduceMax(x, one) y = Sub(x, t)",
    "t = Transpose(x) u = MatMul(w, t) y = Transpose(u)",
    "t = Transpose(x) y = Gemm<transA = 1>(t, w)",
    "t = Reshape(x, column) u = Tanh(t) y = Reshape(u, fours)",
    "t = Reshape(x, cube) u = MatMul(t, t) y = Flatten(u)",
    "t = Transpose(x) u = Reshape(t, column) v = Reshape(u, wide) y = Transpose(v)",
    "s = Shape(x) t = Expand(row, s) y = Add(x, t)",
    "s = Shape(x) t = Gather(s, second) u = Cast<to = 1>(t) y = Div(x, u)",
    "s = Shape<end = 1>(x) t = Mul(s, two) u = Concat<axis = 0>(t, two) v = Reshape(x, u) y = Reshape(v, fours)",
    'y = Einsum<equation = "ij,jk->ik">(x, w)',
    "y = ai.onnx.ml.ArrayFeatureExtractor(x, columns)",
]
MIXED = [
    "y = Softmax<axis = 0>(x)",
    "y = CumSum(x, first)",
    "y = Pad(x, shift_down)",
    "y = Slice(x, last, least, zero, last)",
    "y = Slice(x, zero, many, zero)",
    "y = LpNormalization<axis = 0>(x)",
    "y = LayerNormalization<axis = 0>(x, row)",
    "t = ReduceMean(x, zero) y = Sub(x, t)",
    "t = ReduceMax(x) y = Div(x, t)",
    "t = Gather(x, zero) y = Add(x, t)",
    "t = Transpose(x) u = MatMul(t, x) y = MatMul(x, u)",
    "t = Transpose(x) u = MatMul(x, t) y = MatMul(u, x)",
    "t = Transpose(x) y = Reshape(t, fours)",
    "t = Reshape(x, wide) y = Transpose(t)",
    "s = Shape(x) t = Gather(s, first) u = Cast<to = 1>(t) y = Div(x, u)",
    "s = Size(x) t = Cast<to = 1>(s) y = Mul(x, t)",
    "s = Shape<end = 1>(x) t = Div(s, many) u = Cast<to = 1>(t) y = Add(x, u)",
    "s = Shape<end = 1>(x) t = Squeeze(s) u = Range(first, t, second) v = Cast<to = 1>(u) r = Unsqueeze(v, one) y = Add(x, r)",
    "s = Shape<end = 1>(x) y, i = TopK<axis = 0>(x, s)",
    "s = Shape<end = 1>(x) t = Min(s, many) u = Concat<axis = 0>(t, last) v = Reshape(x, u) r = Softmax(v) y = Reshape(r, fours)",
    "s = Shape<end = 1>(x) q = Div(s, many) t = Add(s, q) u = Concat<axis = 0>(t, last) v = Reshape(x, u) y = Reshape(v, fours)",
    "t = ReduceMax(x) u = Greater(t, huge) v = Neg(x) y = Where(u, v, x)",
    "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    "t = Tile(x, twice) u = Reshape(t, fours) s = Shape<end = 1>(x) y = Slice(u, zero, s, zero)",
    'y = Einsum<equation = "ij,kj->ij">(x, x)',
    'y = Resize<mode = "linear">(x, , taller)',
    "s = Shape(x) t = Gather(s, first) r = Range(first, t, stride) u = Size(r) v = Cast<to = 1>(u) y = Mul(x, v)",
    "t = RandomUniformLike(x) y = Add(x, t)",
]


def chained(steps):
    """Each step's y becomes the next one's x."""

    def rename(step, index):
        step = re.sub(r"\b([tuvrsqziy])\b(?![^<]*>\()", rf"\1_{index}", step)
        return re.sub(r"\bx\b", f"y_{index - 1}" if index else "x", step)

    body = " ".join(rename(step, index) for index, step in enumerate(steps))
    text = f"(float[N, 4] x) => (float[M, 4] y) {CONSTANTS} {{ {body} y = Identity(y_{len(steps) - 1}) }}"
    return symserve.Session(model(text), threads=1)


@pytest.mark.parametrize("step", APART)
def test_rows_that_stay_apart_are_batched(step):
    assert examine(chained([step])).batching_obstacle is None


@pytest.mark.parametrize("step", MIXED)
def test_rows_that_mix_are_not(step):
    assert examine(chained([step])).batching_obstacle


@settings(max_examples=150)
@given(st.lists(st.sampled_from(APART * 3 + MIXED), min_size=1, max_size=4), st.integers(2, 130))
def test_a_batched_model_gives_each_row_what_it_gets_alone(steps, rows):
    session = chained(steps)
    batches = examine(session).batching_obstacle is None
    assert batches or not set(steps) <= set(APART)
    if batches:
        x = np.random.default_rng(rows).normal(size=(rows, 4))
        alone = np.concatenate([session.run({"x": row[None]})["y"] for row in x])
        np.testing.assert_allclose(
            session.run({"x": x})["y"], alone, rtol=1e-4, atol=1e-4 * abs(alone).max()
        )


@pytest.mark.parametrize(
    "text",
    [
        "(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }",
        "(float[N, 4] x) => (float[4, N] y) { y = Transpose(x) }",
        "(float[N, 1] x) => (float[] y) { y = Squeeze(x) }",
        "(float[N, 4] x) => (float[M] y) <int64[1] s = {-1}> { y = Reshape(x, s) }",
        "(float[N, 4] x) => (float[N, 4] y, float[1] c) { y = Relu(x) c = Constant<value = float[1] {1}>() }",
        "(float[N, 4] x, float[4] b) => (float[N, 4] y) { y = Add(x, b) }",
        "(float[N, 4] x, float[M, 4] b) => (float[N, M] y) { y = Gemm<transB = 1>(x, b) }",
        "(float[N, 1, 4] x) => (float[N, 1, 2] y, int64[N, 1, 2] i) { y, i = MaxPool<kernel_shape = [2], strides = [2]>(x) }",
        "(float[N, 4] x) => (float[N, 4] y) { m = ReduceMax(r) r = Relu(x) y = Div(x, m) }",
        # Rows stay apart only while H equals W.
        "(float[N, H, W] x) => (float[N, W, H] y) { t = Transpose<perm = [1, 0, 2]>(x) u = Transpose<perm = [2, 0, 1]>(x) s = Shape(u) r = Reshape(t, s) y = Transpose<perm = [1, 0, 2]>(r) }",
        # Alone, a request of 6 values fails; two together would pass, with their values mixed.
        "(float[N, T] x) => (float[N, T] y) <int64[2] s = {-1, 4}> { t = Reshape(x, s) u = Softmax(t) v = Shape(x) y = Reshape(u, v) }",
    ],
)
def test_inputs_and_outputs_must_lead_with_the_batch(text):
    assert examine(symserve.Session(model(text))).batching_obstacle


def test_softmax_of_old_opsets_spans_the_later_axes():
    text = "(float[N, 4] x) => (float[N, 4] y) { t = Transpose(x) u = Softmax<axis = 0>(t) y = Transpose(u) }"
    assert examine(symserve.Session(model(text, opset=13))).batching_obstacle is None
    assert examine(symserve.Session(model(text, opset=11))).batching_obstacle


def test_a_converted_network_is_batched():
    assert examine(symserve.Session(symserve.convert(DIGITS))).batching_obstacle is None


def test_time_that_depends_on_values_is_not_steady():
    expand = "(int64[1] n) => (float[M] y) <float one = {1}> { y = Expand(one, n) }"
    assert not examine(symserve.Session(model(SLOW))).steady
    assert not examine(symserve.Session(model(expand))).steady
    assert examine(chained([MIXED[0]])).steady
