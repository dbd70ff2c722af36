"""Running sums and differences along an axis."""

from symserve.converter.attributes import BOOL, INT64, DType
from symserve.converter.builder import Builder
from symserve.converter.lowering.ordering import lanes
from symserve.converter.registry import lowering
from symserve.converter.value import Value
from symserve.errors import ConversionError

#: Each order is three nodes, and MXNet's own binomial coefficients overflow beyond this one.
_HIGHEST_ORDER = 33


@lowering("cumsum", "_np_cumsum", "_npi_cumsum")
def cumsum(
    g: Builder, data: Value, *, axis: int | None = None, dtype: DType | None = None
) -> Value:
    if dtype is None:
        dtype = INT64 if data.dtype == BOOL else data.dtype
    return g.CumSum(*lanes(data.astype(dtype), axis))


@lowering("_npi_diff")
def diff(g: Builder, data: Value, *, n: int = 1, axis: int = -1) -> Value:
    if not 0 <= n <= _HIGHEST_ORDER:
        raise ConversionError(f"n={n} is not between 0 and {_HIGHEST_ORDER}")
    for _ in range(n):
        data = data.narrow(axis, 1, None) - data.narrow(axis, None, -1)
    return data


@lowering("_npi_ediff1d")
def ediff1d(
    g: Builder,
    data: Value,
    *ends: Value,
    to_begin_arr_given: bool = False,
    to_end_arr_given: bool = False,
    to_begin_scalar: float | None = None,
    to_end_scalar: float | None = None,
) -> Value:
    def end(index: int, given: bool, scalar: float | None) -> list[Value]:
        if given:
            return [ends[index].reshape(ends[index].size).astype(data.dtype)]
        return [] if scalar is None else [g.tensor([scalar], data.dtype)]

    before = end(0, to_begin_arr_given, to_begin_scalar)
    after = end(-1, to_end_arr_given, to_end_scalar)
    return g.concat([*before, diff(g, data.reshape(data.size)), *after], 0)
