"""Operators on the patches under a sliding window: im2col, col2im and deformable convolution."""

import math
from typing import Literal

from symserve.converter.attributes import Ints
from symserve.converter.builder import Builder
from symserve.converter.lowering.convolution import checked_bias
from symserve.converter.lowering.windows import Window
from symserve.converter.registry import lowering
from symserve.converter.sizes import Shape, product
from symserve.converter.symbol import Node
from symserve.converter.value import Value
from symserve.converter.weights import weight_for
from symserve.errors import ConversionError


def _taps(g: Builder, window: Window, positions: Shape) -> list[Value]:
    """For each axis, the padded input's index under each (kernel entry, window position)."""
    axes = zip(window.kernel, window.dilate, positions, window.stride, strict=True)
    return [g.arange(k)[:, None] * gap + g.arange(count) * step for k, gap, count, step in axes]


@lowering("im2col")
def im2col(
    g: Builder,
    data: Value,
    *,
    kernel: tuple[int, int],
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
) -> Value:
    window = Window.of(kernel, stride, dilate, pad)
    batch, channels, *sizes = data.expect([None] * 4, "the data").shape
    positions = window.positions(tuple(sizes))
    if any(window.pad):
        data = g.Pad(data, [0, 0, *window.pad] * 2)
    rows, columns = _taps(g, window, positions)
    patches = g.Gather(g.Gather(data, columns, axis=3), rows, axis=2).moveaxis(4, 3)
    return patches.reshape(batch, channels * math.prod(kernel), product(positions))


@lowering("col2im")
def col2im(
    g: Builder,
    data: Value,
    *,
    output_size: tuple[int, int],
    kernel: tuple[int, int],
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
) -> Value:
    window = Window.of(kernel, stride, dilate, pad)
    data = data.expect([None, None, product(window.positions(output_size))], "the columns")
    return g.Col2Im(
        data,
        output_size,
        kernel,
        strides=window.stride,
        dilations=window.dilate,
        pads=window.pad * 2,
        shape=(data.shape[0], data.shape[1] // math.prod(kernel), *output_size),
    )


@lowering(
    *("_contrib_DeformableConvolution", "_npx_deformable_convolution"),
    *("_contrib_ModulatedDeformableConvolution", "_npx_modulated_deformable_convolution"),
    ignore={"im2col_step"},
)
def deformable_convolution(
    g: Builder,
    data: Value,
    offset: Value,
    *others: Value,
    node: Node,
    kernel: tuple[int, int],
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    num_group: int = 1,
    num_deformable_group: int = 1,
    no_bias: bool = False,
    layout: Literal["NCHW"] | None = None,
) -> Value:
    """The inputs after the offsets are a mask if it is modulated, the weight, and any bias."""
    modulated = "modulated" in node.op.lower()
    weight, *bias = others[modulated:]
    window = Window.of(kernel, stride, dilate, pad)
    weight = weight_for(data, weight.expect([num_filter, None, *kernel], "the weight"))
    data = data.expect([None, weight.shape[1] * num_group, None, None], "the data")
    if num_filter % num_group:
        raise ConversionError(f"num_group={num_group} does not divide num_filter={num_filter}")
    batch, positions = data.shape[0], window.positions(data.shape[2:])
    taps = num_deformable_group * math.prod(kernel)
    offset = offset.expect([batch, 2 * taps, *positions], "the offsets")
    if modulated:
        mask = others[0].expect([batch, taps, *positions], "the mask")
    else:
        offset, mask = _with_hard_border(g, offset, window, data.shape[2:])
    return g.DeformConv(
        data,
        weight,
        offset,
        checked_bias(bias[0] if bias else None, no_bias, num_filter, data),
        mask,
        kernel_shape=kernel,
        strides=window.stride,
        dilations=window.dilate,
        pads=window.pad * 2,
        group=num_group,
        offset_group=num_deformable_group,
        shape=(batch, num_filter, *positions),
    )


def _with_hard_border(g: Builder, offset: Value, window: Window, size: Shape) -> list[Value]:
    """Offsets and a mask for the first version's border, where ONNX would fade to zero.

    A point reads zero as soon as it leaves the image, and the last pixel until then.
    """
    batch, channels, *positions = offset.shape
    rows, columns = (
        (taps - pad).astype(offset.dtype)
        for taps, pad in zip(_taps(g, window, tuple(positions)), window.pad, strict=True)
    )
    groups = channels // (2 * math.prod(window.kernel))
    pairs = offset.reshape(batch * groups, *window.kernel, 2, *positions)
    offsets, inside = [], []
    for axis, start in enumerate([rows[:, None, :, None], columns[:, None]]):
        own = pairs[:, :, :, axis]
        point = start + own
        inside.append((point >= 0) & (point < size[axis]))
        offsets.append(g.Min(own, size[axis] - 1 - start))
    mask = (inside[0] & inside[1]).astype(offset.dtype).reshape(batch, channels // 2, *positions)
    return [g.stack(offsets, 3).reshape(*offset.shape), mask]
