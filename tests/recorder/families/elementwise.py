"""Element-wise."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from mxnet.symbol import Symbol

from tests.recorder.draw import (
    HALVES,
    LEVELS,
    OMIT,
    Builder,
    Draw,
    Shape,
    cases,
    table,
)

DIVIDENDS = tuple(0.75 * i for i in range(-12, 12))
NONZERO = (-5, -3, -2, 2, 3, 4)
SPECIAL = (math.nan, math.inf, -math.inf, 0, -1.5, 2)
COMPARE = (
    "equal not_equal greater greater_equal lesser lesser_equal logical_and logical_or logical_xor"
)
NP_COMPARE = "equal not_equal greater greater_equal less less_equal"


def suffixed(ops: str) -> str:
    return " ".join(f"{op}_scalar" for op in ops.split())


def unary(lo: float, hi: float) -> Builder:
    return lambda g: g(g.x(None, lo, hi))


def operands(g: Draw) -> tuple[Shape, Shape]:
    shape = g.ns(g.n(2, 4), 2, 3) if g.k else g.ns(2, 4, 5)
    if not g.name.startswith(("broadcast", "_npi")):
        return shape, shape
    return g.cycle((shape, g.thin(shape)), (g.thin(shape), shape), (shape, shape[1:]))


def binary(lhs: tuple[float, float] = (-2, 2), rhs: tuple[float, float] = (-2, 2)) -> Builder:
    return lambda g: g(
        *(g.x(shape, *span) for shape, span in zip(operands(g), (lhs, rhs), strict=False))
    )


def binary_among(lhs: Sequence[float], rhs: Sequence[float]) -> Builder:
    return lambda g: g(
        *(g.among(options, shape) for shape, options in zip(operands(g), (lhs, rhs), strict=False))
    )


def with_scalar(g: Draw, x: Symbol, scalar: float) -> Symbol:
    whole = not g.dtype.startswith("float")
    return g(
        x,
        scalar=float((math.ceil(scalar) or 2) if whole and scalar else scalar),
        is_int=whole if "_npi" in g.name else g.pick(whole, OMIT),
    )


def scalar_op(
    data: tuple[float, float] = (-2, 2), scalar: tuple[float, float] = (-2, 2)
) -> Builder:
    return lambda g: with_scalar(g, g.x(None, *data), g.real(*scalar))


def scalar_among(data: Sequence[float], scalars: Sequence[float]) -> Builder:
    return lambda g: with_scalar(g, g.among(data), g.pick(*scalars))


for _prefix in ("", "_npi_"):
    table(
        "sin cos sinh cosh tanh arctan arcsinh expm1 cbrt degrees radians",
        1,
        unary(-3, 3),
        prefix=_prefix,
    )
    table("tan arcsin arccos arctanh", 1, unary(-0.95, 0.95), prefix=_prefix)
    table("log2 log10 log1p reciprocal", 1, unary(0.1, 5), prefix=_prefix)
    table("arccosh", 1, unary(1.1, 5), prefix=_prefix)
    table("rint fix trunc ceil floor sign", 1, lambda g: g(g.among(HALVES)), prefix=_prefix)
table("exp sigmoid tanh erf softsign", 1, unary(-4, 4), "f16 f64")
table("log sqrt rsqrt", 1, unary(0.1, 5), "f16 f64")
table("abs negative square relu", 1, unary(-2, 2), "f16 i32 i64")
table(
    "_npi_absolute _npi_negative _npi_square _npi_exp _npx_relu _npx_sigmoid _np_copy",
    1,
    unary(-3, 3),
)
table("_npi_log _npi_sqrt", 1, unary(0.1, 5))
table("gamma gammaln rcbrt", 2, lambda g: g(g.x(None, *g.cycle((0.2, 5), (-0.9, -0.1)))))
table("erfinv", 2, unary(-0.98, 0.98))
table("round _contrib_round_ste _contrib_sign_ste", 1, lambda g: g(g.among(HALVES)), "f64")
table(
    "_npi_around",
    3,
    lambda g: g(g.among(HALVES) if g.k == 0 else g.x(None, -90, 90), decimals=g.cycle(0, 1, -1)),
)
table("logical_not _npi_logical_not", 1, lambda g: g(g.among(LEVELS)), "i32")
table("isnan isinf isfinite isposinf isneginf", 1, lambda g: g(g.among(SPECIAL)), prefix="_npi_")
table(
    "_npi_nan_to_num",
    2,
    lambda g: g(
        g.among(SPECIAL), nan=g.real(), posinf=g.cycle(None, 9.0), neginf=g.cycle(None, -7.0)
    ),
)
table("_copy BlockGrad zeros_like ones_like shape_array size_array", 1, unary(-2, 2), "i32")
table("make_loss MakeLoss _contrib_div_sqrt_dim", 2, unary(-2, 2))
table("IdentityAttachKLSparseReg", 1, lambda g: g(g.x((g.n(), 3), 0.1, 0.9), g.w((3,))))
table("_contrib_gradientmultiplier", 1, scalar_op())
table(
    "_contrib_quadratic",
    2,
    lambda g: g(g.x(), a=g.real(), b=g.maybe(g.real()), c=g.maybe(g.real())),
)
table(
    "clip",
    3,
    lambda g: g(g.x(), a_min=g.pick(0, -1.0), a_max=g.pick(1, g.real(1, 2))),
    "f16 f64 i32 u8",
)
table(
    "hard_sigmoid",
    3,
    lambda g: g(g.x(None, -4, 4), alpha=g.cycle(OMIT, g.real(0.1, 1)), beta=g.maybe(g.real(0, 1))),
)
table("smooth_l1", 2, lambda g: g(g.x(), scalar=g.cycle(1.0, g.real(0.5, 3))))
table(
    "Activation",
    10,
    lambda g: g(
        g.x(None, *g.cycle((-3, 3), (-100, 100), every=5)),
        act_type=g.cycle("relu", "sigmoid", "tanh", "softrelu", "softsign"),
    ),
    "f16 f64 f16 f64",
)
table(
    "Dropout",
    3,
    lambda g: g(
        g.x(g.ns(3)),
        p=g.maybe(g.real(0.1, 0.9)),
        mode=g.maybe("training"),
        axes=g.cycle(OMIT, (), (1,)),
    ),
)
table(
    "Cast",
    7,
    lambda g: g(
        g.x(None, *g.cycle(*[(-9, 9)] * 5, (0, 200), (-9, 9))),
        dtype=g.cycle(*("float16", "float64", "int32", "int64", "int8", "uint8", "float32")),
    ),
)
table(
    "Cast",
    0,
    lambda g: g(g.x(None, 0, 9), dtype=g.pick("float32", "float32", "int32")),
    "f16 f64 u8 i8 i32 i64",
)
table("amp_cast", 1, lambda g: g(g.x(), dtype=g.cycle("float16", "float32")), "f16")
table(
    "amp_multicast",
    2,
    lambda g: g(
        g.x(),
        g.feed(g.values((3,), -2, 2), "float16"),
        num_outputs=2,
        cast_narrow=g.cycle(OMIT, True),
    ),
)
table(
    "cast_storage",
    2,
    lambda g: g(g(g.among(LEVELS), stype=g.cycle("csr", "row_sparse")), stype="default"),
)

table("elemwise_add elemwise_sub elemwise_mul", 1, binary(), "f16 i32")
table(
    "broadcast_add broadcast_sub broadcast_mul broadcast_maximum broadcast_minimum",
    3,
    binary(),
    "f16 f64 i64 u8",
)
table(
    "elemwise_div broadcast_div _npi_true_divide", 2, binary_among(range(-9, 9), NONZERO), "f64 i32"
)
table("_maximum _minimum _hypot broadcast_hypot _identity_with_attr_like_rhs", 2, binary())
table("add subtract multiply hypot arctan2 copysign ldexp", 2, binary(), prefix="_npi_")
table("_scatter_elemwise_div", 1, binary(rhs=(0.5, 2)))
table("_power broadcast_power _npi_power", 1, binary((0.2, 3)))
table("_power broadcast_power _npi_power", 1, binary_among(NONZERO, (0, 1, 2, 3)), "i32")
table("_mod broadcast_mod _npi_mod", 2, binary_among(DIVIDENDS, NONZERO), "i32")
table("_mod broadcast_mod", 1, binary_among(NONZERO, LEVELS))  # a zero divisor gives zero
table(COMPARE, 1, binary_among(LEVELS, LEVELS), prefix="_")
table(COMPARE, 2, binary_among(LEVELS, LEVELS), "i32", prefix="broadcast_")
table(NP_COMPARE, 1, binary_among(LEVELS, LEVELS), prefix="_npi_")
table("bitwise_and bitwise_or bitwise_xor lcm", 0, binary(), "i32", prefix="_npi_")
table(
    suffixed("bitwise_and bitwise_or bitwise_xor lcm"),
    0,
    scalar_op(scalar=(2, 7)),
    "i32",
    prefix="_npi_",
)
table("_npi_bitwise_not", 0, unary(-2, 2), "i32")
table(suffixed("_plus _minus _rminus _mul _maximum _minimum"), 2, scalar_op(), "f16 i32")
table("_div_scalar _npi_true_divide_scalar", 1, scalar_op(scalar=(1.5, 4)), "f64 i32")
table("_rdiv_scalar _npi_rtrue_divide_scalar", 1, scalar_op((0.3, 2), (3, 9)), "i32")
table(
    "_mul_scalar _plus_scalar", 0, lambda g: g(g.x(), scalar=g.real(1.2, 1.9)), "i32"
)  # fractional scalar, integer data
table(suffixed("_hypot _scatter_plus _scatter_minus"), 1, scalar_op())
table(
    suffixed("add subtract rsubtract multiply arctan2 rarctan2 copysign rcopysign ldexp rldexp"),
    1,
    scalar_op(),
    prefix="_npi_",
)
table(
    "_power_scalar _npi_power_scalar _rpower_scalar _npi_rpower_scalar",
    1,
    scalar_op((0.2, 3), (0.2, 3)),
)
table("_power_scalar", 2, scalar_among(NONZERO, (2, 3, -1)), "f16")
table(
    "_mod_scalar _npi_mod_scalar",
    2,
    lambda g: with_scalar(g, g.among(DIVIDENDS), g.cycle(1, -1) * g.n()),
    "i32",
)
table(
    "_rmod_scalar _npi_rmod_scalar",
    2,
    lambda g: with_scalar(g, g.among(NONZERO), g.cycle(1, -1) * g.n(7, 11)),
)
table(suffixed(COMPARE), 1, scalar_among(LEVELS, (-1, 0, 1)), "i32", prefix="_")
table(suffixed(NP_COMPARE), 1, scalar_among(LEVELS, (-1, 0, 1)), prefix="_npi_")
table(
    "add_n",
    3,
    lambda g: g(*[g.x(s) for s in [g.shape()] * (g.k % 3 + 1)], num_args=g.k % 3 + 1),
    "i32",
)
table(
    "_contrib_allclose",
    2,
    lambda g: g(x := g.x(), x + g.cycle(0.001, 0.5), rtol=0.0, atol=g.real(0.01, 0.1)),
)
table(
    "where",
    4,
    lambda g: g(g.among(LEVELS, (s := g.ns(3))[: g.cycle(3, 1)]), g.x(s), g.x(s)),
    "i32 f16",
)
table("_npi_where", 2, lambda g: g(g.mask(s := g.ns(3)), g.x(g.thin(s)), g.x(s[1:])))
table(
    "_npi_where_lscalar _npi_where_rscalar",
    1,
    lambda g: g(g.mask(s := g.ns(3)), g.x(s), scalar=g.real()),
)
table("_npi_where_scalar2", 1, lambda g: g(g.mask(g.ns(2)), x=g.real(), y=g.real()))
table("_npx_constraint_check", 1, lambda g: g(g.feed(np.ones(g.ns(2)), "bool"), msg="violated"))


@cases("LeakyReLU", 18, "f16 f64")
def leaky_relu(g: Draw) -> Symbol:
    act = g.cycle("leaky", "elu", "prelu", "selu", "gelu", "rrelu")
    shape = g.cycle(g.ns(4, 2, 3), g.ns(2), (2, 3, 3), every=6)
    gamma = g.w((g.cycle(shape[1], 1, shape[1], every=6),)) if act == "prelu" else OMIT
    bounds = (
        {"lower_bound": g.real(0.1, 0.2), "upper_bound": g.real(0.3, 0.6)}
        if act == "rrelu" and g.k > 6
        else {}
    )
    return g(
        g.x(shape, -3, 3),
        gamma,
        act_type=act if g.k else OMIT,
        slope=g.real(0.05, 0.9) if g.k > 5 else OMIT,
        **bounds,
    )
