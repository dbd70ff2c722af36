"""Rough costs, in multiplications of a matrix product that runs at the processor's peak."""

import math

#: To move one float into or out of our layout, with what onnxruntime then does on its side.
REORDERING = 40
#: To evaluate one channel of a tile, to interpolate one filter's, and to evaluate one 3x3 filter.
_TILE_IN, _TILE_OUT, _FILTER = 300, 250, 130
_EFFICIENCY = 0.85


def winograd_saving(images: int, rows: int, columns: int, channels: int, filters: int) -> float:
    """Over direct convolution, for a result of that size. It may be negative."""
    tiles = images * math.ceil(rows / 4) * math.ceil(columns / 4)
    each_tile = 36 * channels * filters / _EFFICIENCY
    each_tile += _TILE_IN * max(channels, 16) + _TILE_OUT * filters
    direct = 9 * images * rows * columns * channels * filters
    return direct - tiles * each_tile - _FILTER * channels * filters
