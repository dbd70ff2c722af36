"""Sums, products, extremes and moments over some axes."""

from collections.abc import Callable, Sequence

from symserve.converter.attributes import BOOL, FLOAT32, INT64, DType, Ints
from symserve.converter.builder import Builder
from symserve.converter.control import Step, loop
from symserve.converter.lowering.arithmetic import truth
from symserve.converter.lowering.casts import FLOAT64, is_float, of_one_type, widened
from symserve.converter.lowering.normalization import along
from symserve.converter.lowering.permuting import distinct_axes
from symserve.converter.registry import lowering, numbered
from symserve.converter.sizes import Dim, at_least, product
from symserve.converter.symbol import Node
from symserve.converter.value import Value
from symserve.errors import ConversionError

#: Takes a tensor, the axes to reduce, and whether to keep them with size 1.
Reducer = Callable[[Value, Sequence[int], bool], Value]
#: MXNet compensates for rounding as it adds. Over this many terms, plain float32 would drift.
_LONG_SUM = 1 << 16


def reduce(op: str, x: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    """One of ONNX's reductions, except that no axes mean none rather than all."""
    terms = count(x, axes)
    if op in ("ReduceSum", "ReduceMean") and x.dtype == FLOAT32 and at_least(terms, _LONG_SUM):
        return reduce(op, x.astype(FLOAT64), axes, keepdims).astype(FLOAT32)
    return x.g.multi(op, 1, x, axes, keepdims=int(keepdims))[0] if axes else x


def total(x: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    """Integers wrap around as in MXNet, where onnxruntime's own sum would saturate."""
    return reduce("ReduceSum", x if is_float(x) else x.astype(INT64), axes, keepdims).astype(
        x.dtype
    )


def prod(x: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    if is_float(x) or not axes:
        return reduce("ReduceProd", x, axes, keepdims)
    g = x.g
    if x.constant is not None:
        return g.constant(x.constant.prod(tuple(axes), x.dtype, keepdims=keepdims))
    # onnxruntime multiplies integers as doubles, which neither wrap around nor stay exact.
    others = [axis for axis in range(x.rank) if axis not in axes]
    shape = [x.shape[axis] for axis in others]
    factors = x.transpose(*axes, *others).reshape(count(x, axes), *shape)

    def multiply(turn: Value, products: list[Value]) -> Step:
        return Step([products[0] * g.Gather(factors, turn)])

    (result,), _ = loop(g, count(x, axes), multiply, [g.full(shape, 1, x.dtype)])
    return g.Unsqueeze(result, axes) if keepdims else result


def mean(x: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    if is_float(x):
        return reduce("ReduceMean", x, axes, keepdims)
    return total(x, axes, keepdims) / count(x, axes)


def largest(x: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    return _extreme("Max", x, axes, keepdims)


def smallest(x: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    return _extreme("Min", x, axes, keepdims)


def count(x: Value, axes: Sequence[int]) -> Dim:
    return product(x.shape[axis] for axis in axes)


def numpy_axes(x: Value, axis: Sequence[int] | None) -> list[int]:
    """The axes to reduce, in order. None means all."""
    if axis is None or x.rank == 0:
        return list(range(x.rank))
    return sorted(distinct_axes(x, tuple(axis)))


def classic_axes(x: Value, axis: Sequence[int] | None, exclude: bool = False) -> list[int]:
    """As `numpy_axes`, but an empty tuple means all too."""
    axes = numpy_axes(x, axis or None)
    return [i for i in range(x.rank) if i not in axes] if axis and exclude else axes


def at_least_1d(x: Value) -> Value:
    """What a classic operator returns in place of a scalar."""
    return x if x.rank else x.reshape(1)


def _extreme(which: str, x: Value, axes: Sequence[int], keepdims: bool) -> Value:
    g = x.g
    if not axes:
        return x
    if x.dtype == INT64:  # onnxruntime misorders values that differ in bit 31, except in ArgMax
        for axis in axes:
            x = g.GatherElements(x, g.multi(f"Arg{which}", 1, x, axis=axis)[0], axis=axis)
        return x if keepdims else g.Squeeze(x, axes)
    result = reduce(f"Reduce{which}", x, axes, keepdims)
    # onnxruntime's extremes skip NaN. The L1 norm does not, and is never below either of them.
    return g.Min(result, reduce("ReduceL1", x, axes, keepdims)) if is_float(x) else result


def _skipping_nan(reducer: Reducer, neutral: int) -> Reducer:
    def skipping(x: Value, axes: Sequence[int], keepdims: bool) -> Value:
        return reducer(x.g.Where(x.g.IsNaN(x), neutral, x) if is_float(x) else x, axes, keepdims)

    return skipping


_CLASSIC: dict[str, Reducer] = {
    **dict.fromkeys(("sum", "sum_axis", "_sparse_sum"), total),
    **dict.fromkeys(("mean", "_sparse_mean"), mean),
    **dict.fromkeys(("max", "max_axis"), largest),
    **dict.fromkeys(("min", "min_axis"), smallest),
    "prod": prod,
    "nansum": _skipping_nan(total, 0),
    "nanprod": _skipping_nan(prod, 1),
    "_square_sum": lambda x, axes, keepdims: total(x * x, axes, keepdims),
}
_NUMPY: dict[str, Reducer] = {
    **dict.fromkeys(("_np_sum", "_npi_sum"), total),
    **dict.fromkeys(("_np_prod", "_np_product", "_npi_prod"), prod),
    **dict.fromkeys(("_np_max", "_np_amax", "_npi_max", "_npi_amax"), largest),
    **dict.fromkeys(("_np_min", "_np_amin", "_npi_min", "_npi_amin"), smallest),
    "_npi_mean": mean,
}


@lowering(*_CLASSIC)
def classic_reduction(
    g: Builder,
    data: Value,
    *,
    node: Node,
    axis: Ints | None = None,
    keepdims: bool = False,
    exclude: bool = False,
) -> Value:
    return at_least_1d(_CLASSIC[node.op](data, classic_axes(data, axis, exclude), keepdims))


@lowering(*_NUMPY)
def numpy_reduction(
    g: Builder,
    data: Value,
    *,
    node: Node,
    axis: Ints | None = None,
    dtype: DType | None = None,
    keepdims: bool = False,
    initial: None = None,  # MXNet declares it, but takes no value
) -> Value:
    reducer = _NUMPY[node.op]
    if dtype is None:
        if reducer is mean and not is_float(data):
            dtype = FLOAT32
        else:
            dtype = INT64 if data.dtype == BOOL and reducer in (total, prod) else data.dtype
    if dtype != data.dtype:  # accumulate widely, and convert only the result
        data = data.astype(FLOAT64 if is_float(data) or dtype.kind == "f" else INT64)
    return reducer(data, numpy_axes(data, axis), keepdims).astype(dtype)


@lowering("_np_any", "_np_sometrue", "_npi_any", "_np_all", "_npi_all")
def any_or_all(
    g: Builder, data: Value, *, node: Node, axis: Ints | None = None, keepdims: bool = False
) -> Value:
    reducer = smallest if node.op.endswith("all") else largest
    return truth(reducer(truth(data).astype("uint8"), numpy_axes(data, axis), keepdims))


@lowering("moments", outputs=numbered(2))
def moments(
    g: Builder, data: Value, *, axes: Ints | None = None, keepdims: bool = False
) -> list[Value]:
    results = _mean_and_variance(widened(data), classic_axes(data, axes), keepdims)
    return [at_least_1d(result).astype(data.dtype) for result in results]


@lowering("_npi_var", "_npi_std", outputs=lambda node: [node.op.removeprefix("_npi_")])
def variance(
    g: Builder,
    data: Value,
    *,
    node: Node,
    axis: Ints | None = None,
    dtype: DType | None = None,
    ddof: int = 0,
    keepdims: bool = False,
) -> Value:
    if not is_float(data):
        raise ConversionError("MXNet's own result is unreliable: it truncates an integer mean")
    axes = numpy_axes(data, axis)
    _, spread = _mean_and_variance(widened(data), axes, keepdims)
    if ddof:
        spread = spread * count(data, axes) / (count(data, axes) - ddof)
    result = g.Sqrt(spread) if node.op == "_npi_std" else spread
    return result.astype(data.dtype if dtype is None else dtype)


@lowering("_npi_average", outputs=numbered(2))
def average(
    g: Builder,
    data: Value,
    weights: Value | None = None,
    *,
    axis: Ints | None = None,
    returned: bool = False,
    weighted: bool = True,
) -> list[Value]:
    axes = numpy_axes(data, axis)
    if weights is None or not weighted:
        return [mean(data, axes), g.tensor(count(data, axes), data.dtype)]
    data, weights = of_one_type(data, weights)
    if weights.rank == data.rank or len(axes) != 1:
        mass = total(weights.expect(data.shape, "the weights"), axes)
    else:
        weights = weights.expect([data.shape[axis] for axis in axes], "the weights")
        mass, weights = total(weights, [0]), along(weights, axes[0], data.rank)
    return [total(data * weights, axes) / mass, mass]


def _mean_and_variance(x: Value, axes: Sequence[int], keepdims: bool) -> tuple[Value, Value]:
    centre = mean(x, axes, keepdims=True)
    deviation = x - centre
    spread = mean(deviation * deviation, axes, keepdims)
    return centre.reshape(*spread.shape), spread
