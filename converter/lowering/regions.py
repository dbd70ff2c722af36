"""Pooling over regions of interest. A region is a row of its image's index and its box."""

from collections.abc import Callable

import numpy as np

from symserve.converter.attributes import INT64
from symserve.converter.builder import Builder
from symserve.converter.control import Step, loop
from symserve.converter.lowering.boxes import Boxes, pixel_grid
from symserve.converter.lowering.resizing import resize
from symserve.converter.registry import lowering
from symserve.converter.value import Value
from symserve.errors import ConversionError

#: A coordinate at which ONNX's region operators find nothing, and so yield 0.
_NOWHERE = -4.0
#: Unshifted bins often sample exactly on the border. This factor keeps them from rounding off it.
_INWARDS = 1 - 2**-21


@lowering("ROIPooling", "_npx_roi_pooling")
def roi_pooling(
    g: Builder, data: Value, rois: Value, *, pooled_size: tuple[int, int], spatial_scale: float
) -> Value:
    images, corners = _regions(g, data, rois, spatial_scale)
    return g.MaxRoiPool(
        data,
        g.concat([images.astype(data.dtype)[:, None], corners], 1),
        pooled_shape=pooled_size,
        spatial_scale=spatial_scale,
        shape=(rois.shape[0], data.shape[1], *pooled_size),
    )


@lowering("_contrib_ROIAlign")
def roi_align(
    g: Builder,
    data: Value,
    rois: Value,
    *,
    pooled_size: tuple[int, int],
    spatial_scale: float,
    sample_ratio: int = -1,
    position_sensitive: bool = False,
    aligned: bool = False,
) -> Value:
    images, corners = _regions(g, data, rois, spatial_scale)
    height, width = pooled_size
    if not position_sensitive:
        return g.RoiAlign(
            data,
            corners,
            images,
            output_height=height,
            output_width=width,
            sampling_ratio=max(sample_ratio, 0),
            spatial_scale=spatial_scale,
            coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
            shape=(rois.shape[0], data.shape[1], height, width),
        )
    box = Boxes.of(corners[:, None, None] * spatial_scale - 0.5 * aligned)
    size = box.size if aligned else g.Max(box.size, 1)
    planes = _planes(data, 1, height * width)
    index = images[:, None, None] * (height * width) + g.arange(height * width).reshape(
        *pooled_size
    )
    return _align(g, planes, index, size, pooled_size, sample_ratio, lambda point: box.low + point)


@lowering("_contrib_RROIAlign")
def rotated_roi_align(
    g: Builder,
    data: Value,
    rois: Value,
    *,
    pooled_size: tuple[int, int],
    spatial_scale: float,
    sampling_ratio: int = -1,
) -> Value:
    """Here a region is (image, x, y, width, height, angle in degrees)."""
    rois = rois.expect([None, 6], "the regions")[:, None, None]
    center, size = rois[..., 1:3] * spatial_scale, g.Max(rois[..., 3:5] * spatial_scale, 1)
    angle = rois[..., 5:] * (np.pi / 180)
    cosine, sines = g.Cos(angle), g.Sin(angle) * [1, -1]

    def rotated(point: Value) -> Value:
        point -= size / 2
        return point * cosine + point[..., ::-1] * sines + center

    index = rois[..., 0].astype(INT64).broadcast_to(rois.shape[0], *pooled_size)
    return _align(g, data, index, size, pooled_size, sampling_ratio, rotated)


@lowering("_contrib_PSROIPooling", "PSROIPooling")
def ps_roi_pooling(
    g: Builder,
    data: Value,
    rois: Value,
    *,
    spatial_scale: float,
    output_dim: int,
    pooled_size: int,
    group_size: int = 0,
) -> Value:
    group_size = group_size or pooled_size
    images, start, size = _whole_pixel_regions(g, data, rois, spatial_scale, 0)
    planes = _planes(_expect_groups(data, output_dim, group_size), 1, group_size**2)
    index = images * group_size**2 + _groups(g, pooled_size, group_size)
    bins, step = pixel_grid(g, pooled_size, pooled_size, data), size / pooled_size
    extent = g.tensor([data.shape[3], data.shape[2]], data.dtype)
    low, high = (
        g.Min(g.Relu(edge), extent).astype(INT64)
        for edge in (g.Floor(bins * step + start), g.Ceil((bins + 1) * step + start))
    )
    # A table of running sums gives any bin's sum from its four corners. Those cancel, so it
    # needs double precision.
    table = g.Pad(planes.moveaxis(1, -1), [1, 1, 0, 0], None, [1, 2]).astype(np.float64)
    table = g.CumSum(g.CumSum(table, 1), 2)

    def sum_to(x: Value, y: Value) -> Value:
        places = g.stack([index, y[..., 1], x[..., 0]], -1)
        return g.GatherND(table, places, shape=(*index.shape, output_dim))

    sums = (sum_to(high, high) - sum_to(low, high)) - (sum_to(high, low) - sum_to(low, low))
    areas = g.Max(g.ReduceProd(high - low, [-1]), 1).astype(data.dtype)
    return (sums.astype(data.dtype) / areas).moveaxis(-1, 1)


@lowering("_contrib_DeformablePSROIPooling")
def deformable_ps_roi_pooling(
    g: Builder,
    data: Value,
    rois: Value,
    trans: Value | None = None,
    *,
    spatial_scale: float,
    output_dim: int,
    group_size: int,
    pooled_size: int,
    part_size: int = 0,
    sample_per_part: int = 1,
    trans_std: float = 0,
    no_trans: bool = False,
) -> Value:
    if sample_per_part < 1:
        raise ConversionError("sample_per_part must be positive")
    images, start, size = _whole_pixel_regions(g, data, rois, spatial_scale, 0.5)
    # Bins have the axes (region, class, y, x), since each class may shift them in its own way.
    images, start, size = images[:, None], start[:, None], size[:, None]
    count, classes, step = rois.shape[0], 1, size / pooled_size
    start += pixel_grid(g, pooled_size, pooled_size, data) * step
    moves = g.tensor(0, data.dtype)
    if not no_trans:
        if trans is None:
            raise ConversionError("it has no offsets, though no_trans is false")
        parts = part_size or pooled_size
        classes = g.axes.fixed(trans.shape[1], "the offsets' second axis") // 2
        shifts = trans.reshape(count, classes, 2, parts, parts).moveaxis(2, -1)
        part = (g.arange(pooled_size, np.float32) / pooled_size * parts).astype(INT64)
        moves = g.Gather(g.Gather(shifts, part, axis=2), part, axis=3) * trans_std * size
    planes = _planes(_expect_groups(data, output_dim, group_size), classes, group_size**2)
    index = (images * classes + g.arange(classes)[:, None, None]) * group_size**2
    index += _groups(g, pooled_size, group_size)
    inwards = g.Where(g.Equal(moves, 0), _INWARDS, g.tensor(1, data.dtype))
    means = _mean_within_image(g, planes, index, start + moves, step, sample_per_part, inwards)
    return means.moveaxis(-1, 2).reshape(count, output_dim, pooled_size, pooled_size)


def _regions(g: Builder, data: Value, rois: Value, scale: float) -> tuple[Value, Value]:
    """Each region's image and corners. One with no image, as FPNs mark unused rows, yields 0."""
    data.expect([None] * 4, "the data")
    rois = rois.expect([None, 5], "the regions").astype(data.dtype)
    images = rois[:, 0].astype(INT64)
    real = (images >= 0) & (images < data.shape[0])
    return g.Where(real, images, 0), g.Where(real[:, None], rois[:, 1:], _NOWHERE / scale)


def _whole_pixel_regions(
    g: Builder, data: Value, rois: Value, scale: float, shift: float
) -> tuple[Value, Value, Value]:
    """R-FCN's image, start and size of each region, with room for two axes of bins."""
    images, corners = _regions(g, data, rois, scale)
    magnitude = g.Abs(corners)
    whole = g.Floor(magnitude)
    rounded = g.Sign(corners) * (whole + (magnitude - whole >= 0.5).astype(data.dtype))
    box = Boxes.of((rounded[:, None, None] + [0, 0, 1, 1]) * scale - shift)
    return images[:, None, None], box.low, g.Max(box.size, 0.1)


def _expect_groups(data: Value, depth: int, group_size: int) -> Value:
    return data.expect([None, depth * group_size**2, None, None], "the data")


def _planes(data: Value, classes: int, groups: int) -> Value:
    """Position-sensitive channels as images of their own, one for each (image, class, group)."""
    batch, channels, height, width = data.shape
    depth = channels // (classes * groups)
    split = data.reshape(batch, classes, depth, groups, height, width)
    return split.moveaxis(3, 2).reshape(batch * classes * groups, depth, height, width)


def _groups(g: Builder, bins: int, group_size: int) -> Value:
    """The group of channels that each bin reads."""
    along = g.arange(bins) * group_size / bins
    return along[:, None] * group_size + along


def _align(
    g: Builder,
    planes: Value,
    index: Value,
    size: Value,
    bins: tuple[int, int],
    samples: int,
    place: Callable[[Value], Value],
) -> Value:
    """ROIAlign where each bin reads the plane at `index`. `place` maps a region to the image."""
    step = size / bins[::-1]
    counts = g.full(step.shape, samples, step.dtype) if samples > 0 else g.Max(g.Ceil(step), 1)
    starts = pixel_grid(g, *bins, size) * step
    most = g.Max(g.ReduceMax(counts, [0, 1, 2], keepdims=0), 1).astype(INT64)

    def add_sample(turn: Value, sums: list[Value]) -> Step:
        offset = g.stack([g.Mod(turn, most[0]), turn / most[0]], 0).astype(step.dtype)
        points = place(starts + (offset + 0.5) * step / counts)
        points = g.Where(offset < counts, points, _NOWHERE)
        return Step([sums[0] + _box_means(g, planes, index, Boxes(points, points), 1)])

    # One sample a turn keeps the memory to the size of the result.
    turns = g.Range(0, most[0] * most[1], 1, shape=[None]).shape[0]
    zeros = g.full((*index.shape, planes.shape[1]), 0, planes.dtype)
    (sums,), _ = loop(g, turns, add_sample, [zeros])
    return (sums / g.ReduceProd(counts, [3])).moveaxis(-1, 1)


def _mean_within_image(
    g: Builder, planes: Value, index: Value, start: Value, size: Value, samples: int, inwards: Value
) -> Value:
    """The mean of a grid of samples from `start` on, less those half a pixel off the image.

    RoiAlign zeroes the samples a whole pixel off, which is the same border at twice the
    resolution. A channel of ones then tells what share of them remained.
    """
    count, depth, height, width = planes.shape
    fine = resize(g, planes, 2 * height - 1, 2 * width - 1, "align_corners")
    fine = g.Pad(fine, [0, 1], 1, [1], shape=(count, depth + 1, *fine.shape[2:]))
    middle = g.tensor([width - 1, height - 1], planes.dtype)
    low = (2 * start - size / samples - middle) * inwards + middle
    means = _box_means(g, fine, index, Boxes(low, low + size * (2 * inwards)), samples)
    return means[..., :-1] / g.Max(means[..., -1:], 0.5 / samples**2)


def _box_means(g: Builder, planes: Value, index: Value, boxes: Boxes, samples: int) -> Value:
    """The mean of a square grid of bilinear samples in each box, with the channels last."""
    corners = boxes.rows().reshape(index.size, 4) + 0.5
    shape = (index.size, planes.shape[1], 1, 1)
    means = g.RoiAlign(
        planes, corners, index.reshape(index.size), sampling_ratio=samples, shape=shape
    )
    return means.reshape(*index.shape, planes.shape[1])
