"""Gluon's image transforms. An image is (height, width, channels), with or without a batch axis."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from symserve.converter.attributes import FLOAT32, INT64, Floats, Ints
from symserve.converter.builder import Builder
from symserve.converter.lowering.resizing import resize
from symserve.converter.registry import lowering
from symserve.converter.sizes import Dim, minimum
from symserve.converter.value import Value
from symserve.errors import ConversionError

#: The principal components of ImageNet's colours, from the AlexNet paper.
_EIGENVALUES = np.array([55.46, 4.794, 1.148])
_EIGENVECTORS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)
#: OpenCV's codes for its interpolations.
_NEAREST, _LINEAR, _CUBIC = 0, 1, 2


def _image(data: Value) -> Value:
    if data.rank not in (3, 4):
        raise ConversionError(f"an image has 3 axes, or 4 in a batch, but this is {data}")
    return data


@lowering("_image_to_tensor", "_npx__image_to_tensor")
def to_tensor(g: Builder, data: Value) -> Value:
    return _image(data).moveaxis(-1, -3).astype(FLOAT32) / 255


@lowering("_image_normalize", "_npx__image_normalize")
def normalize(g: Builder, data: Value, *, mean: Floats = (0,), std: Floats = (1,)) -> Value:
    """Unlike the others, this takes its channels first."""

    def by_channel(values: Floats) -> Value:
        if len(values) > 1:
            g.axes.equate(data.shape[-3], len(values), "the channels and their statistics")
        return g.tensor(values, exact)[:, None, None]

    exact = np.promote_types(data.dtype, FLOAT32)
    return ((_image(data).astype(exact) - by_channel(mean)) / by_channel(std)).astype(data.dtype)


@lowering("_image_flip_left_right", "_npx__image_flip_left_right")
def flip_left_right(g: Builder, data: Value) -> Value:
    return data.expect([None] * 3, "the image")[:, ::-1]


@lowering("_image_flip_top_bottom", "_npx__image_flip_top_bottom")
def flip_top_bottom(g: Builder, data: Value) -> Value:
    return data.expect([None] * 3, "the image")[::-1]


@lowering("_image_crop", "_npx__image_crop")
def crop(g: Builder, data: Value, *, x: int, y: int, width: int, height: int) -> Value:
    ends = zip((y + height, x + width), _image(data).shape[-3:-1], strict=True)
    beyond = any(isinstance(size, int) and end > size for end, size in ends)
    if beyond or min(x, y) < 0 or min(width, height) < 1:
        raise ConversionError(f"{width}x{height} at ({x}, {y}) is not within {data}")
    return data[..., y : y + height, x : x + width, :]


@lowering("_image_adjust_lighting", "_npx__image_adjust_lighting")
def adjust_lighting(g: Builder, data: Value, *, alpha: tuple[float, float, float]) -> Value:
    if data.expect([None] * 3, "the image").shape[2] == 1:
        return data
    shift = (_EIGENVECTORS @ (_EIGENVALUES * alpha)).astype(FLOAT32)
    lit = data.expect([None, None, 3], "the image").astype(FLOAT32) + shift
    return (g.Clip(lit, 0, 255) if data.dtype == np.uint8 else lit).astype(data.dtype)


@lowering("_image_resize", "_npx__image_resize")
def resize_image(
    g: Builder, data: Value, *, size: Ints, keep_ratio: bool = False, interp: Literal[0, 1, 2] = 1
) -> Value:
    """As OpenCV does it. `size` is (width, height), or one number for both or the shorter side."""
    if len(size) not in (1, 2) or min(size) < 1:
        raise ConversionError(f"size={size} is not a width and a height")
    rows, columns = _image(data).shape[-3:-1]
    height: Dim = size[-1]
    width: Dim = size[0]
    if keep_ratio and len(size) == 1:
        height, width = (side * size[0] // minimum(rows, columns) for side in (rows, columns))
    if interp == _NEAREST:
        for axis, count in ((-3, height), (-2, width)):
            sources = g.arange(count, np.float64) * _step(g, data.shape[axis], count)
            data = g.Gather(data, sources.astype(INT64), axis=axis)
        return data
    if data.dtype == np.uint8 and interp == _LINEAR:
        return _resize_bytes(g, data, height, width)
    if data.dtype.kind != "f":
        raise ConversionError(f"interp={interp} is not supported on {data.dtype}")
    if interp == _CUBIC:  # onnxruntime's own fails to shrink an image whose channels are last
        return _cubic(g, _cubic(g, data, -2, width), -3, height)
    batch = (data if data.rank == 4 else data[None]).moveaxis(-1, 1)
    resized = resize(g, batch, height, width, "half_pixel").moveaxis(1, -1)
    return resized if data.rank == 4 else resized[0]


def _step(g: Builder, size: Dim, count: Dim) -> Value:
    """The distance between samples, rounded as OpenCV rounds it."""
    return 1 / (g.tensor(count, np.float64) / size)


def _neighbours(
    g: Builder, data: Value, axis: int, count: Dim, reach: int
) -> Iterator[tuple[Value, Value]]:
    """The pixels up to `reach` to either side of each sample, with their distances from it."""
    size = data.shape[axis]
    points = ((g.arange(count, np.float64) + 0.5) * _step(g, size, count) - 0.5).astype(FLOAT32)
    before = g.Floor(points)
    fraction = (points - before).reshape(count, *[1] * (-1 - axis))
    for shift in range(1 - reach, 1 + reach):
        index = g.Clip(before.astype(INT64) + shift, 0, size - 1)
        yield g.Gather(data, index, axis=axis), g.Abs(fraction - shift)


def _cubic(g: Builder, data: Value, axis: int, count: Dim) -> Value:
    """Keys' cubic convolution, with a = -0.75."""
    terms = []
    for pixels, d in _neighbours(g, data, axis, count, 2):
        near, far = (1.25 * d - 2.25) * d * d + 1, ((3.75 - 0.75 * d) * d - 6) * d + 3
        terms.append(pixels * g.Where(d < 1, near, far).astype(data.dtype))
    return g.Sum(*terms)


def _resize_bytes(g: Builder, image: Value, height: Dim, width: Dim) -> Value:
    """OpenCV's bilinear interpolation in fixed point, with weights of 11 bits."""

    def weighted(data: Value, axis: int, count: Dim) -> Iterator[Value]:
        for pixels, distance in _neighbours(g, data, axis, count, 1):
            yield pixels.astype(np.int32) * g.Round((1 - distance) * 2048).astype(np.int32)

    left, right = weighted(image, -2, width)
    above, below = weighted((left + right) / 16, -3, height)
    return ((above / 65536 + below / 65536 + 2) / 4).astype(np.uint8)
