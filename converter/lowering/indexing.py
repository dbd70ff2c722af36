"""Operators that read the elements to which a tensor of indices points."""

from typing import Literal

from symserve.converter.attributes import INT64
from symserve.converter.builder import Builder
from symserve.converter.registry import lowering
from symserve.converter.sizes import Dim
from symserve.converter.value import Value

Mode = Literal["clip", "wrap", "raise"]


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


def positions(indices: Value, size: Dim, mode: Mode) -> Value:
    """Indices of any type as int64, brought within an axis. With "raise", the engine checks."""
    g, whole = indices.g, indices.astype(INT64)
    if mode == "raise":
        return whole
    return g.Clip(whole, 0, size - 1) if mode == "clip" else g.Mod(whole, size)
