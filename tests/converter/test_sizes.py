"""Symbolic sizes against plain integer arithmetic."""

import operator

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from symserve.converter.sizes import (
    Size,
    at_least,
    axes_of,
    ceil_div,
    maximum,
    minimum,
    product,
    substitute,
    total,
)

N, H, W = map(Size.named, "NHW")
#: Each operation on sizes, with its meaning for integers.
OPERATIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (minimum, min),
    (maximum, max),
]

expressions = st.recursive(
    st.sampled_from("NHW") | st.integers(-4, 12),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=8,
)
bindings = st.fixed_dictionaries({name: st.integers(0, 40) for name in "NHW"})
seeded = settings(max_examples=300, derandomize=True, database=None, deadline=None)


def symbolic(expression):
    if isinstance(expression, tuple):
        (function, _), a, b = expression
        return function(symbolic(a), symbolic(b))
    return Size.named(expression) if isinstance(expression, str) else expression


def plain(expression, sizes):
    if isinstance(expression, tuple):
        (_, function), a, b = expression
        try:
            return function(plain(a, sizes), plain(b, sizes))
        except ZeroDivisionError:
            reject()
    return sizes.get(expression, expression)


@seeded
@given(expressions, bindings)
def test_arithmetic_agrees_with_integers(expression, sizes):
    expected = plain(expression, sizes)
    assert substitute(symbolic(expression), sizes) == expected


@seeded
@given(expressions, bindings)
def test_axes_may_be_substituted_one_at_a_time(expression, sizes):
    expected, size = plain(expression, sizes), symbolic(expression)
    for name, value in sizes.items():
        size = substitute(size, {name: value})
        assert name not in axes_of([size])
    assert size == expected


@seeded
@given(expressions, expressions, bindings)
def test_comparisons_claim_only_what_is_certain(a, b, sizes):
    difference = plain(a, sizes) - plain(b, sizes)
    assert difference >= 0 or not at_least(symbolic(a), symbolic(b))
    assert difference == 0 or symbolic(a) != symbolic(b)


@seeded
@given(st.lists(st.tuples(st.integers(-7, 7), st.integers(1, 6)), max_size=5), st.integers(0, 999))
def test_a_chain_of_strides_stays_one_quotient(layers, height):
    size, expected = H, height
    for offset, stride in layers:
        size, expected = (size + offset) // stride, (expected + offset) // stride
    assert substitute(size, {"H": height}) == expected
    assert str(size).count("floor") <= 1


@pytest.mark.parametrize(
    ("size", "simplest"),
    [
        (N * 12 // 4, 3 * N),
        (N * H * W // (W * N), H),
        ((H * W + 2 * W) // (H + 2), W),
        ((H + 1) * (H - 1), H * H - 1),
        (ceil_div(2 * H, 2), H),
        (4 * N % 2, 0),
        (minimum(H, H + 1), H),
        (maximum(H, W), maximum(W, H)),
        (total([N, 3, -N]), 3),
        (product([]), 1),
    ],
    ids=str,
)
def test_equal_sizes_have_one_form(size, simplest):
    assert (size, type(size), hash(size)) == (simplest, type(simplest), hash(simplest))
