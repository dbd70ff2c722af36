"""Decompositions that ONNX cannot express. A model with one of them runs only in Symserve."""

from typing import Literal

from symserve.converter.attributes import FLOAT32
from symserve.converter.builder import Builder
from symserve.converter.lowering.products import transposed
from symserve.converter.lowering.triangular import linalg_names, square
from symserve.converter.registry import lowering, numbered
from symserve.converter.value import Value
from symserve.ops.custom import decompositions


def real(a: Value) -> Value:
    return a if a.dtype == FLOAT32 else a.astype("float64")


@lowering(*linalg_names("syevd"), outputs=numbered(2))
def syevd(g: Builder, a: Value) -> list[Value]:
    return g.custom(decompositions.syevd, square(real(a)))


@lowering("_npi_eigh", outputs=numbered(2))
def eigh(g: Builder, a: Value, *, UPLO: Literal["L", "U"] = "L") -> list[Value]:
    rows, values = syevd(g, transposed(a) if UPLO == "U" else a)
    return [values, transposed(rows)]


@lowering("_npi_eigvalsh")
def eigvalsh(g: Builder, a: Value, *, UPLO: Literal["L", "U"] = "L") -> Value:
    return eigh(g, a, UPLO=UPLO)[0]


@lowering("_npi_eig", outputs=numbered(2))
def eig(g: Builder, a: Value) -> list[Value]:
    return g.custom(decompositions.eig, square(real(a)))


@lowering("_npi_eigvals")
def eigvals(g: Builder, a: Value) -> Value:
    return eig(g, a)[0]


@lowering("_npi_svd", outputs=numbered(3))
def svd(g: Builder, a: Value) -> list[Value]:
    return g.custom(decompositions.svd, real(a))


@lowering("_npi_pinv", ignore=["hermitian"])  # which MXNet never reads
def pinv(g: Builder, a: Value, rcond: Value) -> list[Value]:
    return g.custom(decompositions.pinv, real(a), rcond.astype("float64"))


@lowering("_npi_pinv_scalar_rcond", ignore=["hermitian"])
def pinv_with_scalar(g: Builder, a: Value, *, rcond: float = 1e-15) -> list[Value]:
    return pinv(g, a, g.constant(rcond, "float64"))
