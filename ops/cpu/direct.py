"""Any dense convolution, as a product of its windows with panels of its weights."""

from collections.abc import Sequence
from typing import NamedTuple

from symserve.ops.cpu.product import Ahead, Epilogue, multiply, panel_vectors, tile_rows
from symserve.ops.cpu.windows import Number, Slide, padded, parts
from symserve.ops.jit.code import Int, Variable, loop, when
from symserve.ops.jit.kernel import Worker, kernel
from symserve.ops.jit.vectors import Floats, Vector, lanes
from symserve.ops.program import Address, Step

#: Floats of weights that stay in the first-level cache, and of windows that stay in the second.
PANEL_FLOATS, BLOCK_FLOATS = 8 << 10, 96 << 10
LEAST_ROWS, MOST_ROWS = 48, 192
PRODUCTS_A_WORKER = 1 << 19


class Convolution(NamedTuple):
    source: Number
    slide: Slide
    weights: Number
    #: Padded to whole vectors.
    filters: Number
    #: The epilogue's operands and results.
    tensors: Sequence[Number]


class Blocks(NamedTuple):
    """The work is split into blocks of rows, and each block into panels of filters."""

    rows: Number
    count: Number
    depth: Number
    #: Each worker has this many floats of its own, from `workspace` on.
    floats: Number
    workspace: Number


def split(rows: int, most: int, panels: int, workers: int) -> tuple[int, int]:
    """The height and number of even blocks, whose panels the workers can share evenly."""
    count = parts(rows, most)
    if panels % workers:
        count = parts(count, workers) * workers
    return parts(rows, count), parts(rows, parts(rows, count))


def convolve(
    job: Convolution, epilogue: Epilogue, workspace: Address, threads: int
) -> tuple[Step, int]:
    """The step, and the floats of workspace that it needs."""
    slide, vectors = job.slide, panel_vectors(job.filters)
    width, depth = vectors * lanes(), slide.taps * slide.channels
    gathers = any(
        axis[2:] != (1, 1, axis.dilation, 0) or axis.size != axis.results for axis in slide[1:3]
    )
    workers = max(1, min(threads, slide.pixels * depth * job.filters // PRODUCTS_A_WORKER))
    most = min(max(BLOCK_FLOATS // depth, LEAST_ROWS), MOST_ROWS)
    rows, count = split(slide.pixels, most, job.filters // width, workers)
    floats = rows * (width + gathers * _window_pitch(padded(depth)))
    chunk = parts(depth, parts(depth, PANEL_FLOATS // width))
    blocks = Blocks(rows, count, chunk, floats, workspace)
    step = _direct(workers, job, blocks, vectors=vectors, epilogue=epilogue, gathers=gathers)
    return step, workers * floats


def _window_pitch(depth: Number) -> Number:
    """With room for the last vector that is copied to overshoot."""
    return (parts(depth, lanes()) + 1) * lanes()


@kernel
def _direct(
    worker: Worker,
    job: Convolution,
    blocks: Blocks,
    *,
    vectors: int,
    epilogue: Epilogue,
    gathers: bool,
) -> None:
    slide, width = job.slide, vectors * lanes()
    depth, panels = slide.taps * slide.channels, job.filters // width
    sums = blocks.workspace + worker.number * blocks.floats
    windows = sums + blocks.rows * width
    pitch = _window_pitch(depth) if gathers else slide.pitch
    start, stop = worker.share(blocks.count * panels)
    for item in loop(start, stop):
        block, panel = divmod(item, panels)
        first, channel = block * blocks.rows, panel * width
        rows = (slide.pixels - first).at_most(blocks.rows)
        if gathers:
            with when(item.equals(start) | panel.equals(0)):
                for row in loop(0, rows):
                    _gather(job.source, slide, first + row, windows + row * pitch)
        matrix = windows if gathers else job.source + first * pitch
        rate = parts(Int.of(width), parts(rows, tile_rows(vectors)))
        for done in loop(0, depth, blocks.depth):
            weights = job.weights + (panel * depth + done) * width
            chunk = (depth - done).at_most(blocks.depth)

            def finish(top: Int, bottom: Int) -> None:
                with when((done + chunk).equals(depth)):
                    for row in loop(top, bottom):
                        offset = (first + row) * job.filters + channel
                        for lane in range(0, width, lanes()):
                            total = sums[row * width + lane]
                            epilogue.apply(job.tensors, total, offset + lane, channel + lane)
                            later = offset + 2 * tile_rows(vectors) * job.filters
                            epilogue.prefetch(job.tensors, later + lane)

            ahead = Ahead(Variable(weights + chunk * width), rate)
            multiply(matrix + done, pitch, rows, weights, chunk, sums, done, ahead, vectors, finish)


def _gather(source: Floats, slide: Slide, pixel: Int, window: Floats) -> None:
    """Each tap's channels follow the last one's, and write over its padding."""
    image, top, left = slide.locate(pixel)
    for i in loop(0, slide.down.taps):
        row = top + i * slide.down.dilation
        for j in loop(0, slide.across.taps):
            column = left + j * slide.across.dilation
            inside = row.within(slide.down.size) & column.within(slide.across.size)
            target = window + (i * slide.across.taps + j) * slide.channels
            place = source + slide.offset(image, row, column)
            with when(inside):
                for channel in loop(0, slide.channels, lanes()):
                    target[channel] = place[channel]
            with when(~inside):
                for channel in loop(0, slide.channels, lanes()):
                    target[channel] = Vector.of(0)
