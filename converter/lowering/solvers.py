"""Determinants, inverses and orthogonal factors. ONNX has no solvers, so these are loops."""

import math

from symserve.converter.attributes import FLOAT32, Ints
from symserve.converter.builder import Builder
from symserve.converter.control import Step, loop
from symserve.converter.lowering.products import transposed
from symserve.converter.lowering.triangular import (
    column,
    eye,
    linalg_names,
    row,
    row_numbers,
    square,
)
from symserve.converter.registry import lowering, numbered
from symserve.converter.sizes import minimum, product
from symserve.converter.value import Value


@lowering(*linalg_names("det"), "_npi_det", outputs=["output0"])
def determinant(g: Builder, a: Value) -> Value:
    sign, logarithm = _signed_log_determinant(g, a)
    return (sign * g.Exp(logarithm)).astype(a.dtype)


@lowering(*linalg_names("slogdet"), "_npi_slogdet", outputs=numbered(2))
def signed_log_determinant(g: Builder, a: Value) -> list[Value]:
    return [part.astype(a.dtype) for part in _signed_log_determinant(g, a)]


@lowering(*linalg_names("inverse"), "_npi_inv")
def inverse(g: Builder, a: Value) -> Value:
    return solve(g, a, eye(a, a.shape[-1])).astype(a.dtype)


@lowering("_npi_solve")
def solve(g: Builder, a: Value, b: Value) -> Value:
    if b.rank == a.rank - 1:
        return solve(g, a, b[..., None])[..., 0]
    a = square(a)
    reduced, _ = _gauss_jordan(g, g.concat([a.astype("float64"), b.astype("float64")], -1))
    x = reduced[..., a.shape[-1] :]
    return x.astype(FLOAT32) if a.dtype == b.dtype == FLOAT32 else x


@lowering("_npi_tensorinv")
def tensor_inverse(g: Builder, a: Value, *, ind: int = 2) -> Value:
    rows, columns = a.shape[:ind], a.shape[ind:]
    return inverse(g, a.reshape(product(rows), product(columns))).reshape(*columns, *rows)


@lowering("_npi_tensorsolve")
def tensor_solve(g: Builder, a: Value, b: Value, *, a_axes: Ints = ()) -> Value:
    last = [*map(a.axis, a_axes)]
    a = a.transpose(*(axis for axis in range(a.rank) if axis not in last), *last)
    unknowns = a.shape[b.rank - a.rank :]
    matrix = a.reshape(b.size, product(unknowns))
    return solve(g, matrix, b.reshape(-1)).reshape(*unknowns)


@lowering("_npi_qr", outputs=numbered(2))
def qr(g: Builder, a: Value) -> list[Value]:
    """By Householder reflections, with the signs that LAPACK chooses."""
    count, rows = minimum(*a.shape[-2:]), row_numbers(a)

    def squared_norm(vectors: Value) -> Value:
        return g.ReduceSumSquare(vectors, [a.rank - 2])

    def reflect(matrices: Value, normal: Value) -> Value:
        return matrices - 2 * normal * (transposed(normal) @ matrices)

    def triangulate(k: Value, states: list[Value]) -> Step:
        x = g.Where(rows >= k, column(states[0], k), 0)
        length = g.Sqrt(squared_norm(x))
        normal = g.Where(g.Equal(rows, k), x + g.Where(row(x, k) < 0, -length, length), x)
        needed = squared_norm(g.Where(rows > k, x, 0)) > 0
        normal = g.Where(needed, normal / g.Sqrt(squared_norm(normal)), 0)
        return Step([reflect(states[0], normal)], [normal])

    def undo(turn: Value, states: list[Value]) -> Step:
        return Step([reflect(states[0], g.Gather(normals, (count - 1) - turn))])

    (r,), (normals,) = loop(g, count, triangulate, [a.astype("float64")])
    (q,), _ = loop(g, count, undo, [eye(r, count)])
    return [q.astype(a.dtype), g.Trilu(r[..., :count, :]).astype(a.dtype)]


@lowering(*linalg_names("gelqf"), outputs=numbered(2))
def lq(g: Builder, a: Value) -> list[Value]:
    return [transposed(factor) for factor in qr(g, transposed(a))]


def _signed_log_determinant(g: Builder, a: Value) -> tuple[Value, Value]:
    _, pivots = _gauss_jordan(g, square(a).astype("float64"))
    keep = int(a.rank == 2 and not g.numpy_shapes)
    # The pivots that follow a zero are NaN.
    singular = g.ReduceMax(g.Equal(pivots, 0).astype(FLOAT32), [0], keepdims=keep) > 0
    sign = g.ReduceProd(g.Sign(pivots), [0], keepdims=keep)
    logarithm = g.ReduceSum(g.Log(g.Abs(pivots)), [0], keepdims=keep)
    return g.Where(singular, 0, sign), g.Where(singular, -math.inf, logarithm)


def _gauss_jordan(g: Builder, matrices: Value) -> tuple[Value, Value]:
    """The reduced matrices, and the pivots (step, ...), negated where rows were exchanged."""
    rows = row_numbers(matrices)

    def eliminate(k: Value, states: list[Value]) -> Step:
        (current,) = states
        best = g.ArgMax(g.Where(rows >= k, g.Abs(column(current, k)), -1), axis=-2)
        is_pivot = g.Equal(rows, k)
        order = g.Where(is_pivot, best, g.Where(g.Equal(rows, best), k, rows))
        current = g.GatherElements(current, order.broadcast_to(*current.shape), axis=-2)
        weights = column(current, k)
        pivot = row(weights, k)
        unit = row(current, k) / pivot
        signed = g.Where(g.Equal(best, k), pivot, -pivot)
        return Step([g.Where(is_pivot, unit, current - weights * unit)], [signed[..., 0, 0]])

    (reduced,), (pivots,) = loop(g, matrices.shape[-2], eliminate, [matrices])
    return reduced, pivots
