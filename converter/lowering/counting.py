"""Operators that find, count or bin the values in a tensor."""

from symserve.converter.attributes import INT64, Floats, is_on
from symserve.converter.builder import Builder
from symserve.converter.lowering.arithmetic import truth
from symserve.converter.lowering.casts import FLOAT64, is_float, of_one_type
from symserve.converter.lowering.ordering import lanes, search_sorted
from symserve.converter.lowering.reductions import at_least_1d, largest
from symserve.converter.registry import lowering, numbered
from symserve.converter.sizes import Dim
from symserve.converter.symbol import Node
from symserve.converter.value import Value
from symserve.errors import ConversionError


def tally(bins: Value, size: Dim, weights: Value) -> Value:
    """The total weight that falls in each of `size` bins, along the last axis."""
    empty = bins.g.full([*bins.shape[:-1], size], 0, weights.dtype)
    return _add_to(empty, bins, weights)


def _add_to(totals: Value, bins: Value, weights: Value) -> Value:
    # onnxruntime has a float16 kernel, but it cannot add.
    dtype = FLOAT64 if is_float(weights) else INT64
    amounts = weights.astype(dtype).broadcast_to(*bins.shape)
    result = bins.g.ScatterElements(totals.astype(dtype), bins, amounts, axis=-1, reduction="add")
    return result.astype(weights.dtype)


def _unique_outputs(node: Node) -> list[str]:
    extras = ("return_index", "return_inverse", "return_counts")
    return numbered(1 + sum(is_on(node.attrs.get(name)) for name in extras))


@lowering("_npi_unique", outputs=_unique_outputs)
def unique(
    g: Builder,
    data: Value,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> list[Value]:
    rows, along = lanes(data, axis)
    shape = [None if i == along else size for i, size in enumerate(rows.shape)]
    shapes: list[list[Dim | None]] = [shape, [None], [rows.shape[along]], [None]]
    # Without an axis onnxruntime compares elements, which is far faster than comparing slices.
    results = g.multi("Unique", 4, rows, axis=along if rows.rank > 1 else None, shapes=shapes)
    wanted = True, return_index, return_inverse, return_counts
    return [result for result, keep in zip(results, wanted, strict=True) if keep]


@lowering("_npx_nonzero", "_npi_nonzero")
def nonzero(g: Builder, data: Value) -> Value:
    mask = at_least_1d(truth(data))
    return g.NonZero(mask, shape=[mask.rank, None]).transpose(1, 0)


@lowering("_npi_bincount")
def bincount(
    g: Builder,
    data: Value,
    weights: Value | None = None,
    *,
    minlength: int = 0,
    has_weights: bool = False,
) -> Value:
    bins = data.astype(INT64).reshape(data.size)
    if weights is None or not has_weights:
        weights = g.tensor(1, data.dtype)
    size = largest(g.concat([bins + 1, g.tensor([minlength])], 0), [0], keepdims=True)
    empty = g.Expand(g.tensor(0, weights.dtype), size, shape=[None])
    # A negative value must stop the run, where ONNX would count it from the end.
    return _add_to(empty, g.Where(bins < 0, size, bins), weights)


@lowering("_histogram", "_npi_histogram", outputs=numbered(2))
def histogram(
    g: Builder,
    data: Value,
    bins: Value | None = None,
    *,
    bin_cnt: int | None = None,
    range: Floats | None = None,
) -> list[Value]:
    values = data.reshape(data.size)
    if bins is not None:
        values, edges = of_one_type(values, bins.expect([None], "bins"))
        inside = (values >= edges[0]) & (values <= edges[-1])
    elif bin_cnt is not None and bin_cnt > 0 and range is not None:
        low, high = range
        if low == high:
            low, high = low - 0.5, high + 0.5
        steps = g.arange(bin_cnt + 1, FLOAT64)
        edges = ((high * steps + (bin_cnt - steps) * low) / bin_cnt).astype(data.dtype)
        exact = values.astype(FLOAT64)
        inside = (exact >= low) & (exact <= high)
        if not is_float(data) and (low % 1 or (high - low) % bin_cnt):
            raise ConversionError("MXNet's own result is unreliable: it truncates the bins' edges")
    else:
        raise ConversionError("it needs either bin_cnt and range, or a second input, bins")
    size = edges.shape[0] - 1
    index = g.Clip(search_sorted(edges, values) - 1, 0, size - 1)  # the last bin is closed
    return [tally(index, size, inside.astype(INT64)), edges]
