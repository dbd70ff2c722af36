"""Between ONNX's channels-first images and our channels-last ones."""

from symserve.ops.cpu.windows import parts
from symserve.ops.jit.code import Int, loop
from symserve.ops.jit.kernel import Worker, kernel
from symserve.ops.jit.vectors import Floats, lanes, transposed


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
    """Going inward, the channels are padded to whole vectors with zeros."""
    strips, pitch = parts(pixels, lanes()), parts(channels, lanes()) * lanes()
    for item in loop(*worker.share(images * strips)):
        image, strip = divmod(item, strips)
        pixel = strip * lanes()
        for channel in loop(0, channels, lanes()):
            by_channel = [
                (
                    channels_first + ((image * channels + channel + i) * pixels + pixel),
                    (channel + i < channels).choose(pixels - pixel, Int.of(0)),
                )
                for i in range(lanes())
            ]
            by_pixel = [
                (
                    channels_last + ((image * pixels + pixel + i) * pitch + channel),
                    (pixel + i < pixels).choose(Int.of(lanes()), Int.of(0)),
                )
                for i in range(lanes())
            ]
            sources, targets = (by_channel, by_pixel) if inward else (by_pixel, by_channel)
            square = transposed([line.load_first(count) for line, count in sources])
            for (line, count), vector in zip(targets, square, strict=True):
                line.store_first(count, vector)
