"""How a window slides over a batch of channels-last images."""

from typing import Any, NamedTuple

from symserve.errors import InputError
from symserve.ops.jit.vectors import lanes
from symserve.ops.program import Shape

#: An `int` in a plan, and an `Int` in a kernel.
Number = Any


class Axis(NamedTuple):
    size: Number
    #: How many windows there are along it.
    results: Number
    taps: Number
    stride: Number
    dilation: Number
    padding: Number

    @property
    def is_identity(self) -> bool:
        return (self.taps, self.stride, self.padding, self.results) == (1, 1, 0, self.size)

    def start(self, result: Number) -> Number:
        return result * self.stride - self.padding


class Slide(NamedTuple):
    images: Number
    down: Axis
    across: Axis
    channels: Number
    #: Floats from one pixel to the next: the channels, padded to whole vectors.
    pitch: Number

    @property
    def pixels(self) -> Number:
        """Of the result."""
        return self.images * self.down.results * self.across.results

    @property
    def taps(self) -> Number:
        return self.down.taps * self.across.taps

    def locate(self, pixel: Number) -> tuple[Number, Number, Number]:
        """The image of a result's pixel, and the corner of its window."""
        line, column = divmod(pixel, self.across.results)
        image, row = divmod(line, self.down.results)
        return image, self.down.start(row), self.across.start(column)

    def offset(self, image: Number, row: Number, column: Number) -> Number:
        return ((image * self.down.size + row) * self.across.size + column) * self.pitch


class Window(NamedTuple):
    """As ONNX's Conv and pooling operators describe it."""

    #: Empty for the whole image.
    kernel_shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0, 0, 0)
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0
    #: Pooling rounds towards 0, so a window less than a stride too long still gives one result.
    may_overhang: bool = False

    def over(self, shape: Shape) -> Slide:
        images, channels, *sizes = shape
        down, across = (self._axis(axis, size) for axis, size in enumerate(sizes))
        if min(*sizes, down.results, across.results) < 1:
            raise InputError(
                f"an image of {sizes} is too small for a window of {self.kernel_shape}"
            )
        return Slide(images, down, across, channels, padded(channels))

    def _axis(self, axis: int, size: int) -> Axis:
        taps = self.kernel_shape[axis] if self.kernel_shape else size
        stride, dilation = self.strides[axis], self.dilations[axis]
        before, after = self.pads[axis::2]
        reach = (taps - 1) * dilation + 1
        if self.auto_pad == "SAME_UPPER":
            total = max(0, (parts(size, stride) - 1) * stride + reach - size)
            before, after = total // 2, total - total // 2
        room = size + before + after - reach
        results = 1 if self.may_overhang and -stride < room < 0 else room // stride + 1
        if self.ceil_mode:  # but no window starts past the image
            results = min(parts(room, stride) + 1, parts(size + before, stride))
        return Axis(size, results, taps, stride, dilation, before)


def parts(total: Number, size: Number) -> Number:
    return (total + (size - 1)) // size


def padded(channels: int) -> int:
    return int(parts(channels, lanes())) * lanes()
