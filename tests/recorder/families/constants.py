"""Constants: added to an input, since a model needs one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tests.recorder.draw import (
    OMIT,
    Builder,
    Draw,
    table,
)


def constant(attrs: Callable[[Draw], dict[str, Any]]) -> Builder:
    return lambda g: g.op("broadcast_add", g(**attrs(g), dtype=g.dtype), g.x((1,)))


table("_zeros _ones _npi_zeros _npi_ones", 1, constant(lambda g: {"shape": g.ns(2)}), "i32")
table("_full", 1, constant(lambda g: {"shape": g.ns(2), "value": g.n(2, 9)}), "i32")
table(
    "_zeros", 2, lambda g: g.op("elemwise_add", g(shape=(0, n := g.n())), g.x((g.n(), n)))
)  # 0 is inferred, as in RNN begin states
table("_zeros_without_dtype", 1, lambda g: g.op("elemwise_add", g(shape=(s := g.ns(2))), g.x(s)))
table(
    "_arange",
    4,
    constant(
        lambda g: {
            "start": g.n(1, 3),
            "stop": g.cycle(g.n(6, 9), None, -4, 7),
            "step": g.cycle(1, 1, -2, 0.75),
            "repeat": g.cycle(1, 2, 1),
        }
    ),
    "i32",
)
table(
    "_npi_arange",
    1,
    constant(lambda g: {"start": g.n(-2, 2), "stop": g.n(6, 9), "step": g.n(1, 2)}),
    "i64",
)
table(
    "_linspace",
    2,
    constant(
        lambda g: {
            "start": g.real(),
            "stop": g.real(3, 6),
            "num": g.n(3, 7),
            "endpoint": g.cycle(True, False),
        }
    ),
)
table(
    "_npi_logspace",
    2,
    constant(
        lambda g: {
            "start": g.real(-1, 0),
            "stop": g.real(1, 2),
            "num": g.n(3, 7),
            "endpoint": g.cycle(True, False),
            "base": g.n(),
        }
    ),
)
table(
    "_eye _npi_eye",
    2,
    constant(lambda g: {"N": g.n(3, 4), "M": g.cycle(g.n(3, 5), OMIT), "k": g.n(-1, 1)}),
)
table("_npi_identity", 1, constant(lambda g: {"shape": (g.n(),) * 2}))
table("_npi_indices", 0, constant(lambda g: {"dimensions": g.ns(2)}), "i32")
table("_npi_hanning _npi_hamming _npi_blackman", 1, constant(lambda g: {"M": g.n(4, 9)}))
table("_npi_full_like", 2, lambda g: g(g.x(), fill_value=g.n(2, 9), dtype=g.cycle(None, "int32")))
table(
    "_contrib_arange_like",
    5,
    lambda g: g(
        g.x(g.ns(3)),
        axis=g.cycle(g.axis(3), OMIT, 1),
        start=g.maybe(g.real()),
        step=g.maybe(g.real(0.5, 2)),
        repeat=2 if g.k == 4 else OMIT,
    ),
)
table("_contrib_arange_like", 0, lambda g: g(g.x(), start=-1.5, step=2.5), "i32 f16")
table(
    "_arange",
    2,
    lambda g: g.op(
        "elemwise_add", g(start=g.n(), infer_range=True, repeat=g.cycle(1, 2)), g.x(g.ns(1, 4, 7))
    ),
)
table("_arange", 0, constant(lambda g: {"start": 0.5, "stop": 9, "step": 1.5}), "i32 u8 f16")
table("_linspace", 1, constant(lambda g: {"start": 2, "stop": 5, "num": 1}))
table("_linspace", 0, constant(lambda g: {"start": -3, "stop": 8, "num": g.n(5, 9)}), "i32 f64")
table("_npi_hanning", 1, constant(lambda g: {"M": 1}), "f64")
table("_npi_ones", 1, constant(lambda g: {"shape": ()}))
table("_zeros", 1, lambda g: g.op("Concat", g(shape=(0, 2)), g.x(g.ns(2)), dim=1, num_args=2))
table("zeros_like ones_like", 1, lambda g: g(g.x(), dtype="int64"))  # which has no effect
