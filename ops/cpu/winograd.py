"""3x3 convolution by Winograd's F(4x4, 3x3): 36 products for each 4x4 tile, in place of 144.

A tile of 6x6 inputs and a filter are both taken as polynomials and evaluated at six points along
each axis. There they multiply, point by point, and the tile of results is interpolated back.

The filters are evaluated as they are used, a piece at a time. Kept evaluated, they would take four
times the memory, and at small batches reading them would cost all that the method saves.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

from symserve.ops.cpu.costs import winograd_saving
from symserve.ops.cpu.direct import Blocks, Convolution, split
from symserve.ops.cpu.product import Ahead, Epilogue, multiply, panel_vectors, tile_rows
from symserve.ops.cpu.windows import Number, Slide, parts
from symserve.ops.jit.code import Int, Variable, Words, loop, when
from symserve.ops.jit.kernel import Worker, kernel
from symserve.ops.jit.vectors import Floats, Vector, lanes
from symserve.ops.program import Address, Step

#: The points are 0, A, -A, B, -B and infinity. These lose fewer bits than the usual 1 and 2.
A, B = 0.625, 1.5
TILE, POINTS = 4, 6
#: Lagrange's denominators. Dividing the inputs by them spares the filters, which are done oftener.
_AT_0, _AT_A, _AT_B = (A * B) ** 2, 2 * A**2 * (A**2 - B**2), 2 * B**2 * (B**2 - A**2)
#: Tiles share the cost of evaluating the filters. Channels are taken in pieces of `_DEPTH`.
_MOST_TILES, _DEPTH = 128, 64
#: Keeps the planes of the 36 points from falling on the same sets of a cache.
_SKEW = 16
#: Rounding follows the largest result of a tile. One this much smaller would lose too many bits.
_WIDEST_RANGE = 256

Line = Sequence[Vector]


def _inputs_at_points(d: Line) -> Line:
    pairs = []
    for point, other, scale in ((A, B, _AT_A), (B, A, _AT_B)):
        even = d[2].times_plus(-(other**2), d[4]) * (1 / scale)
        odd = d[1].times_plus(-(other**2), d[3])
        pairs += [odd.times_plus(point / scale, even), odd.times_plus(-point / scale, even)]
    low, high = (
        d[i].times_plus(_AT_0, d[i + 2].times_plus(-(A**2) - B**2, d[i + 4])) for i in (0, 1)
    )
    return [low * (1 / _AT_0), *pairs, high]


def _filter_at_points(g: Line) -> Line:
    evens = {point: g[2].times_plus(point**2, g[0]) for point in (A, B)}
    return [g[0], *(g[1].times_plus(p, evens[abs(p)]) for p in (A, -A, B, -B)), g[2]]


def _interpolated(m: Line) -> Line:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        odd_a.times_plus(A, odd_b * B),
        even_a.times_plus(A**2, even_b * B**2),
        odd_a.times_plus(A**3, odd_b.times_plus(B**3, m[5])),
    ]


def _along_both(transform: Callable[[Line], Line], square: Callable[[int, int], Vector]) -> Line:
    """The result is in row-major order."""
    columns = [transform([square(i, j) for i in range(POINTS)]) for j in range(POINTS)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]


def tiles_of(slide: Slide) -> Number:
    return slide.images * parts(slide.down.results, TILE) * parts(slide.across.results, TILE)


def is_faster(job: Convolution) -> bool:
    images, down, across, channels, _ = job.slide
    suits = all((axis.taps, axis.stride, axis.dilation) == (3, 1, 1) for axis in (down, across))
    return (
        suits and winograd_saving(images, down.results, across.results, channels, job.filters) > 0
    )


def convolve(
    job: Convolution, epilogue: Epilogue, zeros: Address, workspace: Address, threads: int
) -> tuple[Step, int]:
    """The step, and the floats of workspace that it needs.

    It reports trouble if any sum is not finite, since here one infinity turns a whole tile into
    NaN, or if a pixel's results are drowned by its neighbours'.
    """
    slide, vectors, tiles = job.slide, panel_vectors(job.filters), tiles_of(job.slide)
    width = vectors * lanes()
    rows, count, workers = split(job, tiles, _MOST_TILES, POINTS**2 * slide.channels, threads)
    # With so few tiles that each weight is used once, it should not leave the nearest cache.
    depth = min(slide.pitch, _DEPTH) if rows > tile_rows(vectors) else lanes()
    planes = parts(slide.pitch, depth) * (rows * depth + _SKEW) + rows * width + _SKEW
    floats = POINTS**2 * planes + POINTS * (depth * width + _SKEW)
    blocks = Blocks(rows, count, depth, floats, workspace)
    step = _winograd(workers, job, blocks, zeros, vectors=vectors, epilogue=epilogue)
    return step, workers * floats


@kernel
def _winograd(
    worker: Worker,
    job: Convolution,
    blocks: Blocks,
    zeros: Floats,
    *,
    vectors: int,
    epilogue: Epilogue,
) -> None:
    slide, width = job.slide, vectors * lanes()
    panels, tap = job.filters // width, slide.channels * width
    input_plane, sum_plane = (blocks.rows * floats + _SKEW for floats in (blocks.depth, width))
    filter_plane = blocks.depth * width + _SKEW
    filters = blocks.workspace + worker.number * blocks.floats
    sums = filters + POINTS * filter_plane
    inputs = sums + POINTS**2 * sum_plane  # by piece, point, tile and channel: as they are read
    start, stop = worker.share(blocks.count * panels)
    for item in loop(start, stop):
        block, panel = divmod(item, panels)
        first = block * blocks.rows
        rows = (tiles_of(slide) - first).at_most(blocks.rows)
        with when(item.equals(start) | panel.equals(0)):
            for row in loop(0, rows):
                planes = inputs + row * blocks.depth
                _evaluate_tile(job, first + row, zeros, planes, input_plane, blocks.depth)

        rate = parts(Int.of(width // 4), parts(rows, tile_rows(vectors)))
        for piece in loop(0, parts(slide.channels, blocks.depth)):
            done = piece * blocks.depth
            depth = (slide.channels - done).at_most(blocks.depth)
            weights = job.weights + (panel * job.panel_floats + done * width)
            is_last = (done + depth).equals(slide.channels)
            following = weights + (depth * width + is_last.choose(8 * tap, Int.of(0)))
            for point in loop(0, POINTS**2):
                i, j = divmod(point, POINTS)
                with when(j.equals(0)):
                    _evaluate_filters(weights, tap, depth * width, i, filters, filter_plane)
                # Each of the 36 products fetches a quarter of one of the next piece's nine taps.
                quarter = following + (point // 4 * tap + point % 4 * blocks.depth * (width // 4))
                multiply(
                    inputs + (piece * POINTS**2 + point) * input_plane,
                    blocks.depth,
                    rows,
                    filters + j * filter_plane,
                    depth,
                    sums + point * sum_plane,
                    done,
                    Ahead(Variable(quarter), rate),
                    vectors,
                )

        for row in loop(0, rows):
            tile = sums + row * width
            _interpolate_tile(
                worker, job, epilogue, first + row, panel * width, width, tile, sum_plane
            )


def _corner(slide: Slide, tile: Int) -> tuple[Int, Int, Int]:
    """The image, row and column of a tile's first result."""
    line, column = divmod(tile, parts(slide.across.results, TILE))
    image, row = divmod(line, parts(slide.down.results, TILE))
    return image, row * TILE, column * TILE


def _evaluate_tile(
    job: Convolution, tile: Int, zeros: Floats, planes: Floats, plane: Int, depth: Int
) -> None:
    slide, pixels = job.slide, Words.on_stack(POINTS**2)
    image, top, left = _corner(slide, tile)
    for i in loop(0, POINTS):
        for j in range(POINTS):
            row, column = slide.down.start(top) + i, slide.across.start(left) + j
            inside = row.within(slide.down.size) & column.within(slide.across.size)
            pixel = job.source + slide.offset(image, row, column)
            pixels[i * POINTS + j] = inside.choose(pixel, zeros).address
    for channel in loop(0, slide.pitch, lanes()):
        values = _along_both(
            _inputs_at_points, lambda i, j: Floats.at(pixels[i * POINTS + j])[channel]
        )
        piece, within = divmod(channel, depth)
        for point, value in enumerate(values):
            planes[(piece * POINTS**2 + point) * plane + within] = value


def _evaluate_filters(
    weights: Floats, tap: Int, floats: Int, i: Int, planes: Floats, plane: Int
) -> None:
    """At the six points of row `i`."""
    for row in range(POINTS):
        with when(i.equals(row)):
            for at in loop(0, floats, lanes()):
                columns = ([weights[(3 * y + x) * tap + at] for y in range(3)] for x in range(3))
                line = [_filter_at_points(column)[row] for column in columns]
                for j, value in enumerate(_filter_at_points(line)):
                    planes[j * plane + at] = value


def _interpolate_tile(
    worker: Worker,
    job: Convolution,
    epilogue: Epilogue,
    tile: Int,
    channel: Int,
    width: int,
    planes: Floats,
    plane: Int,
) -> None:
    slide, results = job.slide, Floats.on_stack(TILE * TILE * width)
    check = Variable(Vector.of(0))
    for lane in loop(0, width, lanes()):
        values = _along_both(_interpolated, lambda i, j: planes[(i * POINTS + j) * plane + lane])
        for index, value in enumerate(values):
            results[index * width + lane] = value
    image, top, left = _corner(slide, tile)
    rows = (slide.down.results - top).at_most(TILE)
    columns = (slide.across.results - left).at_most(TILE)
    for i in loop(0, rows):
        line = (image * slide.down.results + top + i) * slide.across.results + left
        for j in loop(0, columns):
            offset = (line + j) * job.filters + channel
            for at in range(0, width, lanes()):
                total = results[(i * TILE + j) * width + at]
                check.set(total.times_plus(0, check.get()))
                epilogue.apply(job.tensors, total, offset + at, channel + at)
                epilogue.prefetch(job.tensors, offset + TILE * job.filters + at)
    with when(check.get().is_nan().anywhere()):
        worker.report_trouble()
    with when(channel.equals(0)):  # it is the inputs that drown a pixel, so one panel shows it
        _check_range(worker, results, rows, columns, width)


def _check_range(worker: Worker, results: Floats, rows: Int, columns: Int, width: int) -> None:
    """One filter's sum may be tiny by chance. Those of all the filters are not."""
    sizes, peak = Floats.on_stack(TILE * TILE * lanes()), Variable(Vector.of(0))
    for i in loop(0, rows):
        for j in loop(0, columns):
            pixel = results + (i * TILE + j) * width
            size = reduce(add, (pixel[at].call("fabs") for at in range(0, width, lanes())))
            sizes[(i * columns + j) * lanes()] = size
            peak.set(peak.get().at_least(size))
    least = peak.get() * (1 / _WIDEST_RANGE)
    with when((least > 0).anywhere()):
        for at in loop(0, rows * columns * lanes(), lanes()):
            with when(~(sizes[at] > least).anywhere()):
                worker.report_trouble()
