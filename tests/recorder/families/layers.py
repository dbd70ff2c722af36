"""Layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import mxnet as mx
from mxnet.symbol import Symbol

from tests.recorder.draw import (
    OMIT,
    Builder,
    Draw,
    Shape,
    along,
    cases,
    default,
    on,
    table,
    window,
)


@cases("FullyConnected", 9, "f64")
def fully_connected(g: Draw) -> Symbol:
    shape, flatten, no_bias, units = (
        g.ns(g.cycle(2, 3, 4), 2, 3),
        g.cycle(OMIT, False, True, every=3),
        g.flag(),
        g.n(),
    )
    weight = g.w((units, shape[-1] if flatten is False else math.prod(shape[1:])))
    return g(
        g.x(shape),
        weight,
        OMIT if on(no_bias) else g.w((units,)),
        num_hidden=units,
        flatten=flatten,
        no_bias=no_bias,
    )


@cases("Convolution", 36, "f64")
@cases("Convolution_v1", 3)
def convolution(g: Draw) -> Symbol:
    rank = 2 if "v1" in g.name else g.cycle(2, 2, 1, 2, 3, 2)
    size, attrs = window(g, rank, "v1" not in g.name)
    groups, per_group, filters = g.cycle(
        (1, g.n(1, 3), g.n(1, 3)), (2, 2, 2 * g.n(1, 2)), (3, 1, 3), (2, 1, 4), (1, 2, 3)
    )
    no_bias, layout = g.flag(), g.pick(OMIT, OMIT, "NC" + "DHW"[-rank:])
    return g(
        g.x((g.n(1, 2) if rank < 3 else 1, groups * per_group, *size)),
        g.w((filters, per_group, *attrs["kernel"])),
        OMIT if on(no_bias) else g.w((filters,)),
        num_filter=filters,
        num_group=groups if groups > 1 else g.maybe(1),
        no_bias=no_bias,
        layout=layout,
        **attrs,
    )


@cases("Convolution", 3)
def convolution_spellings(g: Draw) -> Symbol:
    """Attribute text as older versions and the other language bindings wrote it."""
    pair, true = g.cycle(("({0},{0})", "1"), ("({0}L, {0}L)", "True"), ("[{0},{0}]", "true"))
    return g(
        g.x((1, 2, *g.ns(2, 4, 6))),
        g.w((2, 2, 3, 3)),
        kernel=pair.format(3),
        stride=pair.format(2),
        pad=pair.format(1),
        dilate="()",
        num_filter=2,
        no_bias=true,
        workspace=512,
        cudnn_tune="off",
    )


@cases("Deconvolution", 35, "f64")
def deconvolution(g: Draw) -> Symbol:
    rank = g.cycle(2, 2, 1, 2, 2, 3, 2)
    size, (_, attrs) = g.ns(rank, 2, 4 if rank < 3 else 2), window(g, rank)
    groups, no_bias, kind = (
        g.cycle(1, 2, 1),
        g.pick(OMIT, False, False, True),
        g.cycle("plain", "adj", "target", "plain"),
    )
    if rank == 3:  # all that the CPU kernel supports
        kind, attrs["dilate"] = "plain", OMIT
    if kind != "plain":
        attrs["stride"] = g.ns(rank, 2, 3 if rank < 3 else 2)
    if kind == "adj":
        attrs["adj"] = tuple(g.n(1, stride - 1) for stride in attrs["stride"])
    if kind == "target":
        spans = zip(
            size,
            attrs["stride"],
            attrs["kernel"],
            default(attrs["dilate"], (1,) * rank),
            strict=False,
        )
        attrs["target_shape"] = tuple(
            s * (n - 1) + d * (k - 1) + 1 - g.n(0, min(2, k - 1)) for n, s, k, d in spans
        )
    channels, filters = groups * g.n(1, 2), groups * g.n(1, 2)
    return g(
        g.x((1, channels, *size)),
        g.w((channels, filters // groups, *attrs["kernel"])),
        g.w((filters,)) if no_bias is False else OMIT,
        num_filter=filters,
        num_group=groups if groups > 1 else OMIT,
        no_bias=no_bias,
        **attrs,
    )


def pooling(
    ranks: Shape,
    convention: Any = OMIT,
    channels_last: bool = False,
    kinds: Sequence[str] = ("max", "avg", "avg", "sum", "lp"),
    global_pool: Any = OMIT,
) -> Builder:
    def build(g: Draw) -> Symbol:
        rank, kind = g.cycle(*ranks), g.cycle(*kinds)
        size, attrs = window(g, rank, dilate=False)
        if (
            convention is not OMIT
        ):  # sizes that the stride does not divide, so that rounding up matters
            kernel = g.ns(rank, 2, 3)
            pads = (
                (0, 0, 0)
                if convention == "same"
                else g.pick((0,) * rank, g.ns(rank, 0, 1), (1,) * rank)
            )
            size, attrs = (
                tuple(k + (g.pick(1, 3) if rank < 3 else 1) for k in kernel),
                {"kernel": kernel, "stride": (2,) * rank, "pad": pads},
            )
        if on(global_pool):
            attrs = g.pick(attrs, {"kernel": (1,) * rank}, {})
        if kind == "avg" and "v1" not in g.name:
            attrs["count_include_pad"] = g.cycle(False, OMIT, False, True)
        spatial = "DHW"[-rank:]
        return g(
            g.x(
                (1, *size, 2) if channels_last else (1, 2, *size), 0.1 if kind == "lp" else -2, 1.5
            ),
            global_pool=global_pool,
            pool_type=g.maybe(kind) if kind == "max" else kind,
            p_value=g.n(1, 3) if kind == "lp" else OMIT,
            pooling_convention=convention,
            layout=f"N{spatial}C" if channels_last else OMIT,
            **attrs,
        )

    return build


table("Pooling", 20, pooling((2, 2, 1, 2, 3, 2)), "f16 f64")
table("Pooling", 25, pooling((2, 2, 1, 2, 3, 2), "full"))
table("Pooling", 4, pooling((1,), "same", kinds=("max",)))
table("Pooling", 10, pooling((2, 1, 2, 3), global_pool=True))
table("Pooling", 6, pooling((2, 2, 1, 3), channels_last=True))
table("Pooling", 2, pooling((2,), "full", channels_last=True, kinds=("max", "avg")))
table("Pooling", 2, pooling((2,), channels_last=True, kinds=("max", "avg"), global_pool=True))
table("Pooling_v1", 3, pooling((2,), kinds=("max", "avg", "sum")))
table("Pooling_v1", 2, pooling((2,), "full", kinds=("max", "avg")))


def norm_weights(g: Draw, channels: int) -> list[Symbol]:
    """Gamma, beta, mean and variance. Variances are small enough for a wrong epsilon to show."""
    dtype = "float32" if g.dtype == "float16" else None
    return [g.w((channels,), lo, hi, dtype) for lo, hi in ((0.5, 2), (-1, 1), (-1, 1), (0.02, 0.4))]


@cases("BatchNorm", 18, "f16 f64")
@cases("_contrib_SyncBatchNorm BatchNorm_v1 _contrib_BatchNormWithReLU", 3)
def batch_norm(g: Draw) -> Symbol:
    plain = g.name == "BatchNorm"
    shape = g.ns(g.pick(4, 4, 4, 2, 3, 5) if plain else 4, 2, 3)
    axis = g.cycle(OMIT, OMIT, 1, -1, len(shape) - 1, 0, every=3) if plain else OMIT
    return g(
        g.x(shape),
        *norm_weights(g, shape[default(axis, 1)]),
        axis=axis,
        fix_gamma=g.cycle(OMIT, False, True),
        eps=g.pick(OMIT, OMIT, 1e-5, 2e-5, 0.01),
        use_global_stats=g.flag(),
        key="bn" if "Sync" in g.name else OMIT,
    )


@cases("LayerNorm", 7, "f16 f64")
@cases("InstanceNorm GroupNorm", 4)
def feature_norm(g: Draw) -> Symbol:
    shape = along(g.ns(g.cycle(4, 3), 2, 3), 1, 4)
    if g.name == "LayerNorm":
        attrs = {"axis": g.cycle(OMIT, g.axis(len(shape)), 1)}
        size = shape[default(attrs["axis"], -1)]
    elif g.name == "GroupNorm":  # gamma and beta have one value a group
        attrs = {"num_groups": g.cycle(2, OMIT, 4)}
        size = default(attrs["num_groups"], 1)
    else:
        attrs, size = {}, 4
    return g(
        g.x(shape, -0.5, 0.5),
        g.w((size,), 0.5, 2),
        g.w((size,)),
        eps=g.cycle(OMIT, g.real(0.002, 0.05)),
        **attrs,
    )


@cases("UpSampling", 8)
def upsample_nearest(g: Draw) -> Symbol:
    scale, (h, w), mode = g.n(2, 3), g.ns(2, 1, 3), g.cycle(OMIT, OMIT, "concat", "sum")
    inputs = [g.x((1, 2, h, w))] + (
        [] if mode is OMIT else [g.x((1, 2, *g.pick((h, w), (h * scale, w * scale))))]
    )
    return g(
        *inputs, scale=scale, sample_type="nearest", multi_input_mode=mode, num_args=len(inputs)
    )


@cases("UpSampling", 3)
def upsample_bilinear(g: Draw) -> Symbol:
    scale = g.cycle(2, 3, 4)
    kernel = 2 * scale - scale % 2
    return g(
        g.x((1, 2, *g.ns(2, 2, 3))),
        g.w((2, 1, kernel, kernel)),
        scale=scale,
        sample_type="bilinear",
        num_filter=2,
        num_args=2,
    )


@cases("_contrib_BilinearResize2D", 20)
def bilinear_resize(g: Draw) -> Symbol:
    scales = {"scale_height": g.pick(0.5, 1.5, 2.0), "scale_width": g.pick(0.75, 1.5, 2.0)}
    attrs = g.cycle(
        {"height": g.n(2, 8), "width": g.n(2, 8)},
        {"height": 1, "width": g.n(5, 8), "mode": "size"},
        scales,
        {"mode": "odd_scale", **scales},
        {"mode": "like"},
        {"height": g.n(7, 9), "width": g.n(7, 9)},
        *({"mode": f"to_{parity}_{way}"} for parity in ("even", "odd") for way in ("down", "up")),
    )
    x = g.x((1, 2, *g.pick((4, 5), (5, 4), (3, 6))))
    return g(
        x,
        g.x((1, 1, *g.ns(2, 2, 7))) if attrs.get("mode") == "like" else OMIT,
        align_corners=g.cycle(OMIT, False, every=10),
        **attrs,
    )


@cases("im2col col2im", 3)
def patches(g: Draw) -> Symbol:
    size, attrs = window(g, 2)
    if g.name == "im2col":
        return g(g.x((1, 2, *size)), **attrs)
    columns = g.op("im2col", mx.sym.var("image"), **attrs).infer_shape(image=(1, 2, *size))[1][0]
    return g(g.x(columns), output_size=size, **attrs)


table(
    "L2Normalization",
    8,
    lambda g: g(
        g.x(g.ns(g.cycle(4, 3, every=4), 2, 3)),
        mode=g.cycle(OMIT, "channel", "spatial", "instance"),
        eps=g.pick(OMIT, g.real(0.1, 1)),
    ),
    "f64",
)
table("L2Normalization", 2, lambda g: g(g.x(g.ns(2), *g.cycle((-2, 2), (-1e-5, 1e-5)))))
table(
    "LRN",
    6,
    lambda g: g(
        g.x((1, g.n(5, 7), 2, 3), -9, 9),
        nsize=g.cycle(3, 5),
        alpha=g.maybe(g.real(0.01, 0.5)),
        beta=g.maybe(g.real(0.4, 1)),
        knorm=g.maybe(g.real(1, 3)),
    ),
)
table(
    "_contrib_AdaptiveAvgPooling2D",
    10,
    lambda g: g(
        g.x((1, 2, *g.cycle((6, 4), g.ns(2, 5, 7), every=5))),
        output_size=g.cycle(OMIT, 1, 2, (3, 2), g.ns(2, 3, 8)),
    ),
)
table(
    "_contrib_hawkesll",
    1,
    lambda g: g(
        g.x((2, 3), 0.5, 1.5),
        g.x((3,), 0.1, 0.5),
        g.x((3,), 1, 2),
        g.x((2, 3), 0, 1),
        g.x((2, 4), 0.1, 1),
        g.index((2, 4), 0, 2, "int32"),
        g.index((2,), 2, 4),
        g.x((2,), 5, 6),
    ),
)
