"""Operators that rank the elements of a tensor. Of equal elements, the first comes first."""

from typing import Literal

from symserve.converter.attributes import FLOAT32, INT64, DType, Ints
from symserve.converter.builder import Builder
from symserve.converter.control import Step, loop
from symserve.converter.lowering.arithmetic import any_of, round_half_away
from symserve.converter.lowering.casts import FLOAT64, widened
from symserve.converter.lowering.reductions import at_least_1d, count, numpy_axes
from symserve.converter.registry import lowering, numbered
from symserve.converter.sizes import Dim
from symserve.converter.symbol import Node
from symserve.converter.value import Value
from symserve.errors import ConversionError


def lanes(data: Value, axis: int | None) -> tuple[Value, int]:
    """The tensor and the axis to work along, where None means all elements in a row."""
    if axis is None or data.rank == 0:
        return data.reshape(data.size), 0
    return data, data.axis(axis)


def ranked(data: Value, axis: int, k: Dim | None = None, *, ascending: bool = True) -> list[Value]:
    """The first `k` elements in order, by default all, and where they came from."""
    k = data.shape[axis] if k is None else k
    shapes = [data.shape_with(axis, k)] * 2
    return data.g.multi("TopK", 2, data, [k], axis=axis, largest=int(not ascending), shapes=shapes)


def search_sorted(edges: Value, values: Value) -> Value:
    """How many edges each value has reached, by bisection along the last axis of both."""
    g, size = edges.g, edges.shape[-1]

    def bisect(_turn: Value, bounds: list[Value]) -> Step:
        low, high = bounds
        middle = (low + high) / 2
        edge = g.GatherElements(edges, g.Min(middle, size - 1), axis=-1, shape=values.shape)
        reached = (edge <= values) & (low < high)
        low, high = g.Where(reached, middle + 1, low), g.Where(reached, high, middle)
        return Step([low, high], proceed=any_of(low < high))

    bounds = [g.tensor(bound, INT64).broadcast_to(*values.shape) for bound in (0, size)]
    (low, _), _ = loop(g, None, bisect, bounds)
    return low


@lowering("argmax", "argmin", "_npi_argmax", "_npi_argmin")
def arg_extreme(
    g: Builder, data: Value, *, node: Node, axis: int | None = None, keepdims: bool = False
) -> Value:
    find = g.ArgMax if node.op.endswith("max") else g.ArgMin
    rows, along = lanes(data, axis)
    index = find(rows, axis=along, keepdims=int(keepdims))
    if keepdims and rows is not data:
        index = index.reshape(*[1] * data.rank)
    return index if node.op.startswith("_npi_") else at_least_1d(index).astype(data.dtype)


@lowering("argmax_channel")
def argmax_channel(g: Builder, data: Value) -> Value:
    return g.ArgMax(data, axis=data.axis(1), keepdims=0).astype(data.dtype)


@lowering(
    *("sort", "_npi_sort", "argsort", "_npi_argsort"),
    outputs=lambda node: numbered(1 if "arg" in node.op else 2),
)
def sort(
    g: Builder,
    data: Value,
    *,
    node: Node,
    axis: int | None = -1,
    is_ascend: bool = True,
    is_ascend_s: bool = True,  # as MXNet 2 misspells it on export
    dtype: DType = FLOAT32,
) -> Value:
    values, indices = ranked(*lanes(data, axis), ascending=is_ascend and is_ascend_s)
    return indices.astype(dtype) if "arg" in node.op else values


def _topk_outputs(node: Node) -> list[str]:
    return numbered(2 if node.attrs.get("ret_typ") in ("value", "both") else 1)


@lowering("topk", "_npx_topk", outputs=_topk_outputs)
def topk(
    g: Builder,
    data: Value,
    *,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: Literal["value", "indices", "mask", "both"] = "indices",
    is_ascend: bool = False,
    dtype: DType = FLOAT32,
) -> Value | list[Value]:
    rows, along = lanes(data, axis)
    values, indices = ranked(rows, along, k if k > 0 else None, ascending=is_ascend)
    match ret_typ:
        case "value":
            return values
        case "indices":
            return indices.astype(dtype)
        case "both":
            return [values, indices.astype(dtype)]
    blank, marks = g.full(rows.shape, 0, data.dtype), g.full(indices.shape, 1, data.dtype)
    return g.ScatterElements(blank, indices, marks, axis=along).reshape(*data.shape)


@lowering("_npi_percentile")
def percentile(
    g: Builder,
    data: Value,
    q: Value | None = None,
    *,
    axis: Ints | None = None,
    interpolation: Literal["linear", "lower", "higher", "midpoint", "nearest"] = "linear",
    keepdims: bool = False,
    q_scalar: float | None = None,
) -> Value:
    if q_scalar is not None:
        q = g.tensor(q_scalar, FLOAT64)
    if q is None:
        raise ConversionError("it needs either q_scalar or a second input, q")
    axes = numpy_axes(data, axis)
    kept = [i for i in range(data.rank) if i not in axes]
    size = count(data, axes)
    pooled = widened(data).transpose(*axes, *kept).reshape(size, *(data.shape[i] for i in kept))
    ordered, _ = ranked(pooled, 0)

    def at(place: Value) -> Value:
        return g.Gather(ordered, place.astype(INT64))

    place = (q.astype(FLOAT64) * (size - 1) / 100).astype(FLOAT32)
    below, above = g.Floor(place), g.Ceil(place)
    if interpolation in ("linear", "midpoint"):
        share = place - below if interpolation == "linear" else (above - below) / 2
        share = share.astype(ordered.dtype).reshape(*q.shape, *[1] * len(kept))
        result = at(below) * (1 - share) + at(above) * share
    else:
        result = at({"lower": below, "higher": above}.get(interpolation, round_half_away(place)))
    if keepdims:
        return result.reshape(*q.shape, *(1 if i in axes else n for i, n in enumerate(data.shape)))
    return result
