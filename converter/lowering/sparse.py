"""Operators that MXNet has only for sparse arrays, which are dense here."""

from symserve.converter.attributes import BOOL, INT64
from symserve.converter.builder import Builder
from symserve.converter.lowering.scattering import is_listed, mask_assign_scalar
from symserve.converter.registry import lowering
from symserve.converter.value import Value


@lowering("_sparse_retain")
def retain(g: Builder, data: Value, indices: Value) -> Value:
    return mask_assign_scalar(g, data, ~is_listed(indices, data.shape[0]), value=0)


@lowering("_contrib_getnnz")
def count_stored(g: Builder, data: Value, *, axis: int | None = None) -> Value:
    if axis is None:
        data, axis = data.reshape(1, -1), 1
    stored = data.expect([None, None], "data").astype(BOOL).astype(INT64)
    return g.ReduceSum(stored, [data.axis(axis)], keepdims=0)
