"""Operators that put a tensor's axes, or the elements along them, in another order."""

from symserve.converter.attributes import Ints
from symserve.converter.builder import Builder
from symserve.converter.registry import lowering
from symserve.converter.value import Value
from symserve.errors import ConversionError


@lowering("transpose", "_np_transpose", "_npi_transpose")
def transpose(g: Builder, data: Value, *, axes: Ints | None = None) -> Value:
    return data.transpose(*(axes or reversed(range(data.rank))))


@lowering("SwapAxis", "swapaxes", "_npi_swapaxes")
def swap_axes(g: Builder, data: Value, *, dim1: int = 0, dim2: int = 0) -> Value:
    order = list(range(data.rank))
    order[data.axis(dim1)], order[data.axis(dim2)] = dim2, dim1
    return data.transpose(*order)


@lowering("_np_moveaxis", "_npi_moveaxis")
def move_axes(g: Builder, data: Value, *, source: Ints, destination: Ints) -> Value:
    moved = distinct_axes(data, source)
    order = [axis for axis in range(data.rank) if axis not in moved]
    for place, axis in sorted(zip(distinct_axes(data, destination), moved, strict=True)):
        order.insert(place, axis)
    return data.transpose(*order)


@lowering("_npi_rollaxis")
def roll_axis(g: Builder, data: Value, *, axis: int, start: int = 0) -> Value:
    before = start if start == data.rank else data.axis(start)
    return data.moveaxis(axis, before - (data.axis(axis) < before))


@lowering("reverse", "flip", "_npi_flip")
def reverse(g: Builder, data: Value, *, axis: Ints | None) -> Value:
    axes = range(data.rank) if axis is None else distinct_axes(data, axis)
    return data[tuple(slice(None, None, -1 if i in axes else 1) for i in range(data.rank))]


@lowering("_np_roll", "_npi_roll")
def roll(g: Builder, data: Value, *, shift: Ints, axis: Ints | None = None) -> Value:
    if axis is None:
        return roll(g, data.reshape(-1), shift=shift, axis=(0,)).reshape(*data.shape)
    shifts = shift * len(axis) if len(shift) == 1 else shift
    for along, places in zip(distinct_axes(data, axis), shifts, strict=True):
        size = data.shape[along]
        if size != 0 and (cut := -places % size) != 0:
            parts = [data.narrow(along, cut, None), data.narrow(along, None, cut)]
            data = g.concat(parts, along)
    return data


@lowering("_npi_rot90")
def rot90(g: Builder, data: Value, *, k: int = 1, axes: Ints | None = None) -> Value:
    first, second = distinct_axes(data, axes or (0, 1))
    flipped = reverse(g, data, axis=[(), (second,), (first, second), (first,)][k % 4])
    return swap_axes(g, flipped, dim1=first, dim2=second) if k % 2 else flipped


@lowering("depth_to_space")
def depth_to_space(g: Builder, data: Value, *, block_size: int) -> Value:
    batch, channels, height, width = data.shape
    depth = g.axes.divide(channels, block_size**2, "the channels")
    shape = (batch, depth, height * block_size, width * block_size)
    return g.DepthToSpace(data, blocksize=block_size, shape=shape)


@lowering("space_to_depth")
def space_to_depth(g: Builder, data: Value, *, block_size: int) -> Value:
    batch, channels, height, width = data.shape
    rows, columns = (g.axes.divide(side, block_size, "a side") for side in (height, width))
    shape = (batch, channels * block_size**2, rows, columns)
    return g.SpaceToDepth(data, blocksize=block_size, shape=shape)


def distinct_axes(data: Value, axes: Ints) -> Ints:
    """The axes counted from the front. None may be named twice."""
    counted = tuple(map(data.axis, axes))
    if len(set(counted)) < len(counted):
        raise ConversionError(f"{axes} names an axis twice")
    return counted
