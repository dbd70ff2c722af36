"""Operators that copy a tensor's elements to fill a larger one."""

from collections.abc import Mapping
from itertools import accumulate

from symserve.converter.attributes import INT64, Ints
from symserve.converter.builder import Builder
from symserve.converter.registry import lowering
from symserve.converter.sizes import Dim
from symserve.converter.value import Value
from symserve.errors import ConversionError


@lowering("tile", "_npi_tile")
def tile(g: Builder, data: Value, *, reps: Ints) -> Value:
    _check_counts(reps)
    data = data[(None,) * (len(reps) - data.rank)]
    reps = (1,) * (data.rank - len(reps)) + reps
    shape = tuple(size * count for size, count in zip(data.shape, reps, strict=True))
    return data if shape == data.shape else g.Tile(data, reps, shape=shape)


@lowering("repeat", "_np_repeat", "_npi_repeat")
def repeat(g: Builder, data: Value, *, repeats: int, axis: int | None = None) -> Value:
    _check_counts((repeats,))
    if axis is None or repeats == 0:  # no copies at all leave one empty axis
        data, axis = data.reshape(-1), 0
    if repeats == 1:
        return data
    axis = data.axis(axis)
    size = data.shape[axis]
    copies = g.Unsqueeze(data, [axis + 1]).broadcast_to(*data.shape_with(axis, size, repeats))
    return copies.reshape(*data.shape_with(axis, size * repeats))


@lowering("_npi_repeats")
def repeat_each(g: Builder, data: Value, *, repeats: Ints, axis: int | None = None) -> Value:
    _check_counts(repeats)
    if len(repeats) == 1 or not any(repeats):
        return repeat(g, data, repeats=repeats[0], axis=axis)
    if axis is None:
        data, axis = data.reshape(-1), 0
    g.axes.equate(data.shape[data.axis(axis)], len(repeats), "the axis and the number of repeats")
    # Each place reads one element further for every run that starts there.
    *starts, length = accumulate(repeats)
    advances = g.ScatterElements(
        g.full([length + 1], 0, INT64), starts, [1] * len(starts), reduction="add"
    )
    return g.Gather(data, g.CumSum(advances[:-1], 0), axis=axis)


@lowering("broadcast_to")
def broadcast_to(g: Builder, data: Value, *, shape: Ints = ()) -> Value:
    data.expect([None] * len(shape), "data")
    return _stretch(data, {axis: size for axis, size in enumerate(shape) if size})


@lowering("_npi_broadcast_to")
def numpy_broadcast_to(g: Builder, data: Value, *, shape: Ints = ()) -> Value:
    data = data[(None,) * (len(shape) - data.rank)].expect([None] * len(shape), "data")
    return _stretch(data, {axis: size for axis, size in enumerate(shape) if size != -2})


@lowering("broadcast_axis", "broadcast_axes")
def broadcast_axis(g: Builder, data: Value, *, axis: Ints = (), size: Ints = ()) -> Value:
    return _stretch_units(data, dict(zip(map(data.axis, axis), size, strict=True)))


@lowering("broadcast_like", "_npx_broadcast_like")
def broadcast_like(
    g: Builder,
    lhs: Value,
    rhs: Value,
    *,
    lhs_axes: Ints | None = None,
    rhs_axes: Ints | None = None,
) -> Value:
    if lhs_axes is None or rhs_axes is None:
        return lhs.expect([None] * rhs.rank, "lhs").broadcast_to(*rhs.shape)
    pairs = zip(lhs_axes, rhs_axes, strict=True)
    return _stretch_units(lhs, {lhs.axis(own): rhs.shape[rhs.axis(its)] for own, its in pairs})


def _stretch(data: Value, sizes: Mapping[int, Dim]) -> Value:
    """Broadcast some axes to new sizes."""
    _check_counts(tuple(size for size in sizes.values() if isinstance(size, int)))
    return data.broadcast_to(*(sizes.get(axis, own) for axis, own in enumerate(data.shape)))


def _stretch_units(data: Value, sizes: Mapping[int, Dim]) -> Value:
    units = [1 if axis in sizes else None for axis in range(data.rank)]
    return _stretch(data.expect(units, "its input"), sizes)


def _check_counts(counts: Ints) -> None:
    if min(counts, default=0) < 0:
        raise ConversionError(f"it cannot make {min(counts)} copies")
