"""Indexing by tensors, sequences and diagonals."""

from __future__ import annotations

import math

import numpy as np
from mxnet.symbol import Symbol

from tests.recorder.draw import (
    LEVELS,
    OMIT,
    Draw,
    Shape,
    along,
    cases,
    default,
    on,
    table,
)


@cases("take", 10, "i32 f16")
def take(g: Draw) -> Symbol:
    shape, mode = g.ns(g.n(2, 3)), g.cycle(OMIT, "wrap", "clip", "wrap", "raise")
    span = (0, 1) if mode == "raise" else (-6, 7)
    return g(
        g.x(shape),
        g.index(g.ns(g.n(1, 2), 2, 3), *span, g.pick("float32", "int32", "int64")),
        axis=g.maybe(g.axis(len(shape))),
        mode=mode,
    )


@cases("pick", 8, "i32")
def pick(g: Draw) -> Symbol:
    shape, axis = g.ns(g.n(2, 3)), g.cycle(OMIT, g.axis(2), 0)
    span = g.cycle((0, 1), (-3, 6), (-3, 6), every=2)
    return g(
        g.x(shape),
        g.index(tuple(np.delete(shape, default(axis, -1))), *span),
        axis=axis,
        keepdims=g.flag(),
        mode=g.cycle(OMIT, "wrap"),
    )


@cases("Embedding", 5, "f16 f64")
@cases("_contrib_SparseEmbedding", 1)
def embedding(g: Draw) -> Symbol:
    rows, width = g.n(5, 9), g.n()
    ids = g.index(
        g.ns(g.n(1, 2), 3, 4),
        *((-2, rows + 3) if g.k == 4 else (0, rows - 1)),
        g.cycle("float32", "int32", "int64"),
    )
    weight = (
        g.op("cast_storage", g.w((rows, width)), stype="row_sparse")
        if "Sparse" in g.name
        else g.w((rows, width))
    )
    return g(ids, weight, input_dim=rows, output_dim=width, dtype=g.dtype)


def coordinates(g: Draw, shape: Shape, count: int) -> Symbol:
    """Indices of `count` different cells, one row an axis."""
    return g.feed(
        np.unravel_index(g.perm(math.prod(shape))[:count], shape), g.pick("float32", "int32")
    )


@cases("SequenceMask SequenceLast", 6, "i32")
@cases("SequenceReverse", 4)
def sequence(g: Draw) -> Symbol:
    shape, use = g.ns(g.n(2 + (g.name == "SequenceReverse"), 3), 3, 4), g.cycle(True, True, OMIT)
    axis = OMIT if g.name == "SequenceReverse" else g.cycle(OMIT, 1)
    time = default(axis, 0)
    x = g.x(shape)
    return g(
        x,
        g.index((shape[1 - time],), 1, shape[time]) if on(use) else OMIT,
        use_sequence_length=use,
        axis=axis,
        value=g.maybe(g.n(-9, 9)) if g.name == "SequenceMask" else OMIT,
    )


table(
    "diag",
    5,
    lambda g: g(
        g.x(g.ns(g.cycle(1, 2, 2, 3, 3), 3, 4)),
        k=g.maybe(g.n(-1, 1)),
        **({"axis1": 2, "axis2": 0} if g.k == 4 else {}),
    ),
)
table(
    "_np_diag _np_diagflat _npi_tril", 2, lambda g: g(g.x(g.ns(g.cycle(2, 1), 2, 3)), k=g.n(-1, 1))
)
table(
    "_np_diagonal _np_trace",
    2,
    lambda g: g(g.x(g.ns(3, 3, 4)), offset=g.n(-1, 1), axis1=g.cycle(0, 2), axis2=1),
)
table("_npi_diag_indices_from", 1, lambda g: g(g.x((g.n(),) * 2)))
table(
    "_npi_insert_scalar", 1, lambda g: g(g.x(s := g.ns(2)), g.x(s[1:]), int_ind=g.n(0, 2), axis=0)
)
table(
    "_npi_insert_slice",
    1,
    lambda g: g(g.x(s := g.ns(2, 4, 5)), g.x((2, s[1])), start=g.n(0, 1), stop=4, step=2, axis=0),
)
table(
    "_npi_insert_tensor",
    1,
    lambda g: g(g.x(s := g.ns(2, 4, 5)), g.x((2, s[1])), g.feed(g.perm(4)[:2], "int64"), axis=0),
)
table("batch_take", 2, lambda g: g(g.x(s := g.ns(2)), g.index(s[:1], 0, s[1] - 1, "int32")))
table(
    "one_hot",
    5,
    lambda g: g(
        g.index(g.ns(g.n(1, 2), 3, 4), g.cycle(0, -2), g.cycle(3, 6), g.pick("float32", "int32")),
        depth=g.n(4, 5),
        on_value=g.maybe(g.n(2, 5)),
        off_value=g.maybe(-1),
        dtype=g.cycle(OMIT, OMIT, "int32", "float32"),
    ),
)
table(
    "gather_nd",
    4,
    lambda g: g(
        g.x(g.ns(3, 3, 4)),
        g.index((g.cycle(2, 1, 3), *g.ns(g.n(1, 2))), 0, 2, g.pick("float32", "int32")),
    ),
    "i32",
)
table(
    "scatter_nd",
    3,
    lambda g: g(g.x((3, *(s := g.ns(g.cycle(2, 3)))[2:])), coordinates(g, s[:2], 3), shape=s),
)
table(
    "_scatter_set_nd",
    1,
    lambda g: g(g.x(s := g.ns(2)) * 1, g.x((3,)), coordinates(g, s, 3), shape=s),
)
table("_ravel_multi_index", 2, lambda g: g(coordinates(g, s := g.ns(g.cycle(2, 3)), 4), shape=s))
table(
    "_unravel_index",
    2,
    lambda g: g(g.index((4,), 0, math.prod(s := g.ns(g.cycle(2, 3))) - 1), shape=s),
)
table(
    "_contrib_index_copy",
    2,
    lambda g: g(
        g.x((5, n := g.n())), g.feed(g.perm(5)[:2], g.cycle("float32", "int64")), g.x((2, n))
    ),
)
table("_contrib_index_array", 2, lambda g: g(g.x(g.ns(3, 2, 3)), axes=g.cycle(OMIT, g.axes(3))))
table(
    "_contrib_boolean_mask",
    2,
    lambda g: g(g.x(s := g.ns(g.cycle(2, 3), 3, 4)), g.among((0, 1), s[:1])),
)
table(
    "_npi_boolean_mask_assign_scalar",
    1,
    lambda g: g(g.x(s := g.ns(2)) * 1, g.mask(s), value=g.real(), start_axis=0),
)
table(
    "_npi_boolean_mask_assign_tensor",
    1,
    lambda g: g(g.x(s := g.ns(2)) * 1, g.mask(s), g.x((1,)), start_axis=0),
)
table(
    "_sparse_retain",
    1,
    lambda g: g.op(
        "cast_storage",
        g(
            g.op("cast_storage", g.x((5, g.n())), stype="row_sparse"),
            g.feed(sorted(g.perm(5)[:2]), "int64"),
        ),
        stype="default",
    ),
)
table(
    "_contrib_getnnz",
    2,
    lambda g: g(g.op("cast_storage", g.among(LEVELS), stype="csr"), axis=g.cycle(OMIT, 1)),
)


@cases("_npi_insert_scalar _npi_insert_slice _npi_insert_tensor", 5, "i32")
def insert(g: Draw) -> Symbol:
    shape, axis = g.ns(3, 3, 4), g.cycle(1, -1, None)
    count, places, attrs = g.pick(1, 3), OMIT, {}
    if g.name.endswith("scalar"):
        count, attrs = 1, {"int_ind": g.n(-3, 3)}
    elif g.name.endswith("slice"):
        attrs = {"start": 2, "stop": None if count == 3 else 1, "step": -1}
    else:
        places = g.index((count,), -3, 3, "int64")
    sizes = (count,) if axis is None else along(shape, axis, count)
    if g.name.endswith("scalar") and axis is not None:
        sizes = (2, *np.delete(shape, axis))
    return g(g.x(shape), g.x(sizes), places, axis=axis, **attrs)


table(
    "take",
    2,
    lambda g: g(g.x((4, 2)), g.x((9,), -6, 6), mode=g.cycle("clip", "wrap")),  # with fractions
)
table("gather_nd", 2, lambda g: g(g.x(g.ns(3, 3, 4)), g.x((2, 6), -2, 2)))
table("one_hot", 1, lambda g: g(g.x((12,), -2, 4), depth=3))
table("pick", 2, lambda g: g(g.x((4,)), g.index((1,), 0, 3), axis=0, keepdims=g.cycle(False, True)))
table("pick", 1, lambda g: g(g.x((2, 3, 4)), g.index((2, 1, 4), 0, 2), axis=1))
table("batch_take", 1, lambda g: g(g.x((6, 4)), g.index((6,), -2, 6, "int32")))
table("_unravel_index", 1, lambda g: g(g.index((6,), 0, 40), shape=g.ns(2)), "i32")
table(
    "SequenceMask SequenceReverse",
    1,
    lambda g: g(g.x((3, 4, 2)), g.feed(g.perm(4)), use_sequence_length=True),  # one is empty
    "f16",
)
table("_np_trace", 1, lambda g: g(g.x(g.ns(2, 3, 4)), offset=g.n(-1, 1)), "i32")
table("_np_diagonal", 2, lambda g: g(g.x(g.ns(4, 3, 4)), offset=g.n(-2, 2), axis1=-1, axis2=1))
table("diag", 2, lambda g: g(g.x(g.ns(1)), k=g.cycle(2, -2)), "i32")
table("_npi_tril", 1, lambda g: g(g.x(g.ns(3)), k=g.n(-2, 2)), "i32")
table(
    "_npi_boolean_mask_assign_tensor",
    3,
    lambda g: g(
        g.x((2, 2, 3, 4)) * 1,
        g.mask((2, 3)),
        g.x(g.cycle((2, 3, 4), (2, 1, 4), (2, 4))),
        start_axis=1,
    ),
)
