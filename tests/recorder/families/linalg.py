"""Linear algebra."""

from __future__ import annotations

import mxnet as mx
from mxnet.symbol import Symbol

from tests.recorder.draw import (
    OMIT,
    Draw,
    cases,
    on,
    table,
)


@cases("batch_dot", 6, "f64")
@cases("dot _linalg_gemm2", 4, "f64")
@cases("_linalg_gemm", 4)
def matmul(g: Draw) -> Symbol:
    (m, k, n), ta, tb = g.ns(3), g.cycle(OMIT, True), g.cycle(OMIT, True, every=2)
    batch = () if g.name == "dot" else g.ns(g.cycle(1, 1, 2), 2, 2)
    inputs = [
        g.x(batch + ((k, m) if on(ta) else (m, k))),
        g.x(batch + ((n, k) if on(tb) else (k, n))),
    ]
    scales = {"alpha": g.maybe(g.real())} if "gemm" in g.name else {}
    if g.name == "_linalg_gemm":
        inputs.append(g.x((*batch, m, n)))
        scales["beta"] = g.maybe(g.real())
    return g(*inputs, transpose_a=ta, transpose_b=tb, **scales)


@cases("_linalg_trmm _linalg_trsm", 4)
def triangular(g: Draw) -> Symbol:
    size, lower, right = g.n(), g.cycle(OMIT, False), g.cycle(OMIT, True, every=2)
    a = g.square("upper" if lower is False else "lower", size, (2,))
    return g(
        a,
        g.x((2, 3, size) if on(right) else (2, size, 3)),
        lower=lower,
        rightside=right,
        transpose=g.flag(),
        alpha=g.maybe(g.real()),
    )


@cases("_npi_einsum", 5)
def einsum(g: Draw) -> Symbol:
    formula = g.cycle("ij,jk->ik", "bij,bkj->bik", "ii->i", "ijk->kj", "ij,j")
    sizes, terms = dict(zip("bijk", g.ns(4), strict=False)), formula.split("->")[0].split(",")
    return g(
        *(g.x(tuple(sizes[c] for c in term)) for term in terms),
        subscripts=formula,
        num_args=len(terms),
        optimize=0,
    )


def unsigned(g: Draw, outputs: Symbol) -> Symbol:
    """Hide the sign of each factor of a decomposition, which is LAPACK's free choice."""
    return mx.sym.Group([g.op("abs", output) for output in outputs])


table(
    "dot",
    4,
    lambda g: g(
        *(
            g.x(s)
            for k in [g.n()]
            for s in g.cycle(((k,), (k,)), ((2, 3, k), (k, 2)), ((2, k), (k, 3, 2)), ((3, k), (k,)))
        )
    ),
)
table(
    "dot",
    1,
    lambda g: g(g.x((k := g.n(), 2, 3)), g.x((2, 4, k)), transpose_a=True, transpose_b=True),
)
table("_linalg_gemm2", 1, lambda g: g(g.x((g.n(), 2, k := g.n())), g.x((k, 2, g.n())), axis=0))
table(
    "_np_dot _npi_matmul",
    3,
    lambda g: g(
        *(
            g.x(s)
            for k in [g.n()]
            for s in g.cycle(((3, k), (k, 2)), ((2, 3, k), (2, k, 2)), ((2, 3, k), (k,)))
        )
    ),
)
table(
    "_npi_tensordot",
    2,
    lambda g: g(
        g.x(s := g.ns(3)),
        g.x((s[2], 2, s[0])),
        a_axes_summed=g.cycle((0, 2), (2,)),
        b_axes_summed=g.cycle((2, 0), (0,)),
    ),
)
table(
    "_npi_tensordot_int_axes",
    2,
    lambda g: g(g.x(s := g.ns(3)), g.x((*s[2 - g.k :], 2)), axes=g.k + 1),
)
table(
    "khatri_rao", 2, lambda g: g(*(g.x((g.n(2, 3), 3)) for _ in range(g.k + 2)), num_args=g.k + 2)
)
table("_npi_polyval", 1, lambda g: g(g.x((g.n(),)), g.x()))
table("_linalg_det _linalg_slogdet _linalg_inverse", 2, lambda g: g(g.square()))
table(
    "_linalg_potrf _npi_cholesky _linalg_sumlogdiag _npi_eigvalsh", 2, lambda g: g(g.square("spd"))
)
table("_linalg_potri", 2, lambda g: g(g.square("lower")))
table("_linalg_syevd _npi_eigh", 1, lambda g: unsigned(g, g(g.square("spd"))))
table("_linalg_gelqf _npi_svd", 1, lambda g: unsigned(g, g(g.square())))
table("_npi_eigvals _npi_eig", 1, lambda g: g.op("sort", g(g.square("spd"))[0]))
table(
    "_linalg_syrk",
    2,
    lambda g: g(g.x(g.ns(3)), transpose=g.cycle(OMIT, True), alpha=g.maybe(g.real())),
)
table("_linalg_extractdiag", 2, lambda g: g(g.square(), offset=g.cycle(OMIT, g.pick(-1, 1))))
table("_linalg_makediag", 2, lambda g: g(g.x(g.ns(2)), offset=g.cycle(OMIT, g.pick(-1, 1))))
table(
    "_linalg_extracttrian",
    3,
    lambda g: g(g.square(), offset=g.cycle(OMIT, 0, g.pick(-1, 1)), lower=g.cycle(OMIT, False)),
)
table(
    "_linalg_maketrian",
    3,
    lambda g: g(
        g.x((2, g.pick(3, 6))), offset=g.cycle(OMIT, 0, g.pick(-1, 1)), lower=g.cycle(OMIT, False)
    ),
)
table("_npi_solve", 1, lambda g: g(g.square(size=(n := g.n())), g.x((2, n, 2))))
table("_npi_pinv_scalar_rcond", 1, lambda g: g(g.square()))
table("_npi_pinv", 1, lambda g: g(g.square(), g.feed([1e-6, 1e-6])))
table("_npi_tensorinv", 1, lambda g: g(g.square(batch=()), ind=1))
table("_npi_tensorsolve", 1, lambda g: g(g.square(size=(n := g.n()), batch=()), g.x((n,))))
table(
    "exponential poisson",
    2,
    lambda g: g(g.index((2, g.n()), 1, 4), g.x((2,), 0.5, 3), is_log=g.cycle(OMIT, True)),
    prefix="_random_pdf_",
)
table(
    "normal gamma generalized_negative_binomial",
    2,
    lambda g: g(
        g.index((2, g.n()), 1, 4), g.x((2,), 0.5, 3), g.x((2,), 0.5, 3), is_log=g.cycle(OMIT, True)
    ),
    prefix="_random_pdf_",
)
table(
    "_random_pdf_uniform", 1, lambda g: g(g.x((2, g.n()), 0, 1), g.x((2,), -2, -1), g.x((2,), 1, 2))
)
table(
    "_random_pdf_negative_binomial",
    1,
    lambda g: g(g.index((2, g.n()), 0, 4), g.index((2,), 1, 4), g.x((2,), 0.2, 0.8)),
)
table(
    "_random_pdf_dirichlet",
    1,
    lambda g: g(g.feed(g.rng.dirichlet([4, 4, 4], (2, g.n()))), g.x((2, 3), 0.5, 3)),
)
