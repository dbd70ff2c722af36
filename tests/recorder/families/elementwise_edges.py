"""Element-wise operators at their edges: NaN, infinity, tiny and huge values, mixed types."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from mxnet.symbol import Symbol

from tests.recorder.draw import LEVELS, OMIT, Builder, Draw, table

SPECIAL = (math.nan, math.inf, -math.inf, 0, -0.0, 1, -1, -1.5, 2, -3, 1e-20, 1e20, -1e20)
#: Neighbours of ties, and odd numbers that adding a half would round up.
NEAR_TIES = (0.49999997, -0.49999997, 0.50000006, -0.50000006, 8388609, -8388609, 1e30)
WIDE = (1, 2**31, 2**31 + 5, 2**32 + 1, 2**32 + 2**31, -(2**31) - 7, -3)
TYPES = ("float16", "float32", "float64", "int32", "int64", "uint8", "int8")


def nan_shown(g: Draw, result: Symbol) -> Symbol:
    """A recording may not hold NaN, so a number stands for it."""
    return g.op("_npi_where_lscalar", g.op("_npi_isnan", result), result, scalar=-77.0)


def pairs(values: Sequence[float]) -> Builder:
    columns = np.array(list(itertools.product(values, repeat=2))).T
    return lambda g: nan_shown(g, g(*map(g.feed, columns)))


def relative(lo: float, hi: float) -> Builder:
    """Divided by its argument, so that the absolute tolerance cannot hide an error near 0."""

    def build(g: Draw) -> Symbol:
        x = g.feed(g.rng.choice((-1, 1), 24) * 10 ** g.rng.uniform(lo, hi, 24))
        return g.op("elemwise_div", g(x), x)

    return build


def mixed(g: Draw) -> Symbol:
    # MXNet 1.9 mixes a float with any type, but not two integer types.
    types = [g.pick(*TYPES[:3]), g.pick(*TYPES, "bool")]
    g.random.shuffle(types)
    lhs, rhs = (g.feed(g.rng.uniform(1, 3.9, (2, 3)), dtype) for dtype in types)
    return g(lhs, rhs)


table(
    "sign relu abs round rint fix trunc log1p expm1 cbrt rcbrt rsqrt reciprocal log2 log10 "
    "gamma gammaln erfinv logical_not arcsinh arccosh arctanh hard_sigmoid",
    1,
    lambda g: nan_shown(g, g(g.feed(SPECIAL))),
    "f64",
)
table("round rint fix _npi_around", 1, lambda g: g(g.feed(NEAR_TIES)))
table("log1p expm1 erfinv sinh tanh arcsinh arctanh", 1, relative(-12, -0.1))
table("erfinv", 1, lambda g: g(g.feed(1 - 10 ** g.rng.uniform(-7, -0.5, 24))), "f64")
table("gamma gammaln", 2, lambda g: g(g.x((40,), *g.cycle((-12, 0), (0, 34)))), "f16 f64")
table("gamma", 0, lambda g: g(g.feed(range(1, 13))), "i32")
table("log2", 1, lambda g: g.op("floor", g(g.feed(2.0 ** np.arange(-40, 40)))))
table("log10", 1, lambda g: g.op("floor", g(g.feed(10.0 ** np.arange(10)))))
table(
    "sqrt exp log sin floor round sign cbrt reciprocal _npi_sqrt _npi_log1p _npi_isnan "
    "_npi_isfinite _contrib_div_sqrt_dim",
    0,
    lambda g: g(g.x(None, 0.25, 3)),
    "i32 i64",
)
table("negative abs sign relu square", 0, lambda g: g(g.x()), "u8 i8")
table("_npi_around", 0, lambda g: g(g.x(None, -90, 90), decimals=g.cycle(1, -1, -2)), "i32 i32 i64")
table("_npi_around", 2, lambda g: g(g.feed(np.arange(-99, 99, 2) / 200), decimals=2), "f64")

table(
    "_maximum _minimum _power _mod _equal _not_equal _greater_equal _lesser _logical_and "
    "_logical_xor _npi_arctan2",
    1,
    pairs(SPECIAL),
)
table("_hypot _npi_copysign", 1, pairs(SPECIAL[1:]))
table("_mod _npi_lcm", 0, pairs((-12, -7, -1, 0, 1, 4, 9, 10)), "i32 i64 i8")
table("_maximum _minimum _greater _mod", 0, pairs(WIDE), "i64")
table("sign relu abs", 0, lambda g: g(g.feed(WIDE)), "i64")
table("clip", 0, lambda g: g(g.feed(WIDE), a_min=0, a_max=g.cycle(100, math.inf)), "i64 i64")
table("_power", 0, pairs((1, 2, 3, 7, 9)), "i32 i64")
table("add subtract multiply mod power", 5, mixed, prefix="_npi_")
table(
    "_npi_add _npi_multiply _npi_equal _npi_greater _npi_bitwise_and _npi_bitwise_xor",
    1,
    lambda g: g(g.mask((3, 4)), g.mask((3, 4))),
)
table("_npi_bitwise_not _npi_logical_not", 1, lambda g: g(g.mask((3, 4))))
table(
    "_npi_add_scalar _npi_multiply_scalar _npi_rsubtract_scalar _npi_equal_scalar",
    2,
    lambda g: g(g.mask((3, 4)), scalar=1.0, is_int=g.cycle(True, False)),
)
table("_npi_less_scalar _npi_equal_scalar", 1, lambda g: g(g.mask((3,)), scalar=0.5, is_int=False))
table(
    "_plus_scalar _div_scalar _greater_scalar _maximum_scalar _npi_multiply_scalar "
    "_npi_less_scalar _npi_true_divide_scalar",
    0,
    lambda g: g(g.x(), scalar=g.real(1.2, 2.8), is_int=g.cycle(False, OMIT)),
    "i32 i64 u8",
)

table(
    "clip",
    3,
    lambda g: nan_shown(
        g,
        g(g.feed(SPECIAL), a_min=g.cycle(-math.inf, 1.5, 0), a_max=g.cycle(1, -1.2, math.inf)),
    ),
)
table("clip", 0, lambda g: g(g.x(), a_min=g.cycle(-2.5, -9), a_max=g.cycle(3.5, 300)), "i32 u8 i8")
table("where", 1, lambda g: g(g.feed(SPECIAL), g.x((13,)), g.x((13,))))
table("where", 1, lambda g: g(g.among(LEVELS, (4,), "int32"), g.x((4, 2)), g.x((4, 2))))
table("Cast", 1, lambda g: g(g(g.x(None, 100, 2000), dtype="float16"), dtype="float32"))
table("Cast", 2, lambda g: g(g(g.x(), dtype=g.cycle("int32", "bool")), dtype="float32"))
table("amp_cast", 0, lambda g: g(g.x(), dtype="float16"), "i32 f64")
table(
    "_contrib_allclose",
    2,
    lambda g: g(g.feed(SPECIAL), g.feed(SPECIAL), equal_nan=g.cycle(OMIT, False)),
)
