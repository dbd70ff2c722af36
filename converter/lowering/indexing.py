"""Operators that read the elements to which a tensor of indices points."""

from typing import Literal

from symserve.converter.attributes import BOOL, FLOAT32, INT64, DType, Ints
from symserve.converter.builder import Builder
from symserve.converter.lowering.constants import checked_count
from symserve.converter.lowering.reshaping import drop_axes
from symserve.converter.registry import lowering
from symserve.converter.sizes import Dim, product
from symserve.converter.value import Value
from symserve.errors import ConversionError

Mode = Literal["clip", "wrap", "raise"]

_UNLIMITED = 2**63 - 1


@lowering("take", "_npi_take")
def take(g: Builder, data: Value, indices: Value, *, axis: int = 0, mode: Mode = "clip") -> Value:
    axis = data.axis(axis)
    return g.Gather(data, positions(indices, data.shape[axis], mode), axis=axis)


@lowering(
    *("Embedding", "_npx_embedding", "_sparse_Embedding", "_contrib_SparseEmbedding"),
    ignore={"dtype", "sparse_grad", "deterministic"},  # the result has the weight's type
)
def embedding(g: Builder, data: Value, weight: Value, *, input_dim: int, output_dim: int) -> Value:
    return take(g, weight.expect([input_dim, output_dim], "weight"), data)


@lowering("pick", "_npx_pick", "choose_element_0index")
def pick(
    g: Builder,
    data: Value,
    index: Value,
    *,
    axis: int = -1,
    keepdims: bool = False,
    mode: Literal["clip", "wrap"] = "clip",
) -> Value:
    axis = data.axis(axis)
    if index.rank < data.rank:
        index = g.Unsqueeze(index, [axis])
    index = positions(index.expect(data.shape_with(axis, 1), "index"), data.shape[axis], mode)
    picked = g.GatherElements(data, index, axis=axis, shape=index.shape)
    keep = keepdims or (data.rank == 1 and not g.numpy_shapes)
    return picked if keep else drop_axes(picked, [axis])


@lowering("batch_take")
def batch_take(g: Builder, data: Value, indices: Value) -> Value:
    if any(size != 1 for size in data.shape[1:-1]):
        raise ConversionError(f"MXNet's own result is unreliable for {data}, which is no matrix")
    return pick(g, data.reshape(*indices.shape, data.shape[-1]), indices)


@lowering("gather_nd", "_npi_gather_nd", "_npx_gather_nd", "_npi_advanced_indexing_multiple")
def gather_nd(g: Builder, data: Value, indices: Value) -> Value:
    depth = g.axes.fixed(indices.shape[0], "the first axis of indices")
    if indices.rank < 2 or depth > data.rank:
        raise ConversionError(f"{indices} cannot hold coordinates in {data}")
    # MXNet adds the axis's size before it truncates, so a negative fraction rounds down.
    whole = (g.Floor(indices) if indices.dtype.kind == "f" else indices).astype(INT64)
    return g.GatherND(data, whole.moveaxis(0, -1), shape=indices.shape[1:] + data.shape[depth:])


@lowering("_contrib_boolean_mask", "_npi_boolean_mask")
def boolean_mask(g: Builder, data: Value, index: Value, *, axis: Literal[0] = 0) -> Value:
    chosen = index.expect(data.shape[:1], "index").astype(BOOL)
    return g.Compress(data, chosen, axis=0, shape=(None, *data.shape[1:]))


@lowering("_npi_advanced_indexing")
def advanced_indexing(g: Builder, data: Value, indices: Value) -> Value:
    if indices.dtype == BOOL:
        return boolean_mask(g, data, indices)
    return take(g, data, indices, mode="raise")


@lowering("one_hot", "_npx_one_hot")
def one_hot(
    g: Builder,
    indices: Value,
    *,
    depth: int,
    on_value: float = 1,
    off_value: float = 0,
    dtype: DType = FLOAT32,
) -> Value:
    # ONNX's OneHot counts a negative index from the end, where MXNet leaves the row off.
    hot = g.Equal(indices.astype(INT64)[..., None], g.arange(checked_count(depth)))
    if (on_value, off_value) == (1, 0):
        return hot.astype(dtype)
    return g.Where(hot, g.tensor(on_value, dtype), g.tensor(off_value, dtype))


@lowering("_ravel_multi_index", "ravel_multi_index")
def ravel_multi_index(g: Builder, data: Value, *, shape: Ints) -> Value:
    rows = data.expect([len(shape), None], "data").astype(INT64)
    return g.ReduceSum(rows * _strides(g, shape, 2), [0], keepdims=0).astype(data.dtype)


@lowering("_unravel_index", "unravel_index", "_npi_unravel_index")
def unravel_index(g: Builder, data: Value, *, shape: Ints) -> Value:
    quotients = data.astype(INT64)[None] / _strides(g, shape, data.rank + 1)
    # The first coordinate keeps what exceeds the shape.
    limits = g.tensor([_UNLIMITED, *shape[1:]]).reshape(len(shape), *[1] * data.rank)
    return (quotients - quotients / limits * limits).astype(data.dtype)


def positions(indices: Value, size: Dim, mode: Mode) -> Value:
    """Indices of any type as int64, brought within an axis. With "raise", the engine checks."""
    g, whole = indices.g, indices.astype(INT64)
    if mode == "raise":
        return whole
    return g.Clip(whole, 0, size - 1) if mode == "clip" else g.Mod(whole, size)


def _strides(g: Builder, shape: Ints, rank: int) -> Value:
    """The step of each axis through a flattened tensor, along the first of `rank` axes."""
    if min(shape, default=0) < 1:
        raise ConversionError(f"shape={shape} has no elements")
    strides = [product(shape[axis + 1 :]) for axis in range(len(shape))]
    return g.tensor(strides).reshape(len(shape), *[1] * (rank - 1))
