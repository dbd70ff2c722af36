"""Layout graphs: channels-last models that transpose around channels-first layers."""

from __future__ import annotations

from collections.abc import Callable

import mxnet as mx
from mxnet.symbol import Symbol

from tests.recorder.draw import (
    OMIT,
    Draw,
    Shape,
    along,
    cases,
)


def channels_first_layer(g: Draw, x: Symbol) -> Symbol:
    """A layer that keeps its input's shape."""
    channels, kind = g.shape_of(x)[1], g.pick("conv", "conv", "depthwise", "pool", "norm")
    if kind == "norm":
        return g.op(
            "BatchNorm", x, *(g.w((channels,), 0.5, 1.5) for _ in range(4)), fix_gamma=False
        )
    kernel, pads = g.pick(((3, 3), (1, 1)), ((1, 3), (0, 1)), ((3, 1), (1, 0)))
    if kind == "pool":
        return g.op("Pooling", x, kernel=kernel, pad=pads, pool_type=g.pick("max", "avg"))
    groups = channels if kind == "depthwise" else 1
    return g.op(
        "Convolution",
        x,
        g.w((channels, channels // groups, *kernel), -0.4, 0.4),
        g.w((channels,)),
        kernel=kernel,
        pad=pads,
        num_filter=channels,
        num_group=groups,
    )


def relayout(g: Draw, x: Symbol, source: str, target: str) -> Symbol:
    return g.op("transpose", x, axes=tuple(map(source.index, target)))


LAYOUT_STEPS: tuple[Callable[[Draw, Symbol, Shape], Symbol], ...] = (  # each keeps four axes
    lambda g, x, s: g.op("Activation", x * g.real(), act_type=g.pick("relu", "sigmoid", "tanh")),
    lambda g, x, s: g.op("broadcast_add", x, g.w((1, 1, 1, s[3]))),
    lambda g, x, s: g.op("broadcast_mul", x, g.w(s[g.n(2, 3) :])),
    lambda g, x, s: g.op("broadcast_sub", g.x(g.thin(s)), x),
    lambda g, x, s: g.op("elemwise_mul", x, g.x(s)),
    lambda g, x, s: g.op(
        "BatchNorm",
        x,
        *(g.w((s[3],), 0.5, 1.5) for _ in range(4)),
        axis=g.pick(3, -1),
        fix_gamma=g.flag(),
    ),
    lambda g, x, s: g.op("Concat", x, g.op("relu", x), dim=g.pick(3, -1, 1), num_args=2),
    lambda g, x, s: g.op("Concat", g.x(along(s, 3, 1)), x, dim=3, num_args=2),
    lambda g, x, s: g.op(
        "Pad",
        x,
        mode=g.pick("constant", "edge", "reflect"),
        pad_width=(0, 0, 0, 0, 1, 0, g.n(0, 1), 1),
    ),
    lambda g, x, s: g.op(
        "slice",
        x,
        begin=(None, 1, None, 0),
        end=(None, None, None, 2),
        step=(None, 1, g.pick(-1, 2), 1),
    ),
    lambda g, x, s: g.op("slice_axis", x, axis=g.pick(1, 2, 3, -1), begin=1, end=None),
    lambda g, x, s: g.op(
        g.pick("mean", "sum", "max"), x, axis=g.pick((1, 2), 3, -2), keepdims=True
    ),
    lambda g, x, s: g.op(
        "broadcast_mul",
        x,
        g.op("sigmoid", g.op("mean", x, axis=(0, 3), exclude=True, keepdims=True)),
    ),
    lambda g, x, s: g.op("expand_dims", g.op("sum", x, axis=g.n(1, 3)), axis=g.n(1, 3)),
    lambda g, x, s: g.op(g.pick("softmax", "log_softmax"), x, axis=g.pick(OMIT, 1, 2, 3)),
    lambda g, x, s: g.op("SliceChannel", x, axis=3, num_outputs=s[3])[g.n(0, s[3] - 1)],
    lambda g, x, s: g.op("Reshape", x, shape=g.pick((0, -3, 1, -1), (0, 0, s[3], s[2]))),
    lambda g, x, s: g.op("LeakyReLU", x, g.w((s[1],)), act_type="prelu"),
    lambda g, x, s: g.op("LayerNorm", x, g.w((s[3],)), g.w((s[3],)), eps=0.01),
    lambda g, x, s: g.op(
        "FullyConnected", x, g.w((3, s[3])), g.w((3,)), num_hidden=3, flatten=False
    ),
    lambda g, x, s: g.op("SwapAxis", g.op("reverse", x, axis=g.n(1, 3)), dim1=1, dim2=g.n(2, 3)),
)


@cases("layout", 5 * len(LAYOUT_STEPS))
def layout(g: Draw) -> Symbol:
    """Each step in each topology. With equal sides, a wrong permutation gives wrong values."""
    order = g.pick("NHWC", "NHWC", "NHWC", "NWHC", "NHCW")

    def layer(x: Symbol) -> Symbol:
        return relayout(g, channels_first_layer(g, relayout(g, x, order, "NCHW")), "NCHW", order)

    def step(x: Symbol) -> Symbol:
        return g.cycle(*LAYOUT_STEPS)(g, x, g.shape_of(x))

    stem = layer(g.x((g.n(1, 2), *g.pick((3, 3, 3), (4, 5, 3), (3, 4, 2)))))
    middle = step(stem)
    topology = g.cycle("chain", "fan-out", "diamond", "residual", "head", every=len(LAYOUT_STEPS))
    if topology == "chain":
        return layer(middle)
    if topology == "fan-out":
        return mx.sym.Group([layer(middle), stem, relayout(g, middle, order, "NCHW")])
    if topology == "diamond":
        return layer(
            g.op(
                "Concat",
                layer(middle),
                layer(g.op("relu", middle)),
                dim=order.index("C"),
                num_args=2,
            )
        )
    if topology == "residual":
        return g.op("relu", layer(middle) + middle)
    features = g.op("Flatten", layer(g.pick(*LAYOUT_STEPS)(g, stem, g.shape_of(stem))))
    return mx.sym.Group(
        [
            g.op(
                "FullyConnected",
                features,
                g.w((2, g.shape_of(features)[1])),
                num_hidden=2,
                no_bias=True,
            ),
            middle,
        ]
    )
