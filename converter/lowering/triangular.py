"""Diagonal, triangular and symmetric matrices. All axes but the last two are a batch."""

import math

from symserve.converter.builder import Builder
from symserve.converter.control import Step, loop
from symserve.converter.lowering.diagonals import diagonal
from symserve.converter.lowering.products import batch_dot, scaled, transposed
from symserve.converter.registry import lowering
from symserve.converter.sizes import Dim
from symserve.converter.value import Value
from symserve.errors import ConversionError


def linalg_names(name: str) -> tuple[str, str]:
    return f"_linalg_{name}", f"linalg_{name}"


def square(matrices: Value) -> Value:
    side = matrices.g.axes.equate(matrices.shape[-2], matrices.shape[-1], "the sides of a matrix")
    return matrices.expect([*matrices.shape[:-2], side, side], "the matrix")


def row_numbers(matrices: Value) -> Value:
    """As a column, so that it broadcasts against the matrices."""
    return matrices.g.arange(matrices.shape[-2])[:, None]


def row(matrices: Value, index: Value) -> Value:
    return matrices.g.Gather(matrices, index[None], axis=-2)


def column(matrices: Value, index: Value) -> Value:
    return matrices.g.Gather(matrices, index[None], axis=-1)


def eye(like: Value, columns: Dim) -> Value:
    """Identity matrices with the batch, the rows and the type of `like`."""
    ones = like.g.Equal(row_numbers(like), like.g.arange(columns))
    return ones.astype(like.dtype).broadcast_to(*like.shape[:-1], columns)


@lowering(*linalg_names("extractdiag"))
def extract_diagonal(g: Builder, a: Value, *, offset: int = 0) -> Value:
    return diagonal(g, square(a), offset=offset, axis1=-2, axis2=-1)


@lowering(*linalg_names("makediag"))
def make_diagonal(g: Builder, a: Value, *, offset: int = 0) -> Value:
    side = a.shape[-1] + abs(offset)
    line = g.Pad(a, [max(offset, 0), max(-offset, 0)], None, [-1], shape=(*a.shape[:-1], side))
    index = g.arange(side)
    return g.Where(g.Equal(index[:, None] + offset, index), line[..., None, :], 0)


@lowering(*linalg_names("extracttrian"))
def extract_triangle(g: Builder, a: Value, *, offset: int = 0, lower: bool = True) -> Value:
    a = transposed(square(a), _is_upper(offset, lower))
    side, span = a.shape[-1], a.shape[-1] - abs(offset)
    inside = row_numbers(a) - abs(offset) >= g.arange(side)
    places = g.NonZero(inside.reshape(-1), shape=(1, span * (span + 1) // 2))
    return g.Gather(a.reshape(*a.shape[:-2], side * side), places[0], axis=-1)


@lowering(*linalg_names("maketrian"))
def make_triangle(g: Builder, a: Value, *, offset: int = 0, lower: bool = True) -> Value:
    count = g.axes.fixed(a.shape[-1], "the packed triangle")
    span = math.isqrt(2 * count)
    if span * (span + 1) // 2 != count:
        raise ConversionError(f"no triangle has {count} elements")
    columns = g.arange(span + abs(offset))
    rows = columns[:, None] - abs(offset)
    inside = rows >= columns
    places = g.Where(inside, rows * (rows + 1) / 2 + columns, 0)
    return transposed(g.Where(inside, g.Gather(a, places, axis=-1), 0), _is_upper(offset, lower))


def _is_upper(offset: int, lower: bool) -> bool:
    return offset > 0 if offset else not lower


@lowering(*linalg_names("sumlogdiag"))
def sum_log_diagonal(g: Builder, a: Value) -> Value:
    return g.ReduceSum(g.Log(extract_diagonal(g, a)), [a.rank - 2], keepdims=int(a.rank == 2))


@lowering(*linalg_names("syrk"))
def gram(g: Builder, a: Value, *, transpose: bool = False, alpha: float = 1) -> Value:
    return scaled(batch_dot(g, a, a, transpose_a=transpose, transpose_b=not transpose), alpha)


@lowering(*linalg_names("trmm"))
def multiply_triangular(
    g: Builder,
    a: Value,
    b: Value,
    *,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1,
) -> Value:
    a = transposed(g.Trilu(square(a), upper=int(not lower)), transpose)
    return scaled(batch_dot(g, b, a) if rightside else batch_dot(g, a, b), alpha)


@lowering(*linalg_names("trsm"))
def solve_triangular(
    g: Builder,
    a: Value,
    b: Value,
    *,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1,
) -> Value:
    flipped = transpose != rightside  # X A = B is A' X' = B'
    a = transposed(g.Trilu(square(a), upper=int(not lower)), flipped)
    b = transposed(b, rightside).expect([*a.shape[:-1], None], "the right-hand side")
    side, rows = a.shape[-1], row_numbers(a)

    def substitute(turn: Value, states: list[Value]) -> Step:
        k = turn if lower != flipped else (side - 1) - turn
        weights = column(a, k)
        solved = row(states[0], k) / row(weights, k)
        return Step([g.Where(g.Equal(rows, k), solved, states[0] - weights * solved)])

    (x,), _ = loop(g, side, substitute, [scaled(b, alpha)])
    return transposed(x, rightside)


@lowering(*linalg_names("potrf"), "_npi_cholesky")
def cholesky(g: Builder, a: Value, *, lower: bool = True) -> Value:
    a = transposed(square(a), not lower)
    rows = row_numbers(a)

    def eliminate(k: Value, states: list[Value]) -> Step:
        current = column(states[0], k)
        factor = g.Where(rows >= k, current / g.Sqrt(row(current, k)), 0)
        return Step([states[0] - factor * transposed(factor)], [factor[..., 0]])

    _, (columns,) = loop(g, a.shape[-1], eliminate, [a])
    return columns.moveaxis(0, -1 if lower else -2)


@lowering(*linalg_names("potri"))
def inverse_from_cholesky(g: Builder, a: Value, *, lower: bool = True) -> Value:
    return gram(g, solve_triangular(g, a, eye(a, a.shape[-1]), lower=lower), transpose=lower)
