"""Graphs on which users of other converters reported a failure, or a wrong result."""

import mxnet as mx

from tests.recorder.draw import OMIT, cases, table


def convolution(g, x, channels, filters, **attrs):
    weight = g.w((filters, channels // attrs.get("num_group", 1), 3, 3))
    return g.op(
        "Convolution",
        x,
        weight,
        kernel=(3, 3),
        pad=(1, 1),
        num_filter=filters,
        no_bias=True,
        **attrs,
    )


def dense(g, x, inputs, units):
    return g.op("FullyConnected", x, g.w((units, inputs)), g.w((units,)), num_hidden=units)


def statistics(g, channels, variance=(0.5, 1)):
    return g.w((channels,), 2, 3), g.w((channels,)), g.w((channels,)), g.w((channels,), *variance)


@cases("retinaface_head", 1)
def retinaface_head(g):
    scores = g.op("SoftmaxActivation", g.x((1, 2, 3, 4)), mode="channel")
    larger = g.op("UpSampling", scores, scale=2, sample_type="nearest", num_args=1)
    return g.op("Crop", larger, g.x((1, 2, 5, 7)), num_args=2)


@cases("feature_pyramid", 2)
def feature_pyramid(g):
    x = g.x((1, 2, *g.cycle((32, 32), (33, 47))))
    larger = g.op(
        "UpSampling",
        convolution(g, x, 2, 2, stride=(2, 2)),
        scale=2,
        sample_type="nearest",
        num_args=1,
    )
    return g.op("Crop", larger, x, num_args=2) + x


@cases("legacy_ssd", 2)
def legacy_ssd(g):
    """The second image has no detection."""
    anchors = g.op("_contrib_MultiBoxPrior", g.x((1, 1, 2, 2)), sizes=(0.4,))
    scores = g.feed(g.unique((1, 3, 4), 0.1, 0.9))
    return g.op(
        "_contrib_MultiBoxDetection", scores, g.x((1, 16)), anchors, threshold=g.cycle(0.01, 0.95)
    )


@cases("centernet_topk", 1)
def centernet_topk(g):
    values, indices = g.op("topk", g.distinct((2, 8)), k=3, ret_typ="both")
    return mx.sym.Group([values * 2, indices + 1])


@cases("RNN", 3)
def gluon_rnn(g):
    mode, gates = g.cycle(("gru", 3), ("lstm", 4), ("rnn_tanh", 1))
    sizes = [gates * 4 * width for width in (5, 4, 5, 4, 8, 4, 8, 4)] + [gates * 4] * 8
    parameters = g.op("_rnn_param_concat", *(g.w((size,)) for size in sizes), dim=0, num_args=16)
    states = [g.op("_zeros", shape=(4, 0, 4), dtype=g.dtype) for _ in range(1 + (mode == "lstm"))]
    return g.op(
        "RNN",
        g.x((3, 2, 5)),
        parameters,
        *states,
        mode=mode,
        state_size=4,
        num_layers=2,
        bidirectional=True,
    )


@cases("loss_group", 1)
def loss_group(g):
    layer = dense(g, g.x((2, 3)), 3, 2)
    return mx.sym.Group([g.op("BlockGrad", layer), g.op("MakeLoss", layer)])


@cases("folded_batch_norm", 6)
def folded_batch_norm(g):
    """Stored gamma is ignored by default, and a tiny variance exposes a wrong epsilon."""
    x = convolution(g, g.x((2, 3, 4, 4)), 3, 2) if g.k < 3 else dense(g, g.x((2, 3)), 3, 2)
    return g.op(
        "BatchNorm", x, *statistics(g, 2, (1e-4, 2e-4)), fix_gamma=g.cycle(OMIT, True, False)
    )


@cases("shared_convolution", 2)
def shared_convolution(g):
    """BatchNorm must not fold into a layer, or into weights, that something else reads."""
    x, weight = g.x((1, 2, 4, 4)), g.w((2, 2, 1, 1))
    first, second = (
        g.op("Convolution", x, weight, kernel=(1, 1), num_filter=2, no_bias=True) for _ in range(2)
    )
    return mx.sym.Group(
        [
            g.op("BatchNorm", first, *statistics(g, 2), fix_gamma=False),
            g.cycle(g.op("tanh", first), second),
        ]
    )


@cases("classifier", 3)
def classifier(g):
    features = g.op("Flatten", convolution(g, g.x((g.cycle(1, 2, 7), 2, 3, 3)), 2, 2))
    return g.op("BatchNorm", dense(g, features, 18, 3), *statistics(g, 3))


@cases("full_pooling", 6)
def full_pooling(g):
    """In the last three, the last window lies wholly in padding."""
    window = g.cycle(
        {"kernel": (3, 3), "stride": (2, 2)},
        {"kernel": (2, 2), "stride": (4, 4), "pad": (1, 1)},
        every=3,
    )
    kind = g.cycle(
        {"pool_type": "max"}, *({"pool_type": "avg", "count_include_pad": c} for c in (True, False))
    )
    return g.op("Pooling", g.x((1, 2, 6, 6)), pooling_convention="full", **window, **kind)


@cases("depthwise_prelu", 2)
def depthwise_prelu(g):
    x = convolution(g, g.x((1, 3, *g.cycle((5, 5), (3, 3)))), 3, 3, num_group=3)
    return g.op("LeakyReLU", x, g.w((3,)), act_type="prelu")


@cases("channel_shuffle", 1)
def channel_shuffle(g):
    groups = g.op("Reshape", g.x((2, 4, 3, 3)), shape=(0, -4, 2, -1, -2))
    return g.op("Reshape", g.op("SwapAxis", groups, dim1=1, dim2=2), shape=(0, -3, -2))


table(
    "adaptive_pooling",
    3,
    lambda g: g.op("_contrib_AdaptiveAvgPooling2D", g.x((1, 2, 7, 7)), output_size=g.k + 1),
)
table(
    "padding_as_large_as_the_kernel",
    2,
    lambda g: g.op("Pooling", g.x((1, 2, 3, 3)), kernel=(1, 1), pad=(1, 1), global_pool=g.k == 1),
)
table("arcface_scaling", 1, lambda g: (g.x((2, 3), 0, 60) - 127.5) * 2, "f16 i32")
table(
    "open_slice",
    1,
    lambda g: g.op(
        "slice",
        g.op("slice_axis", g.x((3, 4)), axis=0, begin=1, end=None),
        begin=(None, 1),
        end=(None, None),
    ),
)
table("regression_head", 1, lambda g: g.op("LinearRegressionOutput", dense(g, g.x((2, 3)), 3, 1)))
