"""NumPy's insert and delete."""

from symserve.converter.attributes import INT64
from symserve.converter.builder import Builder
from symserve.converter.lowering.scattering import is_listed
from symserve.converter.registry import lowering
from symserve.converter.sizes import Dim, maximum
from symserve.converter.value import Value
from symserve.errors import ConversionError


@lowering("_npi_insert_scalar", "_npi_insert_slice", "_npi_insert_tensor")
def insert(
    g: Builder,
    data: Value,
    *operands: Value,
    val: float | None = None,
    start: int | None = None,
    stop: int | None = None,
    step: int | None = None,
    int_ind: int | None = None,
    axis: int | None = None,
) -> Value:
    data, axis = _along(data, axis)
    size = data.shape[axis]
    values, *obj = operands if val is None else (g.tensor(val, data.dtype), *operands)
    places = obj[0] if obj else _places(g, size, int_ind, slice(start, stop, step), size)
    values = values.astype(data.dtype).reshape(*((1,) * data.rank + values.shape)[-data.rank :])
    if places.rank == 0:
        values = values.moveaxis(0, axis)
    # A single place takes any number of slices; several take one each.
    count = maximum(places.size, values.shape[axis]) if places.size != 0 else 0
    places = places.astype(INT64).reshape(-1).broadcast_to(count)
    places = g.Where(places < 0, places + size, places)
    joined = g.concat([data, values.broadcast_to(*data.shape_with(axis, count))], axis)
    # A new slice sorts just before the old one at its place, and TopK keeps ties in order.
    keys = g.concat([g.arange(size) * 2 + 1, places * 2], 0)
    _, order = g.multi("TopK", 2, keys, keys.shape, largest=0, shapes=[keys.shape] * 2)
    return g.Gather(joined, order, axis=axis)


@lowering("_npi_delete")
def delete(
    g: Builder,
    data: Value,
    obj: Value | None = None,
    *,
    start: int | None = None,
    stop: int | None = None,
    step: int | None = None,
    int_ind: int | None = None,
    axis: int | None = None,
) -> Value:
    data, axis = _along(data, axis)
    size = data.shape[axis]
    shape: list[Dim | None] = [*data.shape]
    shape[axis] = None
    if obj is None:
        obj = _places(g, size, int_ind, slice(start, stop, step), size - 1)
        shape[axis] = size - obj.size
    return g.Compress(data, ~is_listed(obj, size), axis=axis, shape=shape)


def _along(data: Value, axis: int | None) -> tuple[Value, int]:
    return (data.reshape(-1), 0) if axis is None else (data, data.axis(axis))


def _places(g: Builder, size: Dim, index: int | None, span: slice, last: Dim) -> Value:
    """The places that the attributes name: one index if they give it, or else a slice."""
    if index is None:
        return g.arange(size).clamped([span])
    place = index + size if index < 0 else index
    if any(isinstance(margin, int) and margin < 0 for margin in (place, last - place)):
        raise ConversionError(f"index {index} is out of range for an axis of size {size}")
    return g.tensor(place)
