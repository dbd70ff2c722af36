"""Operators that choose, bound or test the elements of a tensor."""

import numpy as np

from symserve.converter.attributes import FLOAT32, INT64
from symserve.converter.builder import Builder
from symserve.converter.lowering.arithmetic import any_of, maximum, minimum, truth
from symserve.converter.lowering.casts import alike, is_float, of_one_type, promoted, widened
from symserve.converter.lowering.normalization import along
from symserve.converter.registry import lowering
from symserve.converter.value import Value
from symserve.errors import ConversionError


@lowering("where", "_sparse_where")
def where(g: Builder, condition: Value, x: Value, y: Value) -> Value:
    x, y = alike(x, y)
    if condition.rank == 1:  # it chooses whole rows
        rows = condition.expect(x.shape[:1], "the condition")
        return g.Where(along(truth(rows), 0, x.rank), x, y, shape=x.shape)
    condition = condition.expect(x.shape, "the condition")
    return g.Where(truth(condition), x, y, shape=condition.shape)


@lowering("_npi_where")
def numpy_where(g: Builder, condition: Value, x: Value, y: Value) -> Value:
    return g.Where(truth(condition), *promoted(x, y))


@lowering("_npi_where_lscalar")
def where_scalar_else_tensor(g: Builder, condition: Value, y: Value, *, scalar: float = 0) -> Value:
    return g.Where(truth(condition), scalar, y)


@lowering("_npi_where_rscalar")
def where_tensor_else_scalar(g: Builder, condition: Value, x: Value, *, scalar: float = 0) -> Value:
    return g.Where(truth(condition), x, scalar)


@lowering("_npi_where_scalar2")
def where_scalars(g: Builder, condition: Value, *, x: float = 0, y: float = 0) -> Value:
    return g.Where(truth(condition), g.tensor(x, FLOAT32), y)


@lowering("element_mask")
def element_mask(g: Builder, data: Value, mask: Value) -> Value:
    data, mask = of_one_type(data, mask.expect(data.shape[:1], "the mask"))
    return data * along(mask, 0, data.rank)


@lowering("clip", "_sparse_clip", "_npi_clip")
def clip(g: Builder, data: Value, *, a_min: float, a_max: float) -> Value:
    low, high = (_bound(data, limit) for limit in (a_min, a_max))
    if a_min > a_max:  # MXNet tests the upper bound first
        return g.Where(data > high, high, maximum(data, low))
    return minimum(maximum(data, low), high) if data.dtype == INT64 else g.Clip(data, low, high)


@lowering("_npi_nan_to_num", ignore={"copy"})
def nan_to_num(
    g: Builder,
    data: Value,
    *,
    nan: float = 0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Value:
    if not is_float(data):
        return data
    largest = float(np.finfo(data.dtype).max)
    data = g.Where(g.IsNaN(data), nan, data)
    data = g.Where(data > largest, largest if posinf is None else posinf, data)
    return g.Where(data < -largest, -largest if neginf is None else neginf, data)


@lowering("_contrib_allclose")
def allclose(
    g: Builder,
    a: Value,
    b: Value,
    *,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = True,
) -> Value:
    a, b = map(widened, alike(a, b))
    close = g.Equal(a, b) | (g.Abs(a - b) <= atol + rtol * g.Abs(b))
    if equal_nan:
        close |= g.IsNaN(a) & g.IsNaN(b)
    return (~any_of(~close)).astype("uint8")


@lowering("_npx_constraint_check")
def constraint_check(g: Builder, data: Value, *, msg: str = "Constraint violated.") -> Value:
    violated = any_of(~truth(data))
    if violated.constant is not None and violated.constant:
        raise ConversionError(msg)
    # ONNX has no assertion, but an index out of range stops the run and names this layer.
    return g.Gather([True], violated.astype(INT64))


def _bound(data: Value, limit: float) -> Value:
    """MXNet keeps a bound in float32, and never applies one that the type cannot reach."""
    with np.errstate(over="ignore"):
        limit = float(np.float32(limit))
    if data.dtype.kind in "iu":
        reach = np.iinfo(data.dtype)
        limit = min(max(limit, reach.min), reach.max)
    return data.g.tensor(limit, data.dtype)
