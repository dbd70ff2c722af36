"""Operators that read, fill or cut along the diagonals of a matrix."""

from symserve.converter.attributes import FLOAT32, DType, Floats
from symserve.converter.builder import Builder
from symserve.converter.lowering.constants import checked_count
from symserve.converter.lowering.permuting import move_axes
from symserve.converter.registry import lowering, numbered
from symserve.converter.sizes import Dim, ceil_div, maximum, minimum, product, total
from symserve.converter.symbol import Node
from symserve.converter.value import Value


@lowering("diag", "_np_diag", "_npi_diag")
def diag(g: Builder, data: Value, *, k: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    if data.rank == 1:
        return diagflat(g, data, k=k)
    return diagonal(g, data, offset=k, axis1=axis1, axis2=axis2)


@lowering("_np_diagflat", "_npi_diagflat")
def diagflat(g: Builder, data: Value, *, k: int = 0) -> Value:
    side = data.size + abs(k)
    line = g.Pad(data.reshape(-1), [max(k, 0), max(-k, 0)], shape=[side])
    return g.Where(g.Equal(_offsets(g, side, side), k), line, 0)


@lowering("_np_diagonal", "_npi_diagonal")
def diagonal(g: Builder, data: Value, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    matrices = move_axes(g, data, source=(axis1, axis2), destination=(-2, -1))
    *batch, rows, columns = matrices.shape
    row, column = max(-offset, 0), max(offset, 0)
    length = maximum(minimum(rows - row, columns - column), 0)
    places = g.arange(length) * (columns + 1) + (row * columns + column)
    return g.Gather(matrices.reshape(*batch, rows * columns), places, axis=-1)


@lowering("_np_trace", "_npi_trace")
def trace(g: Builder, data: Value, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    line = diagonal(g, data, offset=offset, axis1=axis1, axis2=axis2)
    return g.ReduceSum(line, [line.rank - 1], keepdims=0)


@lowering("_npi_fill_diagonal")
def fill_diagonal(g: Builder, data: Value, *, val: Floats, wrap: bool = False) -> Value:
    columns = data.shape[-1]
    stride = total(product([columns] * power) for power in range(data.rank))
    reach = data.size if wrap or data.rank > 2 else minimum(data.size, columns * columns)
    turns = g.arange(ceil_div(reach, stride))
    values = g.Gather(g.tensor(val, data.dtype), g.Mod(turns, len(val)))
    return g.ScatterElements(data.reshape(-1), turns * stride, values).reshape(*data.shape)


@lowering("_npi_diag_indices_from")
def diag_indices_from(g: Builder, data: Value) -> Value:
    side = data.expect(data.shape[:1] * data.rank, "data").shape[0]
    return g.arange(side).broadcast_to(data.rank, side)


@lowering("_npi_tril", "_npi_triu")
def triangle(g: Builder, data: Value, *, node: Node, k: int = 0) -> Value:
    if data.rank == 1:
        data = data.broadcast_to(data.size, data.size)
    return g.Trilu(data, k, upper=int(node.op == "_npi_triu"))


@lowering("_eye", "_npi_eye", "_npi_tri", ignore={"ctx"})
def eye_or_tri(
    g: Builder,
    *,
    node: Node,
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DType | None = None,
) -> Value:
    square = M is None or (M == 0 and node.op == "_eye")
    offsets = _offsets(g, checked_count(N), checked_count(N if square else M or 0))
    ones = offsets <= k if node.op == "_npi_tri" else g.Equal(offsets, k)
    return ones.astype(dtype or FLOAT32)


@lowering("_npi_identity", ignore={"ctx"})
def identity(g: Builder, *, shape: tuple[int, int], dtype: DType | None = None) -> Value:
    return g.Equal(_offsets(g, *map(checked_count, shape)), 0).astype(dtype or FLOAT32)


@lowering("_npi_tril_indices", outputs=numbered(2))
def tril_indices(g: Builder, *, n: int, m: int, k: int = 0) -> list[Value]:
    places = g.NonZero(_offsets(g, checked_count(n), checked_count(m)) <= k)
    return [places[0], places[1]]


def _offsets(g: Builder, rows: Dim, columns: Dim) -> Value:
    """Which diagonal each element of a matrix lies on. Those above the main one are positive."""
    return g.arange(columns) - g.arange(rows)[:, None]
