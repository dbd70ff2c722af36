"""Bring feature maps to another size: bilinear resizing and adaptive pooling."""

from fractions import Fraction
from typing import Literal

import numpy as np

from symserve.converter.attributes import INT64, Ints
from symserve.converter.builder import Builder
from symserve.converter.registry import lowering
from symserve.converter.sizes import Dim
from symserve.converter.value import Value
from symserve.errors import ConversionError

Mode = Literal[
    "size", "odd_scale", "like", "to_even_down", "to_even_up", "to_odd_down", "to_odd_up"
]

#: MXNet holds a resized axis in 16 bits.
_LONGEST = 1 << 15


@lowering("_contrib_BilinearResize2D")
def bilinear_resize(
    g: Builder,
    data: Value,
    like: Value | None = None,
    *,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: Mode = "size",
    align_corners: bool = True,
) -> Value:
    def resized(axis: int, given: int, scale: float | None) -> Dim:
        size = data.shape[axis]
        if mode == "like":
            if like is None:
                raise ConversionError("mode=like needs a second input")
            return like.shape[axis]
        if mode.startswith("to_"):
            excess = (size + ("odd" in mode)) % 2
            return size + excess if mode.endswith("up") else size - excess
        if mode == "size" and scale_height is None:  # which decides for the width too
            return given
        if scale is None:
            raise ConversionError("it needs both scale_height and scale_width")
        odd = size % 2 if mode == "odd_scale" else 0
        return _scaled(g, size - odd, scale) + odd

    data = data.expect([None] * 4, "the data")
    target = resized(2, height, scale_height), resized(3, width, scale_width)
    if any(isinstance(size, int) and not 0 < size < _LONGEST for size in target):
        raise ConversionError(f"it cannot resize to {target}")
    mapping = "align_corners" if align_corners else "pytorch_half_pixel"
    return resize(g, data, *target, mapping)


def resize(g: Builder, data: Value, height: Dim, width: Dim, mapping: str) -> Value:
    """Bilinear interpolation. `mapping` is ONNX's name for how the two grids align."""
    shape = (*data.shape[:2], height, width)
    if shape == data.shape:
        return data
    return g.Resize(
        data, None, None, shape, mode="linear", coordinate_transformation_mode=mapping, shape=shape
    )


def _scaled(g: Builder, size: Dim, scale: float) -> Dim:
    """The whole part of a float32 product. A free size needs a fraction that always agrees."""
    ratio = Fraction(scale).limit_denominator(1024)
    sizes = np.arange(_LONGEST)
    products = (sizes.astype(np.float32) * np.float32(scale)).astype(INT64)
    if np.array_equal(products, sizes * ratio.numerator // ratio.denominator):
        return size * ratio.numerator // ratio.denominator
    return int(
        np.float32(g.axes.fixed(size, f"to be scaled by {scale}, an axis")) * np.float32(scale)
    )


@lowering(
    "_contrib_AdaptiveAvgPooling2D",
    ignore={"kernel", "stride", "pad"},  # MXNet 2 accepts these, and derives its own
)
def adaptive_average_pooling(g: Builder, data: Value, *, output_size: Ints = ()) -> Value:
    height, width = (output_size * 2 or (1, 1))[:2]
    if len(output_size) > 2 or min(height, width) < 1:
        raise ConversionError(f"output_size={output_size} is not a height and a width")
    batch, channels, rows, columns = data.shape
    shape = (batch, channels, height, width)
    if height == width == 1:
        return g.GlobalAveragePool(data, shape=shape)
    if isinstance(rows, int) and isinstance(columns, int) and rows % height == columns % width == 0:
        kernel = (rows // height, columns // width)
        return g.AveragePool(data, kernel_shape=kernel, strides=kernel, shape=shape)
    across = data @ _averages(g, columns, width, data).transpose(1, 0)
    return _averages(g, rows, height, data) @ across


def _averages(g: Builder, size: Dim, bins: int, like: Value) -> Value:
    """The matrix whose rows average the pixels that each bin touches."""
    starts, pixels = g.arange(bins)[:, None] * size, g.arange(size) * bins
    touched = ((pixels + bins > starts) & (pixels < starts + size)).astype(like.dtype)
    return touched / g.ReduceSum(touched, [1])
