"""Arithmetic that MXNet 1.9 cannot record: NumPy and Python's `math` are its specification."""

import itertools
import math
import statistics

import numpy as np
import onnxruntime
import pytest

import symserve
from symserve.ops.engine import ENGINE_ERRORS
from tests.checkpoints import Sketch

REALS = np.float32([-7.5, -2, -0.25, 0.5, 3, 4, math.nan])
INTEGERS = np.int32([-36, -7, -1, 1, 4, 24, 1000])


@pytest.fixture
def apply(tmp_path):
    """Run one operator, as MXNet 2 would have saved it."""

    def apply(op, *arrays, **attrs):
        inputs = {f"data{i}": array for i, array in enumerate(arrays)}
        sketch = Sketch()
        sketch.add(op, *map(sketch.variable, inputs), **attrs)
        symbol = sketch.save(tmp_path)
        symbol.write_text(symbol.read_text().replace("10901", "20000"))
        model = symserve.convert(
            symbol,
            shapes={name: array.shape for name, array in inputs.items()},
            dtypes={name: array.dtype for name, array in inputs.items()},
        )
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        return session.run(None, inputs)[0]

    return apply


def assert_same(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-7, strict=True)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *itertools.product(
            ["floor_divide", "fmod", "fmax", "fmin", "logical_and", "logical_or", "logical_xor"],
            [REALS, INTEGERS],
        ),
        ("logaddexp", REALS[:-1]),
        ("gcd", np.int32([0, *INTEGERS])),
    ],
)
def test_binary_functions(apply, name, values):
    function = getattr(np, name)
    assert_same(apply(f"_npi_{name}", values[:, None], values), function(values[:, None], values))
    assert_same(apply(f"_npi_{name}_scalar", values, scalar=4), function(values, 4))


@pytest.mark.parametrize("direction", ["left", "right"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_shifts(apply, direction, dtype):
    values, bits = INTEGERS.astype(dtype)[:, None], np.array([0, 1, 5, 7, 8, 31, 64], dtype)
    expected = getattr(np, f"{direction}_shift")(values, bits)
    np.testing.assert_array_equal(
        apply(f"_npi_bitwise_{direction}_shift", values, bits), expected, strict=True
    )


@pytest.mark.parametrize(
    ("op", "types", "result"),
    [
        ("_npi_add", "int8 uint8", "int16"),
        ("_npi_add", "int32 int64", "int64"),
        ("_npi_multiply", "int64 float16", "float16"),
        ("_npi_multiply", "bool int32", "int32"),
        ("_npi_true_divide", "int32 int64", "float32"),
        ("_npi_sqrt", "int64", "float32"),
        ("_npi_floor", "uint8", "float16"),
        ("_npi_square", "int32", "int32"),
    ],
)
def test_result_types_of_mxnet_2(apply, op, types, result):
    assert apply(op, *(np.ones(2, dtype) for dtype in types.split())).dtype == result


def test_attributes_that_mxnet_2_misspells(apply):
    assert_same(apply("_npi_around", REALS, decimal=1), REALS.round(1))
    assert_same(apply("sort", INTEGERS, is_ascend_s=0), INTEGERS[::-1])


def test_special_functions_in_double_precision(apply):
    x = np.r_[np.linspace(-20.3, 20.3, 98), 1e-9, 150.5]
    np.testing.assert_allclose(apply("gamma", x), [*map(math.gamma, x)], rtol=1e-10)
    np.testing.assert_allclose(apply("gammaln", x), [*map(math.lgamma, x)], atol=1e-10)
    slopes = [(math.lgamma(at + 1e-6) - math.lgamma(at - 1e-6)) / 2e-6 for at in x[:-2]]
    np.testing.assert_allclose(apply("digamma", x[:-2]), slopes, rtol=1e-5)


def test_erfinv_far_into_the_tails(apply):
    x = np.r_[np.linspace(0.01, 0.99, 50), 1 - np.logspace(-15, -2, 50)]
    quantiles = [statistics.NormalDist(0, 0.5**0.5).inv_cdf((1 - at) / 2) for at in x]
    np.testing.assert_allclose(apply("erfinv", -x), quantiles, rtol=1e-6)


def test_the_first_releases_put_the_scalar_on_the_left_by_a_flag(apply):
    assert_same(apply("_MinusScalar", REALS, scalar=2, scalar_on_left=True), 2 - REALS)


@pytest.mark.parametrize(
    ("op", "array"),
    [("_npx_constraint_check", np.array([True, False])), ("_npi_bincount", np.int32([2, -1]))],
)
def test_data_that_mxnet_rejects_stops_the_run(apply, op, array):
    with pytest.raises(ENGINE_ERRORS, match="out of"):
        apply(op, array)


@pytest.mark.parametrize(
    ("op", "arrays", "attrs", "cause"),
    [
        ("elemwise_add", [REALS, REALS[:1]], {}, "shape|size|axis"),
        ("broadcast_add", [REALS, INTEGERS], {}, "one type, not float32 and int32"),
        ("sum", [REALS], {"axis": (0, -1)}, "twice"),
        ("_npi_sum", [REALS], {"initial": 1}, "initial"),
        ("topk", [REALS], {"k": 8}, "less than the requested k"),
        ("_npi_diff", [REALS], {"n": 10**9}, "not between"),
        ("_random_randint", [], {"low": 3, "high": 3, "shape": 2}, "high must exceed low"),
    ],
)
def test_refusals(apply, op, arrays, attrs, cause):
    with pytest.raises(symserve.ConversionError, match=cause):
        apply(op, *arrays, **attrs)
