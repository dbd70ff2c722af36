"""Reductions, ordering, softmax."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from mxnet.symbol import Symbol

from tests.recorder.draw import (
    LEVELS,
    OMIT,
    Draw,
    cases,
    table,
)


@cases("sum mean max min", 9, "f16 f64 i32")
@cases("prod", 6, "i32")
@cases("nansum nanprod", 3)
def reduce(g: Draw) -> Symbol:
    rank = g.n(3, 4)
    value = g.values(
        g.ns(rank, 2, 3), *((0.25, 0.5) if g.name == "prod" and g.dtype == "int32" else (-2, 2))
    )
    if g.name.startswith("nan"):
        value[value > 1.2] = math.nan
    axis, exclude = g.cycle(
        (g.axes(rank), OMIT),
        (g.axes(rank), True),
        (OMIT, OMIT),
        (g.axis(rank), False),
        (g.axis(rank), True),
        ((), OMIT),
        (tuple(range(rank)), OMIT),
        (None, False),
        (tuple(range(rank)), True),
    )
    return g(g.feed(value), axis=axis, exclude=exclude, keepdims=g.flag())


def np_reduce(g: Draw, x: Symbol, **attrs: Any) -> Symbol:
    return g(x, axis=g.cycle(g.axes(3), None, g.axis(3)), keepdims=g.pick(True, False), **attrs)


table("_np_sum _np_prod _np_max _np_min _npi_mean", 3, lambda g: np_reduce(g, g.x(g.ns(3, 2, 3))))
table("_np_sum", 0, lambda g: np_reduce(g, g.x(g.ns(3))), "i32")
table("_np_all _np_any", 2, lambda g: np_reduce(g, g.among(LEVELS, g.ns(3, 2, 3))))
table("_npi_std _npi_var", 2, lambda g: np_reduce(g, g.x(g.ns(3, 3, 4)), ddof=g.cycle(1, 0)))
table(
    "_npi_average",
    2,
    lambda g: g(
        g.x(s := g.ns(3)),
        g.cycle(g.x, lambda *_: OMIT)(s, 0.2, 2),
        axis=g.n(0, 2),
        weighted=not g.k,
        returned=False,
    )[0],
)
table(
    "_npi_norm",
    3,
    lambda g: g(
        g.x(g.ns(3)),
        keepdims=g.pick(True, False),
        **g.cycle(
            {"ord": 2, "axis": None, "flag": -2},
            {"ord": 1, "axis": (g.n(0, 2),), "flag": -1},
            {"ord": 2, "axis": (1, 2), "flag": 1},
        ),
    )[0],
)
table(
    "_npi_percentile",
    5,
    lambda g: g(
        g.distinct(g.ns(2, 4, 6)),
        axis=g.pick(None, (1,)),
        q_scalar=g.real(5, 95),
        keepdims=False,
        interpolation=g.cycle("linear", "lower", "higher", "midpoint", "nearest"),
    ),
)
table("_np_cumsum", 3, lambda g: g(g.x(g.ns(3)), axis=g.cycle(g.n(0, 1), None, 2)), "i32")
table("_npi_diff", 2, lambda g: g(g.x(g.ns(2, 4, 5)), n=g.cycle(1, 2), axis=g.axis(2)))
table(
    "_npi_ediff1d",
    2,
    lambda g: g(
        g.x(), to_begin_scalar=g.cycle(None, g.real()), to_end_scalar=g.cycle(None, g.real())
    ),
)
table(
    "norm",
    6,
    lambda g: g(
        g.x(g.ns(3)), ord=g.cycle(OMIT, 1), axis=g.cycle(g.axis(3), (1, 2), OMIT), keepdims=g.flag()
    ),
    "f16 f64",
)
table(
    "moments",
    3,
    lambda g: g(g.x(g.ns(3)), axes=g.cycle((0, 2), (0, 1, 2), (g.n(0, 2),)), keepdims=g.flag()),
)
table(
    "_square_sum",
    2,
    lambda g: g(g.op("cast_storage", g.x(g.ns(2)), stype="row_sparse"), axis=g.cycle(0, 1)),
)
table(
    "argmax argmin",
    4,
    lambda g: g(g.distinct(g.ns(3)), axis=g.cycle(g.axis(3), -1, OMIT, 1), keepdims=g.flag()),
    "i32",
)
table(
    "argmax argmin", 1, lambda g: g(g.among(LEVELS), axis=1)
)  # documented: the first of equal values wins
table(
    "_npi_argmax _npi_argmin",
    2,
    lambda g: g(g.distinct(g.ns(3)), axis=g.cycle(g.axis(3), None), keepdims=False),
)
table("argmax_channel", 2, lambda g: g(g.distinct(g.ns(g.cycle(2, 3)))))
table(
    "sort",
    4,
    lambda g: g(g.distinct(g.ns(3)), axis=g.cycle(OMIT, g.axis(3), None, 0), is_ascend=g.flag()),
    "i32",
)
table(
    "argsort",
    5,
    lambda g: g(
        g.distinct(g.ns(3)),
        axis=g.cycle(OMIT, g.axis(3), None, 0),
        is_ascend=g.flag(),
        dtype=g.pick(OMIT, "int32"),
    ),
)
table(
    "topk",
    15,
    lambda g: g(
        g.distinct(g.ns(g.n(2, 3), 3, 4)),
        ret_typ=g.cycle(OMIT, "value", "both", "mask", "indices"),
        k=g.maybe(g.n(1, 3)),
        axis=g.cycle(OMIT, g.axis(2), None, every=5),
        is_ascend=g.flag(),
        dtype=g.pick(OMIT, OMIT, "int32"),
    ),
    "f64 i32",
)
table(
    "_npi_unique",
    2,
    lambda g: g(
        g.among(LEVELS, (g.n(8, 12),)),
        **dict.fromkeys(("return_index", "return_inverse", "return_counts"), g.k == 1),
    ),
)
table(
    "_npi_bincount",
    1,
    lambda g: g(g.index((g.n(8, 12),), 0, 5, "int32"), minlength=g.n(0, 8), has_weights=False),
)
table("_npx_nonzero", 2, lambda g: g(g.among(LEVELS, g.ns(g.cycle(2, 3)))))
table("_histogram", 1, lambda g: g(g.x(g.ns(2, 4, 6)), bin_cnt=g.n(3, 6), range=(-1.5, 1.5)))
table("_histogram", 1, lambda g: g(g.x(g.ns(2, 4, 6)), g.feed(np.sort(g.unique((5,))))))


@cases("softmax", 10, "f16 f64")
@cases("log_softmax", 6, "f64")
@cases("softmin", 3)
def softmax(g: Draw) -> Symbol:
    rank = g.n(2, 4)
    return g(
        g.x(g.ns(rank), *g.pick((-3, 3), (-3, 3), (-60, 60))),
        axis=g.cycle(OMIT, g.axis(rank), 1),
        temperature=g.cycle(OMIT, g.real(0.4, 3)),
        dtype="float64" if g.k == 4 else OMIT,
    )


@cases("softmax", 5)
def softmax_with_length(g: Draw) -> Symbol:
    shape, axis = g.ns(g.n(2, 3), 3, 4), g.cycle(-1, 1)
    length = g.index(tuple(np.delete(shape, axis)), 1, shape[axis], "int32")
    return g(
        g.x(shape), length, axis=axis, use_length=True, temperature=g.pick(OMIT, g.real(0.4, 3))
    )


table(
    "SoftmaxOutput",
    12,
    lambda g: g(
        g.x(g.ns(g.cycle(2, 3, 4, 3), 2, 3)),
        **g.cycle({}, {"multi_output": True}, {"preserve_shape": True}, every=4),
        normalization=g.pick(OMIT, "valid"),
        use_ignore=g.flag(),
    ),
)
table(
    "SoftmaxActivation",
    5,
    lambda g: g(
        g.x(g.ns(g.cycle(2, 4, 3, 3, 4), 2, 3)),
        mode=g.cycle(OMIT, "channel", "instance", "channel", OMIT),
    ),
)
table(
    "LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput",
    2,
    lambda g: g(g.x(g.ns(2)), grad_scale=g.maybe(2.0)),
)
table("SVMOutput", 2, lambda g: g(g.x(g.ns(2)), use_linear=g.flag()))
table("softmax_cross_entropy", 2, lambda g: g(g.x(s := g.ns(2)), g.index(s[:1], 0, s[1] - 1)))
table(
    "CTCLoss",
    2,
    lambda g: g(
        g.x((g.n(6, 8), 2, 5)), g.index((2, g.n(2, 3)), 1, 3), blank_label=g.cycle(OMIT, "last")
    )[0],
)


def with_nan(g: Draw) -> Symbol:
    """NaN at the start, in the middle and at the end of a row, and rows without it."""
    rows = g.values((6, 9), -2, 2)
    rows[0, 0] = rows[1, 4] = rows[2, 8] = math.nan
    rows[3, :2] = math.inf, -math.inf
    rows[4] = -math.inf
    result = g(g.feed(rows if g.k % 2 else rows.T), axis=g.k % 2)
    return g.op("_npi_nan_to_num", result, nan=-77.0)


def wide_integers(g: Draw) -> Symbol:
    rows = g.rng.integers(0, 2**32, (8, 16))
    return g(g.feed(rows), axis=g.cycle(0, 1))


table("max min", 2, with_nan)
table("max min sum sort argmax", 0, wide_integers, "i64 i64")
table("max min sum mean argmax sort", 0, lambda g: g(g.x(g.ns(2)), axis=1), "u8 i8")
table("sum max norm argmax", 2, lambda g: g(g.x(g.ns(1)), axis=0, keepdims=g.cycle(False, True)))
table("argmax", 1, lambda g: g(g.distinct(g.ns(3)), keepdims=True))
table("_npi_argmax", 2, lambda g: g(g.distinct(g.ns(2)), axis=g.cycle(None, 0), keepdims=True))
table("topk", 2, lambda g: g(g.distinct(g.ns(2)), k=g.cycle(0, -1), ret_typ="both"))
table("norm", 1, lambda g: g(g.x(g.ns(2)), ord=1, axis=1), "i32")
table("norm", 1, lambda g: g(g.x(g.ns(2)), axis=1, out_dtype="float32"))
table("_np_sum _np_max _npi_mean _np_any", 1, lambda g: g(g.x(g.ns(2)), axis=()))
table(
    "_np_sum _npi_mean _np_prod _np_cumsum",
    1,
    lambda g: g(g.x(g.ns(2), 0.3, 1), axis=1, dtype=g.cycle("float64", "float32")),
    "i32 f16 i8",
)
table("_np_sum _npi_mean _np_cumsum _np_all", 1, lambda g: g(g.mask(g.ns(2)), axis=g.n(0, 1)))
table("_npi_mean", 0, lambda g: np_reduce(g, g.x(g.ns(3))), "i32 i64")
table("moments", 1, lambda g: g(g.x(g.ns(2), 99, 101), axes=(0, 1)), "f64")
table(
    "_npi_average",
    3,
    lambda g: g(
        g.x(s := g.ns(3)),
        g.cycle(g.x, g.x, lambda *_: OMIT)(g.cycle(s, s[1:2], ()), 0.2, 2),
        axis=(1,),
        weighted=g.k % 3 != 2,
        returned=True,
    ),
)
table(
    "_npi_norm",
    10,
    lambda g: g(
        g.x(g.ns(3)),
        keepdims=g.pick(True, False),
        ord=g.cycle(0, 3, -1, 0.5, 2, 1, -1, math.inf, 1, 1),
        axis=g.cycle(*[(g.axis(3),)] * 5, (1, 2), (2, 1), (0, 1), None, (0, 2)),
    )[0],
)
table(
    "_npi_percentile",
    5,
    lambda g: g(
        g.distinct((3, 2, 3)),
        g.feed([0, 25, 50, g.real(5, 95), 100]),
        axis=g.pick(None, (0, 2), (-1,)),
        keepdims=g.pick(True, False),
        interpolation=g.cycle("linear", "lower", "higher", "midpoint", "nearest"),
    ),
    "f64 i32",
)
table(
    "_npi_ediff1d",
    1,
    lambda g: g(g.x(), g.x(), g.x(), to_begin_arr_given=True, to_end_arr_given=True),
    "i32",
)
table(
    "_npi_unique",
    4,
    lambda g: g(
        g.among((0, 1), (6, 2)),
        axis=g.cycle(None, 0, -1, 0),
        **{f"return_{name}": g.pick(True, False) for name in ("index", "inverse", "counts")},
    ),
    "i32",
)
table(
    "_npi_bincount",
    1,
    lambda g: g(g.index((9,), 0, 5, "int64"), g.x((9,)), minlength=g.n(0, 8), has_weights=True),
    "f16",
)
table(
    "_histogram",
    2,
    lambda g: g(g.among(LEVELS), bin_cnt=g.cycle(2, 3), range=g.cycle((-1, 1), (1, 1))),
    "f64 i32",
)
table("_histogram", 1, lambda g: g(g.among(LEVELS), g.feed([-2, 0, 0, 1, 3])), "i32")
table("softmax_cross_entropy", 1, lambda g: g(g.x((8, 3), -60, 60), g.index((8,), 0, 2)))


@cases("sum prod", 0, "i32 i32 u8")
def overflow(g: Draw) -> Symbol:
    largest = np.iinfo(g.dtype).max
    return g(g.index((3, 4, 2), largest // 2, largest), axis=g.cycle(1, (0, 2)), keepdims=g.flag())
