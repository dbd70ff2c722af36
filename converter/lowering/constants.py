"""Operators that make a tensor from their attributes, and at most the shape of an input."""

import math
from collections.abc import Iterable

import numpy as np

from symserve.converter.attributes import FLOAT32, INT64, DType, Ints, parse_dtype
from symserve.converter.builder import Builder
from symserve.converter.registry import lowering
from symserve.converter.sizes import Dim, Shape
from symserve.converter.symbol import Node
from symserve.converter.value import Value
from symserve.errors import ConversionError

_FLOAT64 = np.dtype("float64")
_INT32 = np.dtype("int32")
_MAX_COUNT = 2**31 - 1  # MXNet's own limit
_WINDOWS = {"hanning": (0.5, -0.5), "hamming": (0.54, -0.46), "blackman": (0.42, -0.5, 0.08)}


@lowering("_full", "_npi_full", ignore={"ctx"})
def full(
    g: Builder, *, value: float, shape: Ints | None = None, dtype: DType | None = None
) -> Value:
    if shape is None or not (shape or g.numpy_shapes):
        raise ConversionError("it has no shape")
    unknown = (-1,) if g.numpy_shapes else (-1, 0)
    sizes = [g.deferred_size() if size in unknown else checked_count(size) for size in shape]
    return g.full(sizes, value, dtype or FLOAT32)


@lowering("_zeros", "_npi_zeros", "_ones", "_npi_ones", ignore={"ctx"})
def zeros_or_ones(
    g: Builder, *, node: Node, shape: Ints | None = None, dtype: DType | None = None
) -> Value:
    return full(g, value=int(node.op.endswith("ones")), shape=shape, dtype=dtype)


@lowering("_zeros_without_dtype", ignore={"ctx"})
def zeros_without_dtype(g: Builder, *, shape: Ints | None = None, dtype: str = "-1") -> Value:
    return full(g, value=0, shape=shape, dtype=None if dtype == "-1" else parse_dtype(dtype))


@lowering("_npi_full_like", ignore={"ctx"})
def full_like(g: Builder, data: Value, *, fill_value: float, dtype: DType | None = None) -> Value:
    return g.full(data.shape, fill_value, dtype or data.dtype)


@lowering(
    *("zeros_like", "_sparse_zeros_like", "_np_zeros_like", "ones_like", "_np_ones_like"),
    ignore={"dtype", "ctx"},  # GluonCV passes them, but MXNet reads no attribute here
)
def zeros_or_ones_like(g: Builder, data: Value, *, node: Node) -> Value:
    return full_like(g, data, fill_value=int("ones" in node.op))


@lowering("_arange", "_npi_arange", ignore={"ctx"})
def arange(
    g: Builder,
    *,
    start: float,
    stop: float | None = None,
    step: float = 1,
    repeat: int = 1,
    infer_range: bool = False,
    dtype: DType | None = None,
) -> Value:
    if stop is None and infer_range:
        return _progression(g, g.deferred_size(), start, step, repeat, dtype or FLOAT32)
    if stop is None:
        start, stop = 0, start
    count = checked_count(max(math.ceil((stop - start) / step), 0) * repeat)
    return _progression(g, count, start, step, repeat, dtype or FLOAT32)


@lowering("_contrib_arange_like", "_npx_arange_like", ignore={"ctx"})
def arange_like(
    g: Builder,
    data: Value,
    *,
    start: float = 0,
    step: float = 1,
    repeat: int = 1,
    axis: int | None = None,
) -> Value:
    if axis is None:
        return _progression(g, data.size, start, step, repeat, data.dtype).reshape(*data.shape)
    return _progression(g, data.shape[data.axis(axis)], start, step, repeat, data.dtype)


@lowering("_linspace", "_npi_linspace", ignore={"ctx"})
def linspace(
    g: Builder,
    *,
    start: float,
    stop: float,
    num: int,
    endpoint: bool = True,
    dtype: DType | None = None,
) -> Value:
    step = (stop - start) / (num - endpoint) if num > endpoint else 0
    return _progression(g, checked_count(num), start, step, 1, _FLOAT64).astype(dtype or FLOAT32)


@lowering("_npi_logspace", ignore={"ctx"})
def logspace(
    g: Builder,
    *,
    start: float,
    stop: float,
    num: int,
    endpoint: bool = True,
    base: float = 10,
    dtype: DType | None = None,
) -> Value:
    exponents = linspace(g, start=start, stop=stop, num=num, endpoint=endpoint, dtype=_FLOAT64)
    return g.Pow(np.float64(base), exponents).astype(dtype or FLOAT32)


@lowering("_npi_indices", ignore={"ctx"})
def indices(g: Builder, *, dimensions: Ints, dtype: DType | None = _INT32) -> Value:
    shape = tuple(map(checked_count, dimensions))
    return g.stack(_grids(g, shape, range(len(shape))), 0).astype(dtype or INT64)


@lowering("_contrib_index_array")
def index_array(g: Builder, data: Value, *, axes: Ints | None = None) -> Value:
    chosen = range(data.rank) if axes is None else map(data.axis, axes)
    return g.stack(_grids(g, data.shape, chosen), data.rank)


@lowering(*(f"_npi_{name}" for name in _WINDOWS), ignore={"ctx"})
def window(g: Builder, *, node: Node, M: int, dtype: DType | None = None) -> Value:
    """A sum of cosines."""
    if M <= 1:
        return g.full([max(M, 0)], 1, dtype or FLOAT32)
    angles = linspace(g, start=0, stop=2 * math.pi, num=M)
    level, *weights = _WINDOWS[node.op.removeprefix("_npi_")]
    waves = [weight * g.Cos(angles * harmonic) for harmonic, weight in enumerate(weights, 1)]
    return (g.Sum(*waves) + level).astype(dtype or FLOAT32)


def coordinates(g: Builder, shape: Shape, axis: int) -> Value:
    """Each element's position along an axis, in a tensor that broadcasts to the shape."""
    return g.arange(shape[axis])[(..., *[None] * (len(shape) - 1 - axis))]


def checked_count(count: int) -> int:
    if not 0 <= count <= _MAX_COUNT:
        raise ConversionError(f"an axis cannot have {count} elements")
    return count


def _grids(g: Builder, shape: Shape, axes: Iterable[int]) -> list[Value]:
    return [coordinates(g, shape, axis).broadcast_to(*shape) for axis in axes]


def _progression(
    g: Builder, count: Dim, start: float, step: float, repeat: int, dtype: DType
) -> Value:
    if repeat < 1:
        raise ConversionError(f"repeat={repeat} is not positive")
    if dtype.kind != "f" or dtype == np.float16:  # MXNet's test for a fractional type misses half
        start, step = math.trunc(start), math.trunc(step)
    wide = np.promote_types(dtype, FLOAT32) if dtype.kind == "f" else INT64
    values = (g.arange(count) / repeat if repeat > 1 else g.arange(count)).astype(wide)
    if step != 1:
        values = values * step
    if start != 0:
        values = values + start
    return values.astype(dtype)
