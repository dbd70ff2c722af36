"""Operators that overwrite some of a tensor's elements."""

from collections.abc import Sequence

from symserve.converter.attributes import BOOL, INT64, Ints
from symserve.converter.builder import Builder
from symserve.converter.lowering.constants import checked_count
from symserve.converter.lowering.indexing import take
from symserve.converter.lowering.reshaping import with_rank
from symserve.converter.lowering.slicing import Bounds, spans
from symserve.converter.registry import lowering
from symserve.converter.sizes import Dim
from symserve.converter.symbol import Node
from symserve.converter.value import Value


@lowering("_slice_assign", "_crop_assign", "_npi_slice_assign")
def slice_assign(
    g: Builder, lhs: Value, rhs: Value, *, begin: Bounds, end: Bounds, step: Bounds = ()
) -> Value:
    cuts = spans(begin, end, step)
    return _assign(lhs, cuts, rhs.expect(lhs.clamped(cuts).shape, "rhs"))


@lowering("_slice_assign_scalar", "_crop_assign_scalar", "_npi_slice_assign_scalar")
def slice_assign_scalar(
    g: Builder, data: Value, *, begin: Bounds, end: Bounds, step: Bounds = (), scalar: float = 0
) -> Value:
    cuts = spans(begin, end, step)
    return _assign(data, cuts, g.full(data.clamped(cuts).shape, scalar, data.dtype))


@lowering("_contrib_index_copy")
def index_copy(g: Builder, old: Value, index: Value, new: Value) -> Value:
    rows = index.expect([None], "index_vector").astype(INT64)
    return _put(old, 0, rows, new.expect(old.shape_with(0, rows.size), "new_tensor"))


@lowering("scatter_nd")
def scatter_nd(g: Builder, data: Value, indices: Value, *, shape: Ints) -> Value:
    zeros = g.full([*map(checked_count, shape)], 0, data.dtype)
    return scatter_set_nd(g, zeros, data, indices, shape=shape)


@lowering("_scatter_set_nd", "_npi_scatter_set_nd")
def scatter_set_nd(g: Builder, lhs: Value, rhs: Value, indices: Value, *, shape: Ints) -> Value:
    depth = len(shape) - rhs.rank + indices.rank - 1
    indices = indices.expect([depth, *rhs.shape[: indices.rank - 1]], "indices")
    rhs = rhs.expect(indices.shape[1:] + shape[depth:], "the new values")
    return g.ScatterND(lhs.expect(shape, "lhs"), indices.astype(INT64).moveaxis(0, -1), rhs)


@lowering("_npx_index_add", "_npx_index_update")
def index_modify(g: Builder, data: Value, indices: Value, values: Value, *, node: Node) -> Value:
    indices = with_rank(indices, 2).astype(INT64)
    depth = g.axes.fixed(indices.shape[0], "the first axis of the indices")
    values = values.broadcast_to(indices.shape[1], *data.shape[depth:])
    reduction = "add" if node.op.endswith("add") else None
    return g.ScatterND(data, indices.transpose(1, 0), values, reduction=reduction)


@lowering("_npi_boolean_mask_assign_scalar")
def mask_assign_scalar(
    g: Builder, data: Value, mask: Value, *, value: float, start_axis: int = 0
) -> Value:
    return g.Where(_aligned(mask, data, start_axis), value, data)


@lowering("_npi_boolean_mask_assign_tensor")
def mask_assign_tensor(
    g: Builder, data: Value, mask: Value, value: Value, *, start_axis: int = 0
) -> Value:
    chosen = _aligned(mask, data, start_axis)
    leading, trailing = data.shape[:start_axis], data.shape[start_axis + mask.rank :]
    if value.size == 0:
        return data
    if value.rank <= len(leading + trailing) or value.size == 1:
        # One value for all the chosen places.
        shared = () if value.size == 1 else (*leading, *[1] * mask.rank, *trailing)
        return g.Where(chosen, value.reshape(*shared), data)
    value = value.expect([*leading, None, *trailing], "value")
    turns = g.CumSum(chosen.astype(INT64).reshape(-1), 0).reshape(*mask.shape) - 1
    return g.Where(chosen, take(g, value, turns, axis=start_axis), data)


def is_listed(indices: Value, size: Dim) -> Value:
    """For each place along an axis, whether an index points to it. Other indices are ignored."""
    g, places = indices.g, indices.astype(INT64).reshape(-1)
    places = g.Where((places >= 0) & (places < size), places, size)
    marks = g.full(places.shape, True, BOOL)
    return g.ScatterElements(g.full([size + 1], False, BOOL), places, marks)[:-1]


def _aligned(mask: Value, data: Value, first_axis: int) -> Value:
    """A mask over some adjacent axes of the data, shaped to broadcast against it."""
    stop = data.axis(first_axis, new=1) + mask.rank
    mask = mask.expect(data.shape[first_axis:stop], "mask").astype(BOOL)
    return mask[(..., *[None] * (data.rank - stop))]


def _assign(data: Value, cuts: Sequence[slice], values: Value) -> Value:
    """`data[cuts] = values`, an axis at a time, so that no index grows with the whole tensor."""
    if not cuts:
        return values
    *outer, cut = cuts
    slab = data.clamped([*[slice(None)] * len(outer), cut])
    inner = _assign(slab, outer, values)
    if slab is data:
        return inner
    return _put(data, len(outer), data.g.arange(data.shape[len(outer)]).clamped([cut]), inner)


def _put(data: Value, axis: int, places: Value, values: Value) -> Value:
    """Replace the slices of one axis at `places`. Of repeated places, the last counts."""
    g, size = data.g, data.shape[axis]
    sources = g.ScatterElements(g.arange(size), places, g.arange(places.size) + size)
    return g.Gather(g.concat([data, values], axis), sources, axis=axis)
