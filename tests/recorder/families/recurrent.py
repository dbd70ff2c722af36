"""Recurrent layers and attention."""

from __future__ import annotations

from mxnet.symbol import Symbol

from tests.recorder.draw import (
    OMIT,
    Draw,
    cases,
    default,
)


@cases("RNN", 32, "f64")
def rnn(g: Draw) -> Symbol:
    mode, gates = g.cycle(("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1))
    directions, layers = g.cycle(1, 2, every=4), g.cycle(1, 2, 1, g.n(2, 3), every=8)
    (steps, batch, width, hidden), projection = (
        g.ns(4, 2, 3),
        2 if mode == "lstm" and 16 <= g.k < 24 else OMIT,
    )
    hidden += projection is not OMIT
    out = default(projection, hidden)
    size = sum(
        gates * hidden * (n + out + 2) + default(projection, 0) * hidden
        for n in [width] + [out * directions] * (layers - 1)
    )
    x, states = (
        g.x((steps, batch, width)),
        [(layers * directions, batch, n) for n in (out, hidden)[: 1 + (mode == "lstm")]],
    )
    zeros = g.pick(False, False, True)
    return g(
        x,
        g.w((size * directions,), -0.5, 0.7),
        *(g.op("_zeros", shape=s, dtype=g.dtype) if zeros else g.x(s, -1, 1) for s in states),
        mode=mode,
        state_size=hidden,
        num_layers=layers,
        bidirectional=directions == 2 or g.pick(False, OMIT),
        state_outputs=projection is not OMIT or g.flag(),
        p=g.pick(OMIT, 0.0, 0.3),
        projection_size=projection,
    )


@cases(
    "selfatt_qk selfatt_valatt encdec_qk encdec_valatt", 3, prefix="_contrib_interleaved_matmul_"
)
def attention(g: Draw) -> Symbol:
    (queries, keys), batch, heads, width = g.ns(2), g.n(1, 2), g.cycle(2, 1, 3), g.n(2, 3)
    qkv, kv = (queries, batch, 3 * heads * width), (keys, batch, 2 * heads * width)
    shapes = {
        "selfatt_qk": [qkv],
        "selfatt_valatt": [qkv, (batch * heads, queries, queries)],
        "encdec_qk": [(queries, batch, heads * width), kv],
        "encdec_valatt": [kv, (batch * heads, queries, keys)],
    }
    return g(*map(g.x, shapes[g.name.split("matmul_")[1]]), heads=heads)
