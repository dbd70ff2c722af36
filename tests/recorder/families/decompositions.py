"""Decompositions, with their signs and their order."""

from __future__ import annotations

import numpy as np
from mxnet.symbol import Group, Symbol

from tests.recorder.draw import OMIT, Draw, cases


@cases("_linalg_syevd _npi_eigh _npi_eigvalsh", 4, "f64")
def one_triangle_is_read(g: Draw) -> Symbol:
    triangle = OMIT if "syevd" in g.name else g.cycle(OMIT, "U", "L", "U")
    return g(g.square(size=g.n(2, 6)), UPLO=triangle)


@cases("_npi_eig _npi_eigvals", 4, "f64")
def not_symmetric(g: Draw) -> Symbol:
    size = g.n(2, 4)
    basis = g.values((*g.cycle((), (2,)), size, size), -0.3, 0.3) + np.eye(size)
    results = g(g.feed(basis * (g.rng.permutation(size) - 1.3) @ np.linalg.inv(basis)))
    # Rounding within LAPACK decides the sign of these vectors.
    return Group([results[0], g.op("abs", results[1])]) if g.name == "_npi_eig" else results


@cases("_npi_svd", 4, "f64")
def wide(g: Draw) -> Symbol:
    rows = g.n()
    return g(g.x((*g.cycle((), (2,), (2, 2)), rows, rows + g.n(0, 2))))


@cases("_npi_pinv _npi_pinv_scalar_rcond", 4, "f64")
def with_a_cutoff(g: Draw) -> Symbol:
    a, hermitian = g.x(g.cycle((2, 3, 5), (2, 5, 3), (2, 4, 4))), g.cycle(OMIT, OMIT, True)
    if "scalar" in g.name:
        return g(a, rcond=g.cycle(OMIT, 0.5), hermitian=hermitian)
    return g(a, g.feed(g.cycle([1e-6, 0.6], [0.4])), hermitian=hermitian)


@cases("_npi_norm", 6, "f64")
def of_singular_values(g: Draw) -> Symbol:
    order, flag = g.cycle((2, 0), (-2, 0), (2, 2))
    axis = g.cycle((1, 2), (0, 2), every=3)
    return g(g.x((3, 4, 5)), ord=order, flag=flag, axis=axis, keepdims=g.cycle(False, True))[0]
