"""Convolutions, dense layers and upsampling."""

from functools import reduce
from typing import Literal

from symserve.converter.attributes import Ints
from symserve.converter.builder import Builder
from symserve.converter.lowering.windows import Layout, Window, channels_first, in_layout
from symserve.converter.registry import lowering
from symserve.converter.sizes import product
from symserve.converter.value import Value
from symserve.converter.weights import weight_for
from symserve.errors import ConversionError


def checked_bias(bias: Value | None, no_bias: bool, size: int, like: Value) -> Value | None:
    if no_bias:
        return None
    if bias is None:
        raise ConversionError("it has no bias, though no_bias is false")
    # A sparse dense layer stores its bias as a column.
    vector = bias[:, 0] if bias.shape == (size, 1) else bias
    return weight_for(like, vector.expect([size], "the bias"))


@lowering("FullyConnected", "_npx_fully_connected", "_sparse_FullyConnected")
def fully_connected(
    g: Builder,
    data: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    num_hidden: int,
    no_bias: bool = False,
    flatten: bool = True,
) -> Value:
    weight = weight_for(data, weight.expect([num_hidden, None], "the weight"))
    bias = checked_bias(bias, no_bias, num_hidden, data)
    if flatten and data.rank != 2:
        data = data.reshape(data.shape[0], product(data.shape[1:]))
    g.axes.equate(data.shape[-1], weight.shape[1], "the widths of the data and the weight")
    if data.rank == 2:
        return g.Gemm(data, weight, bias, transB=1, shape=(data.shape[0], num_hidden))
    result = data @ weight.transpose(1, 0)
    return result if bias is None else result + bias


@lowering("Convolution", "_npx_convolution", "Convolution_v1")
def convolution(
    g: Builder,
    data: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    kernel: Ints,
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    num_group: int = 1,
    no_bias: bool = False,
    layout: Layout = None,
) -> Value:
    window = Window.of(kernel, stride, dilate, pad)
    weight = channels_first(weight, layout).expect([num_filter, None, *kernel], "the weight")
    channels = weight.shape[1] * num_group
    data = channels_first(data, layout).expect([None, channels, *[None] * window.rank], "the data")
    if num_filter % num_group:
        raise ConversionError(f"num_group={num_group} does not divide num_filter={num_filter}")
    result = g.Conv(
        data,
        weight_for(data, weight),
        checked_bias(bias, no_bias, num_filter, data),
        kernel_shape=kernel,
        strides=window.stride,
        dilations=window.dilate,
        pads=window.pad * 2,
        group=num_group,
        shape=(data.shape[0], num_filter, *window.positions(data.shape[2:])),
    )
    return in_layout(result, layout)


@lowering("Deconvolution", "_npx_deconvolution")
def deconvolution(
    g: Builder,
    data: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    kernel: Ints,
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    adj: Ints = (),
    target_shape: Ints = (),
    num_group: int = 1,
    no_bias: bool = True,
    layout: Layout = None,
) -> Value:
    window = Window.of(kernel, stride, dilate, pad)
    weight = channels_first(weight, layout)
    weight = weight.expect([None, num_filter // num_group, *kernel], "the weight")
    data = channels_first(data, layout)
    data = data.expect([None, weight.shape[0], *[None] * window.rank], "the data")
    spans = zip(data.shape[2:], window.stride, window.extent, strict=True)
    unpadded = [(size - 1) * step + extent for size, step, extent in spans]
    pad, adj = window.pad, adj or (0,) * window.rank
    if any(target_shape):
        if any(min(axis) > 1 for axis in zip(kernel, window.stride, window.dilate, strict=True)):
            raise ConversionError(
                "with target_shape, stride and dilate together, MXNet's own result is unreliable"
            )
        sizes = (g.axes.fixed(size, "with target_shape, the input") for size in unpadded)
        excess = [size - target for size, target in zip(sizes, target_shape, strict=True)]
        if min(excess) < 0:
            raise ConversionError(f"target_shape={target_shape} is larger than the result")
        pad, adj = tuple((e + 1) // 2 for e in excess), tuple(e % 2 for e in excess)
    # ONNX wants output_padding below the stride, so as much as can be is taken from the padding.
    result = g.ConvTranspose(
        data,
        weight_for(data, weight),
        checked_bias(bias, no_bias, num_filter, data),
        kernel_shape=kernel,
        strides=window.stride,
        dilations=window.dilate,
        pads=(*pad, *(max(p - a, 0) for p, a in zip(pad, adj, strict=True))),
        output_padding=[max(a - p, 0) for p, a in zip(pad, adj, strict=True)],
        group=num_group,
        shape=(
            data.shape[0],
            num_filter,
            *(size - 2 * p + a for size, p, a in zip(unpadded, pad, adj, strict=True)),
        ),
    )
    return in_layout(result, layout)


@lowering("UpSampling", ignore={"num_args"})
def upsampling(
    g: Builder,
    data: Value,
    *others: Value,
    scale: int,
    sample_type: Literal["nearest", "bilinear"],
    num_filter: int = 0,
    multi_input_mode: Literal["concat", "sum"] = "concat",
) -> Value:
    if sample_type == "bilinear":  # by a weight, which training may have changed
        (weight,) = others
        return deconvolution(
            g,
            data,
            weight,
            kernel=(2 * scale - scale % 2,) * 2,
            stride=(scale, scale),
            pad=(scale // 2,) * 2,
            num_filter=num_filter,
            num_group=num_filter,
        )
    _, _, height, width = data.shape

    def enlarge(image: Value) -> Value:
        shape = (*image.shape[:2], height * scale, width * scale)
        factor = shape[2] // image.shape[2]
        if factor == 1:
            return image.expect(shape, "an input")
        # Scales, where they are known, let onnxruntime take its fast path.
        target = ([1.0, 1.0, factor, factor], None) if isinstance(factor, int) else (None, shape)
        return g.Resize(
            image,
            None,
            *target,
            mode="nearest",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
            shape=shape,
        )

    enlarged = [enlarge(image) for image in (data, *others)]
    return reduce(g.Add, enlarged) if multi_input_mode == "sum" else g.concat(enlarged, 1)
