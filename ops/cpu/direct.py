"""Any dense convolution, as a product of its windows with panels of its weights."""

from collections.abc import Sequence
from typing import NamedTuple

from symserve.ops.cpu.product import Ahead, Epilogue, multiply, panel_vectors, tile_rows
from symserve.ops.cpu.windows import Number, Slide, parts
from symserve.ops.jit.code import Int, Variable, loop, when
from symserve.ops.jit.kernel import Worker, kernel
from symserve.ops.jit.vectors import Floats, Vector, lanes
from symserve.ops.program import Address, Step

#: Weights that stay in the first-level cache, and windows that stay in the second.
_PIECE_FLOATS, _BLOCK_FLOATS = 8 << 10, 96 << 10
_LEAST_ROWS, _MOST_ROWS = 48, 192
_PRODUCTS_A_WORKER = 1 << 19


class Convolution(NamedTuple):
    source: Number
    slide: Slide
    weights: Number
    #: From one panel of the weights to the next.
    panel_floats: Number
    #: Padded to whole vectors.
    filters: Number
    #: The epilogue's operands and results.
    tensors: Sequence[Number]


class Blocks(NamedTuple):
    """The work is split into blocks of rows, and each block into panels of filters."""

    rows: Number
    count: Number
    #: How much of a row is multiplied at a time.
    depth: Number
    #: Each worker has this many floats of its own, from `workspace` on.
    floats: Number
    workspace: Number


def split(job: Convolution, rows: int, most: int, depth: int, threads: int) -> tuple[int, int, int]:
    """The height and number of even blocks, and of the workers that can share them evenly."""
    workers = max(1, min(threads, rows * depth * job.filters // _PRODUCTS_A_WORKER))
    count = parts(rows, most)
    if job.filters // (panel_vectors(job.filters) * lanes()) % workers:
        count = parts(count, workers) * workers
    height = parts(rows, count)
    return height, parts(rows, height), workers


def convolve(
    job: Convolution, epilogue: Epilogue, workspace: Address, threads: int
) -> tuple[Step, int]:
    """The step, and the floats of workspace that it needs."""
    vectors = panel_vectors(job.filters)
    job = _without_idle_taps(job, width := vectors * lanes())
    slide, depth = job.slide, job.slide.taps * job.slide.channels
    gathers = not (slide.down.is_identity and slide.across.is_identity)
    most = min(max(_BLOCK_FLOATS // depth, _LEAST_ROWS), _MOST_ROWS)
    rows, count, workers = split(job, slide.pixels, most, depth, threads)
    floats = rows * (width + gathers * _window_pitch(depth))
    piece = parts(depth, parts(depth, _PIECE_FLOATS // width))
    blocks = Blocks(rows, count, piece, floats, workspace)
    step = _direct(workers, job, blocks, vectors=vectors, epilogue=epilogue, gathers=gathers)
    return step, workers * floats


def _without_idle_taps(job: Convolution, width: int) -> Convolution:
    """On a small map, whole rows of a wide window may never leave the padding."""
    down = job.slide.down
    first = min(down.taps - 1, max(0, parts(-down.start(down.results - 1), down.dilation)))
    last = min(down.taps - 1, max(first, (down.size - 1 + down.padding) // down.dilation))
    down = down._replace(taps=last + 1 - first, padding=down.padding - first * down.dilation)
    skipped = first * job.slide.across.taps * job.slide.channels * width
    return job._replace(slide=job.slide._replace(down=down), weights=job.weights.plus(skipped))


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
            weights = job.weights + (panel * job.panel_floats + done * width)
            piece = (depth - done).at_most(blocks.depth)

            def finish(top: Int, bottom: Int) -> None:
                with when((done + piece).equals(depth)):
                    for row in loop(top, bottom):
                        offset = (first + row) * job.filters + channel
                        later = offset + 2 * tile_rows(vectors) * job.filters
                        for lane in range(0, width, lanes()):
                            total = sums[row * width + lane]
                            epilogue.apply(job.tensors, total, offset + lane, channel + lane)
                            epilogue.prefetch(job.tensors, later + lane)

            ahead = Ahead(Variable(weights + piece * width), rate)
            multiply(matrix + done, pitch, rows, weights, piece, sums, done, ahead, vectors, finish)


def _gather(source: Floats, slide: Slide, pixel: Int, window: Floats) -> None:
    """Each tap's channels follow the last one's, and write over its padding."""
    (image, top, left), across = slide.locate(pixel), slide.across
    right = left + (across.taps - 1) * across.dilation
    is_simple = (left >= 0) & (right < across.size) & (slide.channels <= lanes())
    for i in loop(0, slide.down.taps):
        row = top + i * slide.down.dilation
        places, targets = (
            source + slide.offset(image, row, left),
            window + i * across.taps * slide.channels,
        )
        is_quick = is_simple & row.within(slide.down.size)
        with when(is_quick):  # as in a first layer, where testing each tap would cost the most
            for j in loop(0, across.taps):
                targets[j * slide.channels] = places[j * across.dilation * slide.pitch]
        for j in loop(0, is_quick.choose(Int.of(0), across.taps)):
            inside = row.within(slide.down.size) & (left + j * across.dilation).within(across.size)
            place, target = places + j * across.dilation * slide.pitch, targets + j * slide.channels
            with when(inside):
                for channel in loop(0, slide.channels, lanes()):
                    target[channel] = place[channel]
            with when(~inside):
                for channel in loop(0, slide.channels, lanes()):
                    target[channel] = Vector.of(0)
