"""The matrix product at the heart of every convolution, and what follows it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from symserve.arrays import Array
from symserve.ops.cpu.formulas import Formula
from symserve.ops.cpu.windows import padded, parts
from symserve.ops.jit.code import Int, Variable, loop, when
from symserve.ops.jit.vectors import Floats, Vector, lanes, registers

_MOST_ROWS = 8  # each takes a general register
_ALIGNMENT = 64


class Ahead(NamedTuple):
    """Memory that will be needed next, which a product fetches a little at a time."""

    place: Variable[Floats]
    floats_a_turn: Int


class Epilogue(NamedTuple):
    """A formula whose first operand is the convolution's own result."""

    formula: Formula
    #: For each further operand: whether it is a whole tensor, or one value for each channel.
    is_whole: tuple[bool, ...]

    def apply(self, tensors: Sequence[Floats], total: Vector, offset: Int, channel: Int) -> None:
        """tensors: the further operands, and then the results."""
        pairs = zip(tensors, self.is_whole, strict=False)
        operands = [tensor[offset if is_whole else channel] for tensor, is_whole in pairs]
        results = self.formula.evaluate([total, *operands])
        for tensor, result in zip(tensors[len(operands) :], results, strict=True):
            tensor[offset] = result

    def prefetch(self, tensors: Sequence[Floats], offset: Int) -> None:
        for index, tensor in enumerate(tensors):
            if index >= len(self.is_whole) or self.is_whole[index]:
                (tensor + offset).prefetch()


def panel_vectors(filters: int) -> int:
    """How many vectors of filters a product computes at once."""
    choices = (4, 3, 2, 1) if registers() > 16 else (2, 1)
    return next(count for count in choices if padded(filters) // lanes() % count == 0)


def tile_rows(vectors: int) -> int:
    """As many as leave registers for one row of the panel, and one value of the matrix."""
    return min(_MOST_ROWS, (registers() - vectors - 1) // vectors)


def aligned_zeros(*shape: int) -> Array:
    size = int(np.prod(shape))
    memory = np.zeros(size + _ALIGNMENT // 4, np.float32)
    return memory[-memory.ctypes.data % _ALIGNMENT // 4 :][:size].reshape(shape)


def pack(weights: Array) -> Array:
    """From [filter, channel, row, column] to [panel, tap, channel, filter of that panel]."""
    filters, channels = weights.shape[:2]
    width = panel_vectors(filters) * lanes()
    by_tap = weights.reshape(filters, channels, -1).T
    panels = aligned_zeros(padded(filters) // width, len(by_tap), channels, width)
    for index, panel in enumerate(panels):
        part = by_tap[..., index * width : (index + 1) * width]
        panel[..., : part.shape[-1]] = part
    return panels


def multiply(
    matrix: Floats,
    pitch: Int,
    rows: Int,
    panel: Floats,
    depth: Int,
    sums: Floats,
    continues: Int,
    ahead: Ahead,
    vectors: int,
    after: Callable[[Int, Int], None] = lambda start, stop: None,
) -> None:
    """sums[rows, width] = matrix[rows, depth] @ panel[depth, width], added on if `continues`.

    `after` is called for each few rows, while they are still in the nearest cache.
    """
    width, tiles = vectors * lanes(), parts(rows, tile_rows(vectors))
    # Tiles of nearly equal height: a low one would not keep the processor busy.
    least, higher = divmod(rows, tiles)
    for tile in loop(0, tiles):
        start = tile * least + tile.at_most(higher)
        count = (tile < higher).choose(least + 1, least)
        for height in range(1, tile_rows(vectors) + 1):
            with when(count.equals(height)):
                lines = [matrix + (start + row) * pitch for row in range(height)]
                _tile(lines, panel, depth, sums + start * width, continues, ahead, vectors)
        after(start, start + count)


def _tile(
    lines: Sequence[Floats],
    panel: Floats,
    depth: Int,
    sums: Floats,
    continues: Int,
    ahead: Ahead,
    vectors: int,
) -> None:
    totals = [Variable(Vector.of(0)) for _ in range(len(lines) * vectors)]
    with when(continues > 0):
        for index, total in enumerate(totals):
            total.set(sums[index * lanes()])
    for k in loop(0, depth):
        ahead.place.get().prefetch()
        ahead.place.set(ahead.place.get() + ahead.floats_a_turn)
        weights = [panel[(k * vectors + column) * lanes()] for column in range(vectors)]
        for row, line in enumerate(lines):
            value = line.spread(k)
            for total, weight in zip(totals[row * vectors :], weights, strict=False):
                total.set(value.times_plus(weight, total.get()))
    for index, total in enumerate(totals):
        sums[index * lanes()] = total.get()
