"""Norms of vectors and matrices."""

import math
from typing import Literal

from symserve.converter.attributes import DType, Ints
from symserve.converter.builder import Builder
from symserve.converter.lowering.arithmetic import truth
from symserve.converter.lowering.casts import is_float, widened
from symserve.converter.lowering.decompositions import real
from symserve.converter.lowering.reductions import (
    at_least_1d,
    classic_axes,
    largest,
    numpy_axes,
    reduce,
    smallest,
    total,
)
from symserve.converter.registry import lowering, numbered
from symserve.converter.value import Value
from symserve.errors import ConversionError
from symserve.ops.custom.decompositions import singular_values

#: Values of `flag`, by which NumPy mode says what `ord` cannot.
_FLATTENED, _FROBENIUS, _NUCLEAR = -2, 1, 2


@lowering("norm", "_sparse_norm", "_npx_norm")
def norm(
    g: Builder,
    data: Value,
    *,
    ord: Literal[1, 2] = 2,
    axis: Ints | None = None,
    out_dtype: DType | None = None,
    keepdims: bool = False,
) -> Value:
    result = at_least_1d(_vector_norm(data, ord, classic_axes(data, axis), keepdims))
    return result.astype(data.dtype if out_dtype is None else out_dtype)


@lowering("_npi_norm", outputs=numbered(4))
def numpy_norm(
    g: Builder,
    data: Value,
    *,
    ord: float = 2,
    axis: Ints | None = None,
    keepdims: bool = False,
    flag: int = -1,
) -> Value:
    if axis is None and flag != _FLATTENED:
        axis = tuple(range(data.rank)[-2:])
    axes = numpy_axes(data, axis)
    if axis is None or (len(axes) == 2 and flag == _FROBENIUS):
        return _vector_norm(data, 2, axes, keepdims).astype(data.dtype)
    if len(axes) < 2:
        return _vector_norm(data, ord, axes, keepdims).astype(data.dtype)
    if abs(ord) == 2 or flag == _NUCLEAR:
        others = [each for each in range(data.rank) if each not in axes]
        (values,) = g.custom(singular_values, real(data).transpose(*others, *axes))
        combine = total if flag == _NUCLEAR else largest if ord > 0 else smallest
        result = combine(values, [len(others)], False).astype(data.dtype)
        return g.Unsqueeze(result, axes) if keepdims else result
    rows, columns = map(data.axis, axis)
    sums = total(g.Abs(data), [rows if abs(ord) == 1 else columns], keepdims=True)
    return (largest if ord > 0 else smallest)(sums, axes, keepdims)


def _vector_norm(data: Value, order: float, axes: list[int], keepdims: bool) -> Value:
    g = data.g
    if not axes and order != 0:
        return g.Abs(data)
    if order == 1:
        return reduce("ReduceL1", data, axes, keepdims)
    if not is_float(data):
        raise ConversionError("MXNet's own result is unreliable: it scales integers by division")
    x = widened(data)
    if order == 2:
        return reduce("ReduceL2", x, axes, keepdims)
    if order == 0:
        return total(truth(x).astype(x.dtype), axes, keepdims)
    if math.isinf(order):
        return (largest if order > 0 else smallest)(g.Abs(x), axes, keepdims)
    powers = g.Pow(g.Abs(x), g.tensor(order, x.dtype))
    return g.Pow(total(powers, axes, keepdims), g.tensor(1 / order, x.dtype))
