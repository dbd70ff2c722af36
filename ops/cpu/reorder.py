"""Between ONNX's channels-first images and our channels-last ones."""

from typing import NamedTuple

from symserve.ops.cpu.windows import parts
from symserve.ops.jit.code import Int, loop, when
from symserve.ops.jit.kernel import Worker, kernel
from symserve.ops.jit.vectors import Floats, lanes, transposed


class _Square(NamedTuple):
    """As many lines as a vector has lanes. At an edge, fewer exist, or they are shorter."""

    corner: Floats
    step: Int
    lines: Int
    length: Int

    def move_to(self, target: "_Square") -> None:
        sources = (self.corner + (self.lines - 1).at_most(i) * self.step for i in range(lanes()))
        for i, vector in enumerate(transposed([line.load_first(self.length) for line in sources])):
            with when(target.lines > i):
                (target.corner + i * target.step).store_first(target.length, vector)


@kernel
def reorder(
    worker: Worker,
    channels_first: Floats,
    channels_last: Floats,
    images: Int,
    channels: Int,
    pixels: Int,
    *,
    inward: bool,
) -> None:
    """Going inward, the last channel is repeated to fill the last vector."""
    strips, pitch = parts(pixels, lanes()), parts(channels, lanes()) * lanes()
    for item in loop(*worker.share(images * strips)):
        image, strip = divmod(item, strips)
        pixel = strip * lanes()
        for channel in loop(0, channels, lanes()):
            corner = channels_first + ((image * channels + channel) * pixels + pixel)
            planes = _Square(corner, pixels, channels - channel, pixels - pixel)
            corner = channels_last + ((image * pixels + pixel) * pitch + channel)
            interleaved = _Square(corner, pitch, pixels - pixel, Int.of(lanes()))
            source, target = (planes, interleaved) if inward else (interleaved, planes)
            source.move_to(target)
