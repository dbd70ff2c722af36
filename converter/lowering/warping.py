"""Spatial transformers and optical flow. A grid holds x and y, each from -1 to 1, as channels."""

from typing import Literal

from symserve.converter.builder import Builder
from symserve.converter.control import Step, loop
from symserve.converter.lowering.boxes import pixel_grid
from symserve.converter.lowering.windows import Window
from symserve.converter.registry import lowering
from symserve.converter.sizes import product
from symserve.converter.value import Value
from symserve.errors import ConversionError


@lowering("BilinearSampler")
def bilinear_sampler(g: Builder, data: Value, grid: Value) -> Value:
    batch, channels, _, _ = data.shape
    grid = grid.expect([batch, 2, None, None], "the grid")
    shape = (batch, channels, *grid.shape[2:])
    return g.GridSample(data, grid.moveaxis(1, -1), align_corners=1, shape=shape)


@lowering("GridGenerator")
def grid_generator(
    g: Builder,
    data: Value,
    *,
    transform_type: Literal["affine", "warp"],
    target_shape: tuple[int, int] = (0, 0),
) -> Value:
    if transform_type == "warp":
        _, _, height, width = data.expect([None, 2, None, None], "the flow").shape
        reach = g.tensor([width - 1, height - 1], data.dtype)[:, None, None] / 2
        return (data + pixel_grid(g, height, width, data).moveaxis(-1, 0)) / reach - 1
    height, width = target_shape
    if min(target_shape) < 2:
        raise ConversionError(f"target_shape={target_shape} must be at least 2 on each axis")
    points = pixel_grid(g, height, width, data) * [2 / (width - 1), 2 / (height - 1)] - 1
    points = g.Pad(points.reshape(-1, 2), [0, 1], 1, [1]).transpose(1, 0)
    batch, _ = data.expect([None, 6], "the transform").shape
    return (data.reshape(batch, 2, 3) @ points).reshape(batch, 2, height, width)


@lowering("SpatialTransformer")
def spatial_transformer(
    g: Builder,
    data: Value,
    loc: Value,
    *,
    transform_type: Literal["affine"],
    sampler_type: Literal["bilinear"],
    target_shape: tuple[int, int] = (0, 0),
) -> Value:
    grid = grid_generator(g, loc, transform_type=transform_type, target_shape=target_shape)
    return bilinear_sampler(g, data, grid)


@lowering("Correlation")
def correlation(
    g: Builder,
    data1: Value,
    data2: Value,
    *,
    kernel_size: int = 1,
    max_displacement: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    pad_size: int = 0,
    is_multiply: bool = True,
) -> Value:
    """One channel for each displacement: how well patches of the two images agree under it."""
    batch, channels, *sizes = data1.expect([None] * 4, "the first image").shape
    data2 = data2.expect(data1.shape, "the second image")
    window = Window.of((kernel_size,) * 2, (stride1,) * 2)
    radius = max_displacement // stride2
    side = 2 * radius + 1

    def padded(image: Value, margin: int) -> Value:
        shape = (batch, channels, *(size + 2 * margin for size in sizes))
        return g.Pad(image, [margin] * 4, None, [2, 3], shape=shape) if margin else image

    first = padded(data1, pad_size - max_displacement)  # a negative margin crops
    second = padded(data2, pad_size - max_displacement + radius * stride2)
    extent = g.tensor(first.shape[2:])
    mean = g.full((1, channels), 1, first.dtype) / channels

    def compare(turn: Value, _states: list[Value]) -> Step:
        start = g.stack([turn / side, g.Mod(turn, side)], 0) * stride2
        moved = g.Slice(second, start, start + extent, [2, 3], shape=first.shape)
        agreement = first * moved if is_multiply else g.Abs(first - moved)
        # onnxruntime multiplies by a row several times faster than it reduces a middle axis.
        return Step(outputs=[mean @ agreement.reshape(batch, channels, product(first.shape[2:]))])

    _, (maps,) = loop(g, side * side, compare)
    maps = maps.moveaxis(0, 1).reshape(batch, side * side, *first.shape[2:])
    shape = (batch, side * side, *window.positions(first.shape[2:]))
    if kernel_size == stride1 == 1:
        return maps
    return g.AveragePool(maps, kernel_shape=window.kernel, strides=window.stride, shape=shape)
