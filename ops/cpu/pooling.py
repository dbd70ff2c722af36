"""The largest or the mean of each window, on channels-last images."""

import math

from symserve.ops.cpu.formulas import OPERATIONS
from symserve.ops.cpu.windows import Slide
from symserve.ops.jit.code import Variable, loop
from symserve.ops.jit.kernel import Worker, kernel
from symserve.ops.jit.vectors import Floats, Vector, lanes


@kernel
def pool(
    worker: Worker, source: Floats, slide: Slide, target: Floats, *, kind: str, vectors: int
) -> None:
    """kind: Max, Mean, or PaddedMean, which counts the padding as zeros."""
    start, combine = (-math.inf, OPERATIONS["Max"]) if kind == "Max" else (0, OPERATIONS["Add"])
    for pixel in loop(*worker.share(slide.pixels)):
        image, top, left = slide.locate(pixel)
        rows = top.at_least(0), (top + slide.down.taps).at_most(slide.down.size)
        columns = left.at_least(0), (left + slide.across.taps).at_most(slide.across.size)
        count = (rows[1] - rows[0]) * (columns[1] - columns[0]) if kind == "Mean" else slide.taps
        for channel in loop(0, slide.pitch, vectors * lanes()):
            totals = {channel + v * lanes(): Variable(Vector.of(start)) for v in range(vectors)}
            for row in loop(*rows):
                for column in loop(*columns):
                    place = source + slide.offset(image, row, column)
                    for at, total in totals.items():
                        total.set(combine(total.get(), place[at]))
            for at, total in totals.items():
                result = total.get() if kind == "Max" else total.get() / Vector.of(count)
                target[pixel * slide.pitch + at] = result
