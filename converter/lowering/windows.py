"""The sliding window that convolution, pooling and their relatives share."""

from dataclasses import dataclass
from typing import Literal, Self

from symserve.converter.attributes import Ints
from symserve.converter.sizes import Dim, Shape, spell_shape
from symserve.converter.value import Value
from symserve.errors import ConversionError

Layout = Literal["NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC"] | None


@dataclass(frozen=True)
class Window:
    kernel: Ints
    stride: Ints
    dilate: Ints
    pad: Ints

    @classmethod
    def of(cls, kernel: Ints, stride: Ints = (), dilate: Ints = (), pad: Ints = ()) -> Self:
        """From MXNet's attributes, where an empty tuple asks for the default."""
        ones = (1,) * len(kernel)
        window = cls(kernel, stride or ones, dilate or ones, pad or (0,) * len(kernel))
        parts = (window.stride, window.dilate, window.pad)
        if not kernel or any(len(part) != len(kernel) for part in parts):
            raise ConversionError(f"kernel, stride, dilate and pad differ in length: {window}")
        if min(*kernel, *window.stride, *window.dilate) < 1 or min(window.pad) < 0:
            raise ConversionError(f"a size is not positive: {window}")
        return window

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def extent(self) -> Ints:
        """The kernel's size with its dilation."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilate, strict=True))

    def positions(self, sizes: Shape, extra: Ints = ()) -> Shape:
        """How many times it fits along each axis, with `extra` padding at the end."""
        ends = extra or (0,) * self.rank
        counts: list[Dim] = [
            (size + 2 * pad + end - extent) // stride + 1
            for size, pad, end, extent, stride in zip(
                sizes, self.pad, ends, self.extent, self.stride, strict=True
            )
        ]
        if any(isinstance(count, int) and count < 1 for count in counts):
            raise ConversionError(
                f"its kernel {self.kernel} exceeds the input {spell_shape(sizes)}"
            )
        return tuple(counts)


def channels_first(value: Value, layout: Layout) -> Value:
    return value.moveaxis(-1, 1) if layout and layout.endswith("C") else value


def in_layout(value: Value, layout: Layout) -> Value:
    """The reverse of `channels_first`."""
    return value.moveaxis(1, -1) if layout and layout.endswith("C") else value
