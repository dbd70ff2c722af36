"""Products of matrices and tensors."""

from symserve.converter.attributes import Ints
from symserve.converter.builder import Builder
from symserve.converter.lowering.casts import of_one_type, promoted
from symserve.converter.registry import lowering
from symserve.converter.sizes import product
from symserve.converter.value import Value


def transposed(matrices: Value, when: bool = True) -> Value:
    return matrices.moveaxis(-1, -2) if when else matrices


def scaled(value: Value, factor: float) -> Value:
    return value if factor == 1 else value * factor


@lowering("_npi_matmul", outputs=["out"])
def matmul(g: Builder, a: Value, b: Value) -> Value:
    a, b = promoted(a, b)
    return a @ b


@lowering("_npi_tensordot")
def tensordot(g: Builder, a: Value, b: Value, *, a_axes_summed: Ints, b_axes_summed: Ints) -> Value:
    a_summed, b_summed = [*map(a.axis, a_axes_summed)], [*map(b.axis, b_axes_summed)]
    for i, j in zip(a_summed, b_summed, strict=True):
        g.axes.equate(a.shape[i], b.shape[j], f"the summed axes of {a} and {b}")
    a = a.transpose(*(i for i in range(a.rank) if i not in a_summed), *a_summed)
    b = b.transpose(*b_summed, *(i for i in range(b.rank) if i not in b_summed))
    rows, columns = a.shape[: a.rank - len(a_summed)], b.shape[len(b_summed) :]
    left = a.reshape(*(rows or [1]), product(a.shape[len(rows) :]))
    right = b.reshape(product(b.shape[: len(b_summed)]), product(columns))
    return matmul(g, left, right).reshape(*rows, *columns)


@lowering("_npi_tensordot_int_axes")
def tensordot_of_adjacent_axes(g: Builder, a: Value, b: Value, *, axes: int) -> Value:
    count = min(axes, a.rank, b.rank) if 0 in (a.rank, b.rank) else axes
    last = tuple(map(a.axis, range(-count, 0)))
    return tensordot(g, a, b, a_axes_summed=last, b_axes_summed=tuple(range(count)))


@lowering("dot", "_sparse_dot", ignore={"forward_stype"})
def dot(
    g: Builder, a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False
) -> Value:
    a_axis, b_axis = 0 if transpose_a else -1, -1 if transpose_b else 0
    result = tensordot(g, *of_one_type(a, b), a_axes_summed=(a_axis,), b_axes_summed=(b_axis,))
    return result if result.rank else result.reshape(1)


@lowering("_np_dot", "_npi_dot")
def numpy_dot(g: Builder, a: Value, b: Value) -> Value:
    if 0 in (a.rank, b.rank):
        return tensordot_of_adjacent_axes(g, a, b, axes=0)
    return tensordot(g, a, b, a_axes_summed=(-1,), b_axes_summed=(max(b.rank - 2, 0),))


@lowering("batch_dot", "_npx_batch_dot", ignore={"forward_stype"})
def batch_dot(
    g: Builder, a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False
) -> Value:
    a, b = of_one_type(a, b.expect([*a.shape[:-2], None, None], "the second input"))
    return transposed(a, transpose_a) @ transposed(b, transpose_b)


@lowering("_linalg_gemm", "linalg_gemm", "_linalg_gemm2", "linalg_gemm2")
def gemm(
    g: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1,
    beta: float = 1,
    axis: int = -2,
) -> Value:
    a, b = a.moveaxis(axis, -2), b.moveaxis(axis, -2)
    result = batch_dot(g, a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    result = scaled(result, alpha).moveaxis(-2, axis)
    if c is None or beta == 0:  # as in BLAS, where a NaN in C then has no effect
        return result
    return result + scaled(c.expect(result.shape, "the third input"), beta)
