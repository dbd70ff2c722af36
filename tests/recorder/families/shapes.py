"""Reshaping, slicing, joining and padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mxnet.symbol import Symbol

from tests.recorder.draw import (
    OMIT,
    Draw,
    Shape,
    along,
    cases,
    default,
    on,
    table,
)


@cases("Reshape", 24, "f16 i32 u8")
def reshape(g: Draw) -> Symbol:
    a, b, c = g.ns(3, 2, 3)
    return g(
        g.x((a, 2 * b, c, 2)),
        **g.cycle(
            *(
                {"shape": s}
                for s in (
                    (-1,),
                    (0, -1),
                    (0, 0, -1),
                    (-1, 0),
                    (2 * b, a, 2, c),
                    (-2,),
                    (0, -2, 1),
                    (-3, -2),
                    (0, -3, 0),
                    (-3, -3),
                    (0, -4, 2, -1, -2),
                    (0, -4, -1, b, 0, 0),
                    (-4, 1, -1, -3, 0),
                    (-1, 1, 0, 0),
                    (0, -1, -2),
                    [0, -4, b, 2, -3],
                )
            ),
            *(
                {"shape": s, "reverse": True}
                for s in ((-1, 0), (-1, 0, 0), (-2, -3), (0, -3, 0), (-1, -3), (-3, 0, -1))
            ),
            {"target_shape": (a, 0)},
            {"target_shape": (1, 4 * b, c), "keep_highest": True},
        ),
    )


def slice_attrs(g: Draw, shape: Shape) -> dict[str, Any]:
    spans: list[tuple[int | None, ...]] = []
    for size in shape:
        lo, hi = g.n(0, 1), g.n(size - 1, size)
        step = g.cycle(None, g.pick(None, 1, 2), g.pick(-1, -2), g.pick(None, 2, -1))
        if step and step < 0:
            spans.append((g.pick(None, hi - 1, hi - 1 - size), g.pick(None, 0, -size), step))
        else:
            spans.append((g.pick(None, lo, lo - size), g.pick(None, hi, -1), step))
    begin, end, steps = zip(*spans, strict=False)
    return {"begin": begin, "end": end, "step": steps if any(steps) else g.pick(OMIT, (), steps)}


@cases("_slice_assign", 4)
def slice_assign(g: Draw) -> Symbol:
    shape = g.ns(2, 4, 5)
    x, attrs = g.x(shape), slice_attrs(g, shape)
    return g(x, g.x(g.shape_of(g.op("slice", x, **attrs))), **attrs)


@cases("Concat", 8, "f16 i32 u8")
@cases("_npi_concatenate _rnn_param_concat", 2)
def concat(g: Draw) -> Symbol:
    shape = g.ns(1 if "rnn" in g.name else g.n(2, 4), 2, 3)
    dim, count = (
        0 if "rnn" in g.name else g.cycle(g.axis(len(shape)), OMIT, -1, 0),
        g.cycle(2, 3, 2, 1, 4),
    )
    key, fallback = ("axis", 0) if "_npi" in g.name else ("dim", 1)
    return g(
        *(g.x(along(shape, default(dim, fallback), g.n(1, 3))) for _ in range(count)),
        num_args=count,
        **{key: dim},
    )


@cases("SliceChannel", 8, "i32")
def split(g: Draw) -> Symbol:
    axis, count, squeeze = g.cycle(OMIT, g.axis(3), -1), g.n(2, 3), g.cycle(OMIT, True, False, True)
    shape = along(g.ns(3, 2, 3), default(axis, 1), count * (1 if on(squeeze) else g.n(1, 2)))
    parts = g(g.x(shape), axis=axis, num_outputs=count, squeeze_axis=squeeze)
    return parts[count - 1] if g.k == 6 else parts


@cases("_split_v2", 4)
@cases("_npi_hsplit _npi_dsplit", 2)
def split_v2(g: Draw) -> Symbol:
    axis = {"_npi_hsplit": 1, "_npi_dsplit": 2}.get(g.name, g.n(0, 2))
    where = g.cycle(
        {"indices": (0, g.n(1, 2), g.n(3, 5))},
        {"indices": (), "sections": g.n(2, 3)},
        {"indices": (0, g.n(1, 5))},
        {"indices": (), "sections": 6, "squeeze_axis": True},
    )
    return g(g.x(along(g.ns(3, 2, 3), axis, 6)), axis=axis, **where)


@cases("Pad", 12, "f16 f64")
def pad(g: Draw) -> Symbol:
    rank = g.cycle(2, 2, 2, 3, every=3)
    return g(
        g.x((1, 2, *g.ns(rank, 3, 6 - rank))),
        mode=g.cycle("constant", "edge", "reflect"),
        pad_width=(0, 0, 0, 0, *g.ns(2 * rank, 0, 4 - rank)),
        constant_value=g.maybe(g.real()),
    )


@cases("Crop", 8)
def crop(g: Draw) -> Symbol:
    size, like = g.ns(2, 2, 4), g.cycle(True, False)
    x, place = (
        g.x((1, 2, *g.ns(2, 6, 7))),
        g.cycle(
            {"offset": g.ns(2, 0, 2)}, {"center_crop": True}, {}, {"center_crop": True}, every=2
        ),
    )
    return (
        g(x, g.x((1, 1, *size)), num_args=2, **place)
        if like
        else g(x, num_args=1, h_w=size, **place)
    )


@cases("slice", 8)
def slice_beyond_the_ends(g: Draw) -> Symbol:
    steps = tuple(g.pick(1, 2, -1, -3) for _ in range(2))
    ends = [(g.pick(-9, 0, 1), g.pick(9, 2**31 - 1))[:: 1 if step > 0 else -1] for step in steps]
    begin, end = zip(*ends, strict=False)
    return g(g.x(g.ns(2, 3, 5)), begin=begin, end=end, step=steps)


CHAIN_STEPS: tuple[Callable[[Draw, Symbol], Symbol], ...] = (  # each keeps three axes
    lambda g, x: g.op("Reshape", g.op("Concat", x, -x, dim=0, num_args=2), shape=(-4, -1, 2, -3)),
    lambda g, x: g.op("Reshape", x, shape=g.pick((-3, 0, 1), (0, -1, 1), (1, -1, 0))),
    lambda g, x: g.op("transpose", x, axes=g.perm(3)),
    lambda g, x: g.op("slice", x, begin=(None, -3), end=(2, None), step=(1, g.n(1, 2))),
    lambda g, x: g.op("SliceChannel", g.op("tile", x, reps=(2,)), axis=2, num_outputs=2)[1],
    lambda g, x: g.op("slice_like", g.op("repeat", x, repeats=2, axis=g.axis(3)), x),
    lambda g, x: g.op("broadcast_like", g.op("slice_axis", x, axis=1, begin=-1, end=None), x),
    lambda g, x: g.op("reshape_like", g.op("Flatten", x), x) + g.op("_zeros", shape=(0, 0, 0)),
    lambda g, x: x + g.op("_contrib_arange_like", x),
)


@cases("chain", 24)
def chain(g: Draw) -> Symbol:
    """With free axes, each step has to work with the sizes that the last one derived."""
    x = g.x(g.ns(3, 1, 4))
    for _ in range(4):
        x = g.pick(*CHAIN_STEPS)(g, x)
    return x


def stacked(g: Draw, shape: Shape, **attrs: Any) -> Symbol:
    count = g.n(2, 3)
    return g(*(g.x(shape) for _ in range(count)), num_args=count, **attrs)


table("Flatten", 3, lambda g: g(g.x(g.ns(g.cycle(4, 2, 1), 2, 3))), "i32")
table("Reshape", 1, lambda g: g(g.x(g.ns(3)), shape="(0L, -1L)"))  # as Python 2 wrote it
table("_np_reshape", 2, lambda g: g(g.x(s := g.ns(3)), newshape=g.cycle((-1, s[0]), s[::-1])))
table(
    "_npx_reshape",
    6,
    lambda g: g(
        g.x((g.n(), 1, 4, g.n())),
        reverse=g.k == 5,
        newshape=g.cycle(
            (-2, -1), (-2, -3, -4), (-5, -5), (-2, -2, -6, 2, -1, -2), (-1, 2), (-1, -2)
        ),
    ),
)
table("reshape_like", 2, lambda g: g(g.x(s := g.ns(3)), g.x((s[2], s[0] * s[1]))))
table(
    "reshape_like",
    3,
    lambda g: g(
        g.x(((s := g.ns(3))[0] * s[1], s[2])),
        g.x((2, s[0], s[1])),
        lhs_begin=g.pick(0, -2),
        lhs_end=g.pick(1, -1),
        rhs_begin=g.pick(1, -2),
        rhs_end=g.pick(None, 3),
    ),
)
table(
    "transpose",
    5,
    lambda g: g(
        g.x(g.ns(r := g.n(3, 4), 2, 3)), axes=g.cycle(g.perm(r), OMIT, g.perm(r), (), g.perm(r))
    ),
    "f16 i64 u8",
)
table("_np_transpose", 2, lambda g: g(g.x(g.ns(3)), axes=g.cycle(g.perm(3), None)))
table(
    "SwapAxis", 4, lambda g: g(g.x(g.ns(3)), dim1=g.cycle(OMIT, g.axis(3)), dim2=g.pick(1, 2, -1))
)
table(
    "_np_moveaxis",
    2,
    lambda g: g(g.x(g.ns(3)), source=g.perm(3)[: g.k + 1], destination=g.perm(3)[: g.k + 1]),
)
table("expand_dims", 4, lambda g: g(g.x(g.ns(2)), axis=g.cycle(g.axis(3), -1)))
table(
    "squeeze _np_squeeze",
    4,
    lambda g: g(g.x((1, g.n(), 1, g.n())), axis=g.cycle(OMIT, g.pick(0, 2), (0, 2), -2)),
)
table("squeeze", 1, lambda g: g(g.x((1,) * g.n())))
table(
    "_np_atleast_1d _np_atleast_2d _np_atleast_3d", 1, lambda g: g(g.x(g.ns(g.n(1, 2))), num_args=1)
)
table(
    "slice",
    16,
    lambda g: g(g.x(s := g.ns(g.n(2, 3), 3, 5)), **slice_attrs(g, s[: g.n(1, 3)])),
    "i32 f16",
)
table(
    "_slice_assign_scalar",
    3,
    lambda g: g(g.x(s := g.ns(2, 4, 5)), scalar=g.real(), **slice_attrs(g, s)),
)
table(
    "slice_axis",
    6,
    lambda g: g(
        g.x(g.ns(3, 3, 4)), axis=g.axis(3), begin=g.cycle(g.n(0, 1), -3), end=g.cycle(None, -1, 3)
    ),
    "i64",
)
table(
    "slice_like",
    4,
    lambda g: g(g.x(g.ns(3, 3, 4)), g.x(g.ns(3, 1, 3)), axes=g.cycle(OMIT, g.axes(3), (), (0, -1))),
)
table("stack _npi_stack", 3, lambda g: stacked(g, g.ns(2), axis=g.cycle(OMIT, g.axis(3), -1)))
table(
    "vstack hstack dstack column_stack",
    2,
    lambda g: stacked(g, g.ns(g.cycle(2, 1))),
    prefix="_npi_",
)
table("tile", 4, lambda g: g(g.x(g.ns(2, 2, 3)), reps=g.ns(g.cycle(2, 1, 3), 1, 3)), "i32")
table(
    "repeat",
    4,
    lambda g: g(g.x(g.ns(3, 2, 3)), repeats=g.n(2, 3), axis=g.cycle(g.axis(3), OMIT, -1, 0)),
    "i32",
)
table(
    "reverse _npi_flip", 3, lambda g: g(g.x(g.ns(3)), axis=g.cycle(g.n(0, 2), (0, 2), (g.n(0, 2),)))
)
table(
    "_np_roll",
    3,
    lambda g: g(
        g.x(g.ns(3)),
        **g.cycle(
            {"shift": g.n(1, 5)},
            {"shift": -g.n(1, 5), "axis": g.axis(3)},
            {"shift": g.ns(2), "axis": (0, 2)},
        ),
    ),
)
table("_npi_rot90", 3, lambda g: g(g.x(g.ns(3)), k=g.cycle(1, 2, -1), axes=g.perm(3)[:2]))
table(
    "broadcast_to",
    3,
    lambda g: g(g.x((1, n := g.n(), 1)), shape=(g.n(), g.cycle(0, n), g.n())),
    "i32",
)
table("_npi_broadcast_to", 2, lambda g: g(g.x(g.thin(s := g.ns(3))[g.k :]), shape=s))
table(
    "broadcast_axis",
    3,
    lambda g: g(
        g.x((1, g.n(), 1)), axis=g.cycle(0, (0, 2), 2), size=g.cycle(g.n(), g.ns(2), g.n())
    ),
)
table("broadcast_like", 2, lambda g: g(g.x(g.thin(s := g.ns(3))), g.x(s)))
table(
    "broadcast_like",
    2,
    lambda g: g(
        g.x((1, g.n(), 1)),
        g.x(g.ns(2)),
        lhs_axes=g.cycle((0, 2), (-1,)),
        rhs_axes=g.cycle((1, 0), (0,)),
    ),
)
table(
    "depth_to_space",
    3,
    lambda g: g(g.x((1, 2 * (b := g.cycle(2, 3)) ** 2, *g.ns(2, 1, 3))), block_size=b),
)
table(
    "space_to_depth",
    3,
    lambda g: g(g.x((1, 2, (b := g.cycle(2, 3)) * g.n(1, 2), 2 * b)), block_size=b),
)
table(
    "_npi_pad",
    6,
    lambda g: g(
        g.x(g.ns(2, 3, 4)),
        pad_width=(g.ns(2, 1, 2), g.ns(2, 0, 2)),
        constant_value=g.real() if g.k == 0 else OMIT,
        mode=g.cycle("constant", "edge", "reflect", "symmetric", "maximum", "minimum"),
    ),
)

table("_npi_concatenate", 1, lambda g: g(g.x(g.ns(2)), g.x(g.ns(3)), num_args=2, axis=None), "i32")
table("_split_v2", 2, lambda g: g(g.x((2, g.n(7, 11))), indices=(), sections=g.n(3, 5)))
table("_npi_hsplit", 1, lambda g: g(g.x((6,)), indices=(0, g.n(1, 5))))
table("SliceChannel", 1, lambda g: g(g.x(g.ns(2)), num_outputs=1))
table("slice_like", 2, lambda g: g(g.x(g.ns(2, 4, 5)), g.x(g.ns(3, 1, 3)), axes=(g.cycle(-1, 0),)))
table("_npi_flip", 2, lambda g: g(g.x(g.ns(3)), axis=g.cycle(None, ())))
table("_npi_rot90", 2, lambda g: g(g.x(g.ns(3)), k=g.cycle(4, 7), axes=(-1, 0)))
table("_np_roll", 1, lambda g: g(g.x(g.ns(3)), shift=g.n(5, 9), axis=(0, -1)))
table("_np_squeeze", 1, lambda g: g(g.x((1, 1))))
table("_npi_broadcast_to", 1, lambda g: g(g.x((g.n(), 1)), shape=(2, -2, g.n())))
table("tile", 1, lambda g: g(g.x(g.ns(2)), reps=()))
table(
    "_npi_pad",
    8,
    lambda g: g(
        g.x(g.ns(3, 1, 3)),
        pad_width=tuple(g.ns(2, 0, 7) for _ in range(3)),
        mode=g.cycle("reflect", "symmetric", "maximum", "edge"),
    ),
    "i32",
)
table("_npi_pad", 2, lambda g: g(g.x((4,)), pad_width=g.ns(2), mode=g.cycle("constant", "edge")))
