"""Eigen and singular value decompositions, by NumPy's LAPACK, in MXNet's order and signs."""

from typing import Any

import numpy as np

from symserve.arrays import Array
from symserve.ops.custom.definition import TensorType, operator


def _shaped(matrices: TensorType, *last: Any) -> TensorType:
    if len(matrices.shape) < 2:
        raise ValueError(f"it takes matrices, not {matrices}")
    return TensorType((*matrices.shape[:-2], *last), matrices.dtype)


def _signs(rows: Array) -> Array:
    """Those that make the largest entry of each row positive."""
    if not rows.size:
        return np.ones((*rows.shape[:-1], 1), rows.dtype)
    largest = np.take_along_axis(rows, np.abs(rows).argmax(-1)[..., None], -1)
    return np.where(largest < 0, -1, 1).astype(rows.dtype)


def _finite(matrices: Array) -> Array:
    """On some such matrices LAPACK never returns."""
    if not np.isfinite(matrices).all():
        raise ValueError("a matrix holds NaN or infinity")
    return matrices


def _real(*arrays: Array) -> list[Array]:
    if np.abs(arrays[0].imag).max(initial=0) > 1e-15:
        raise ValueError("the eigenvalues are complex, which MXNet does not support")
    return [array.real for array in arrays]


@operator("linalg_syevd", outputs=["rows", "values"])
def syevd(a: TensorType) -> list[TensorType]:
    return [a, _shaped(a, a.shape[-1])]


@syevd.numpy
def _syevd(a: Array) -> list[Array]:
    values, columns = np.linalg.eigh(_finite(np.tril(a)))
    return [columns.mT * _signs(columns.mT), values]


@operator("linalg_eig", outputs=["values", "columns"])
def eig(a: TensorType) -> list[TensorType]:
    return [_shaped(a, a.shape[-1]), a]


@eig.numpy
def _eig(a: Array) -> list[Array]:
    return _real(*np.linalg.eig(_finite(a)))


@operator("linalg_svd", outputs=["left", "values", "right"])
def svd(a: TensorType) -> list[TensorType]:
    """Of matrices that are no taller than wide."""
    return [_shaped(a, a.shape[-2], a.shape[-2]), _shaped(a, a.shape[-2]), a]


@svd.numpy
def _svd(a: Array) -> list[Array]:
    if a.shape[-2] > a.shape[-1]:
        raise ValueError("a matrix has more rows than columns, which MXNet does not support")
    left, values, right = np.linalg.svd(_finite(a), full_matrices=False)
    signs = _signs(right)
    return [left * signs.mT, values, right * signs]


@operator("linalg_svdvals")
def singular_values(a: TensorType) -> TensorType:
    return _shaped(a, None)


@singular_values.numpy
def _singular_values(a: Array) -> Array:
    return np.linalg.svdvals(_finite(a))


@operator("linalg_pinv")
def pinv(a: TensorType, rcond: TensorType) -> TensorType:
    return _shaped(a, *a.shape[:-3:-1])


@pinv.numpy
def _pinv(a: Array, rcond: Array) -> Array:
    return np.linalg.pinv(_finite(a), rcond)
