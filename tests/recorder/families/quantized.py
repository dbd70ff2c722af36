"""Small networks as MXNet's oneDNN backend fuses and quantizes them, and single int8 operators."""

from __future__ import annotations

import os
from typing import Any

import mxnet as mx
from mxnet.contrib.quantization import quantize_model
from mxnet.symbol import Symbol

from tests.recorder.draw import OMIT, Builder, Draw, cases, table

CHANNELS = 4


def on_onednn(build: Builder) -> Builder:
    """MXNet's other kernels round differently, and its fusion passes do nothing without these."""

    def guarded(g: Draw) -> Symbol:
        if os.environ["MXNET_MKLDNN_ENABLED"] == "0":
            raise RuntimeError("needs oneDNN")
        return build(g)

    return guarded


def quantize(g: Draw, symbol: Symbol, *, fuse: bool = True, **options: Any) -> Symbol:
    """Calibrated on smaller values than it is then given, so that some saturate."""
    symbol = symbol.get_backend_symbol("MKLDNN_QUANTIZE") if fuse else symbol
    arrays = {name: mx.nd.array(array) for name, array in g.weights.items()}
    aux = {name: arrays.pop(name) for name in symbol.list_auxiliary_states()}
    samples = {name: 0.9 * array for name, array in g.inputs.items()}
    symbol, arrays, aux = quantize_model(
        symbol,
        arrays,
        aux,
        data_names=list(samples),
        label_names=(),
        calib_data=mx.io.NDArrayIter(samples, batch_size=len(samples["data"])),
        **{"calib_mode": "naive", "quantized_dtype": "auto", "quantize_mode": "full", **options},
    )
    g.weights = {name: array.asnumpy() for name, array in {**arrays, **aux}.items()}
    return symbol.get_backend_symbol("MKLDNN_QUANTIZE") if fuse else symbol


def weight(g: Draw, *shape: int, reach: float = 1) -> Symbol:
    """MXNet quantizes only the arrays that are named like this."""
    return g.stored(g.values(shape, -reach, reach), suffix="_weight")


def image(g: Draw, low: float = -2) -> Symbol:
    return g.x((2, CHANNELS, *g.ns(2, 3, 5)), low)


def conv(g: Draw, x: Symbol, groups: int = 1) -> Symbol:
    bias = g.pick(True, False)
    return g.op(
        "Convolution",
        x,
        weight(g, CHANNELS, CHANNELS // groups, 3, 3, reach=0.4),
        weight(g, CHANNELS) if bias else OMIT,
        kernel=(3, 3),
        pad=(1, 1),
        num_filter=CHANNELS,
        num_group=groups,
        no_bias=not bias,
    )


def norm(g: Draw, x: Symbol) -> Symbol:
    statistics = [g.w((CHANNELS,), low, 1.5) for low in (0.5, -1, -1, 0.5)]
    return g.op("BatchNorm", x, *statistics, fix_gamma=g.flag(), eps=g.pick(OMIT, 1e-5))


def relu(g: Draw, x: Symbol) -> Symbol:
    return g.op("Activation", x, act_type="relu")


def dense(g: Draw, x: Symbol, width: int, size: int = 6, **attrs: Any) -> Symbol:
    bias = g.pick(True, True, False)
    weights = weight(g, size, width), weight(g, size) if bias else OMIT
    return g.op("FullyConnected", x, *weights, num_hidden=size, no_bias=not bias, **attrs)


def convolutional(g: Draw) -> Symbol:
    x = image(g, g.pick(-2, 0))
    return g.cycle(
        lambda: conv(g, x),
        lambda: relu(g, norm(g, conv(g, x))),
        lambda: norm(g, conv(g, x, groups=2)),
        lambda: relu(g, conv(g, x, groups=CHANNELS)),
        lambda: conv(g, x).clip(0, 1),
        lambda: g.op("LeakyReLU", conv(g, x)),
        lambda: norm(g, conv(g, y := conv(g, x))) + y,
        lambda: relu(g, (y := relu(g, conv(g, x))) + norm(g, conv(g, y))),
        lambda: relu(g, conv(g, y := conv(g, x)) + y),
        lambda: conv(g, y := relu(g, conv(g, x))) + y,
    )()


def fully_connected(g: Draw) -> Symbol:
    flatten = g.pick(True, False)
    hidden = dense(g, g.x((3, 2, 5)), 10 if flatten else 5, flatten=flatten)
    activations = (lambda x: x, lambda x: relu(g, x), mx.sym.abs, lambda x: x.clip(0, 1))
    sigmoid = lambda x: g.op("Activation", x, act_type="sigmoid")  # noqa: E731
    return dense(g, g.cycle(*activations, sigmoid)(hidden), 6, flatten=flatten)


def attention(g: Draw) -> Symbol:
    projected = dense(g, g.x((g.n(), 2, 5)), 5, 12, flatten=False)
    scores = g.op("_contrib_interleaved_matmul_selfatt_qk", projected, heads=2)
    return g.op("_contrib_interleaved_matmul_selfatt_valatt", projected, scores.softmax(), heads=2)


for op, count, build in (
    ("_sg_mkldnn_conv", 10, convolutional),
    ("_sg_mkldnn_fully_connected", 5, fully_connected),
    ("_sg_mkldnn_selfatt_qk", 2, attention),
):
    table(op, count, on_onednn(lambda g, build=build: build(g).get_backend_symbol("MKLDNN")))
    for options in ({}, {"quantize_granularity": "channel-wise"}, {"calib_mode": "none"}):
        if "calib_mode" not in options or build is not attention:  # which MXNet cannot run
            table(op, count, on_onednn(lambda g, b=build, o=options: quantize(g, b(g), **o)))


@cases("_sg_mkldnn_conv", 3)
@on_onednn
def signed_sum_over_unsigned(g: Draw) -> Symbol:
    """As in a pre-activation ResNet. The last layer makes the sum stay in integers."""
    shortcut = relu(g, conv(g, image(g)))
    return quantize(g, conv(g, conv(g, shortcut) + shortcut))


@cases("_contrib_quantized_pooling", 6)
@on_onednn
def pooling(g: Draw) -> Symbol:
    attrs = g.cycle(
        {"global_pool": True, "kernel": (1, 1)},
        {"kernel": (2, 2), "stride": (2, 2), "pooling_convention": "full"},
        {"kernel": (3, 3), "pad": (1, 1), "count_include_pad": g.flag()},
    )
    x = g.op("Pooling", image(g, g.pick(-2, 0)), pool_type=g.cycle("max", "avg"), **attrs)
    return quantize(g, x.flatten())


@cases("_contrib_quantized_act", 2)
@on_onednn
def activation(g: Draw) -> Symbol:
    return quantize(g, relu(g, image(g, g.cycle(-2, 0))))


@cases("_contrib_quantized_batch_norm", 2)
@on_onednn
def batch_norm(g: Draw) -> Symbol:
    return quantize(g, norm(g, image(g, g.cycle(-2, 0))))


@cases("_contrib_quantized_concat _contrib_quantized_elemwise_add", 6)
@on_onednn
def joined(g: Draw) -> Symbol:
    lows = g.cycle((-2, -1), (0, 0), (-1, 0))
    a, b = (g.x((2, 3, 4, 4), low, high) for low, high in zip(lows, (1, 3), strict=True))
    result = mx.sym.concat(a, b) if g.name.endswith("concat") else a + b
    return quantize(g, result, calib_mode=g.cycle("naive", "none", every=3))


@cases("_contrib_quantized_elemwise_mul", 3)
@on_onednn
def product(g: Draw) -> Symbol:
    result = g.x((2, 5)) * g.x((2, 5))
    return quantize(g, dense(g, result, 5) if g.k == 1 else result, fuse=g.k < 2)


@cases("_contrib_quantized_embedding", 1)
@on_onednn
def embedding(g: Draw) -> Symbol:
    rows = g.op("Embedding", g.index((2, 3), 0, 4), weight(g, 5, 4), input_dim=5, output_dim=4)
    return quantize(g, rows)


@cases("_contrib_quantized_conv _contrib_quantized_fully_connected", 4)
@on_onednn
def unfused(g: Draw) -> Symbol:
    if g.name.endswith("conv"):
        return quantize(g, conv(g, image(g, 0)), fuse=False)
    layer = dense(g, g.x((3, 5), g.cycle(-2, 0)), 5)
    return quantize(g, layer, fuse=False, calib_mode=g.cycle("naive", "none", every=2))


@cases("_contrib_quantized_rnn", 4)
@on_onednn
def lstm(g: Draw) -> Symbol:
    os.environ["DNNL_MAX_CPU_ISA"] = "AVX512_CORE"  # the kernels for newer CPUs fail to load
    directions, size = g.cycle(1, 2), g.n()
    # This range keeps the levels below 128, since the older kernels overflow on pairs of products.
    levels, scale, shift = g.op(
        "_contrib_quantize_asym", g.x((3, 2, 4), -1, 1), min_calib_range=-1.1, max_calib_range=4
    )
    return g(
        levels,
        g.w((directions * 4 * size * (4 + size + 2),)),
        *(g.x((directions, 2, size), -1, 1) for _ in range(2)),
        scale,
        shift,
        mode="lstm",
        state_size=size,
        num_layers=1,
        bidirectional=directions == 2,
        state_outputs=g.flag(),
    )


def ranges(g: Draw) -> dict[str, float]:
    low = g.cycle(g.real(-2, -1), 0, None, every=3)
    return {} if low is None else {"min_calib_range": low, "max_calib_range": g.real(1, 2)}


def span(g: Draw) -> list[Symbol]:
    return [g.stored([g.real(-2, -1)]), g.stored([g.real(1, 2)])]


OUT_TYPES = ("auto", "uint8", OMIT)
SINGLE: dict[str, tuple[int, Builder]] = {
    "quantize": (2, lambda g: g(g.x(), *span(g), out_type=g.cycle(OMIT, "int8"))),
    "quantize_v2": (9, lambda g: g(g.x(), out_type=g.cycle(*OUT_TYPES), **ranges(g))),
    "quantize_asym": (2, lambda g: g(g.x(g.ns(3)), **({} if g.k else ranges(g)))),
    "dequantize": (2, lambda g: g(g.index((3, 4), 0, 127, g.cycle("int8", "uint8")), *span(g))),
    "requantize": (
        9,
        lambda g: g(
            g.index((3, 4), -(2**30), 2**30, "int32"),
            *span(g),
            out_type=g.cycle(*OUT_TYPES),
            **ranges(g),
        ),
    ),
}
for op, (count, build) in SINGLE.items():
    table(op, count, on_onednn(build), prefix="_contrib_")
