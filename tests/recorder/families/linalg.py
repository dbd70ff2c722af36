"""Linear algebra."""

from __future__ import annotations

import mxnet as mx
import numpy as np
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


@cases("_npi_einsum", 7, "f64 i32")
def einsum_with_broadcasting(g: Draw) -> Symbol:
    i, j, k = g.ns(3)
    formula, *shapes = g.cycle(
        ("...ij,...jk->...ik", (2, 3, i, j), (3, j, k)),
        ("...j, ...j", (i, 1, j), (k, j)),
        ("ij,ij->i", (i, j), (i, 1)),
        ("kj,jB", (k, j), (j, i)),
        ("ij,jk,ki", (i, j), (j, k), (k, i)),
        ("i...i", (i, j, i)),
        (",ij->ji", (), (i, j)),
    )
    return g(*map(g.x, shapes), subscripts=formula, num_args=len(shapes), optimize=0)


@cases("_linalg_potrf _linalg_potri _linalg_trmm _linalg_trsm", 4, "f64")
def one_triangle_is_read(g: Draw) -> Symbol:
    size, batch = g.n(), g.cycle((), (2, 3), every=2)
    matrices = g.feed(g.values((*batch, size, size), -0.5, 0.5) + 3 * np.eye(size))
    if "pot" in g.name:
        return g(matrices, lower=g.cycle(True, False))
    other = g.x((*batch, size, size))
    return g(matrices, other, lower=g.cycle(True, False), rightside=g.flag(), transpose=g.flag())


@cases("_linalg_gelqf", 3, "f64")
def lq_with_signs(g: Draw) -> Symbol:
    rows = g.n()
    return g(g.x((*g.cycle((), (2,), (2, 2)), rows, rows + g.n(0, 2))))


@cases("_npi_tensorsolve", 2)
def tensorsolve(g: Draw) -> Symbol:
    a = (g.values((6, 6), -0.5, 0.5) + 3 * np.eye(6)).reshape(2, 3, 6)
    if g.k % 2:
        return g(g.feed(a.transpose(2, 0, 1)), g.x((2, 3)), a_axes=(0,))
    return g(g.feed(a.reshape(6, 2, 3)), g.x((6,)))


@cases("CTCLoss", 8)
def ctc_loss(g: Draw) -> Symbol:
    """Labels are padded, repeat letters, and may be empty or too long for their data."""
    blank, padding = g.cycle(("first", 0), ("last", -1))
    by_data, by_label = g.cycle(False, True, every=2), g.cycle(False, True, every=4)
    lengths = np.array([3, 0, g.n(1, 2), 3])
    labels = np.where(np.arange(3) < lengths[:, None], g.rng.integers(1, 3, (4, 3)), padding)
    return g(
        g.x((6, 4, 4)),
        g.feed(labels, g.pick("float32", "int32") if not by_label else None),
        g.feed([6, g.n(), g.n(3, 5), 3]) if by_data else OMIT,
        g.feed(lengths) if by_label else OMIT,
        use_data_lengths=by_data,
        use_label_lengths=by_label,
        blank_label=blank,
    )


@cases("_contrib_fft _contrib_ifft", 3)
def fourier(g: Draw) -> Symbol:
    """These run only on a GPU. They stand for products with the Fourier matrix."""
    length = g.cycle(8, 6, 5)
    matrix = np.fft.fft(np.eye(length)).view("float64")
    matrix = matrix.T if g.name.endswith("ifft") else matrix
    x = g.x((*g.ns(g.cycle(1, 3)), len(matrix)), -1, 1)
    g.stand_in = g.op("dot", x, g.stored(matrix))
    return g(x, compute_size=g.maybe(2))


@cases("_contrib_count_sketch", 2)
def count_sketch(g: Draw) -> Symbol:
    """This runs only on a GPU. It stands for a product with a signed one-hot matrix."""
    width, size = g.n(5, 8), g.n()
    buckets, signs = g.rng.integers(0, size, width), g.rng.choice([-1, 1], width)
    x = g.x((*g.ns(g.cycle(1, 3)), width))
    g.stand_in = g.op("dot", x, g.stored(np.eye(size)[buckets] * signs[:, None]))
    return g(x, g.stored([buckets]), g.stored([signs]), out_dim=size)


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
    "_npi_tensorinv",
    1,
    lambda g: g(g.feed((g.values((6, 6), 0, 1) + 3 * np.eye(6)).reshape(2, 3, 6))),
)
table("_npi_solve", 1, lambda g: g(g.square(size=(n := g.n()), batch=(2,)), g.x((2, n))), "f64")
table("_npi_det _npi_slogdet _npi_inv", 2, lambda g: g(g.square()), "f64")
table("_linalg_det _linalg_slogdet", 1, lambda g: g(g.feed([[[0, 1], [0, 2]], [[0, 1], [3, 2]]])))
table(
    "_linalg_gemm",
    1,
    lambda g: g(g.x((3, 2, 2, 4)), g.x((5, 2, 2, 4)), g.x((3, 2, 2, 5)), axis=0, transpose_b=True),
)
table("_np_dot", 3, lambda g: g(*map(g.x, g.cycle(((), (2, 3)), ((3,), (3,)), ((3,), (2, 3, 4))))))
table(
    "_npi_matmul",
    3,
    lambda g: g(*map(g.x, g.cycle(((3,), (3,)), ((3,), (2, 3, 4)), ((2, 1, 4, 3), (5, 3, 2))))),
)
table("_npi_tensordot_int_axes", 2, lambda g: g(g.x(s := g.ns(2)), g.x(s), axes=g.cycle(0, 2)))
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
