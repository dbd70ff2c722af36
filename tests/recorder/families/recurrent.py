"""Recurrent layers and attention."""

from __future__ import annotations

import mxnet as mx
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


@cases("RNN", 4)
def start_states_of_deferred_size(g: Draw) -> Symbol:
    layer = g.cycle(mx.gluon.rnn.LSTM, mx.gluon.rnn.GRU)(
        g.n(), g.n(1, 2), g.cycle("TNC", "NTC", every=2), input_size=3, prefix="", dtype=g.dtype
    )
    for name, parameter in layer.collect_params().items():
        g.weights[name] = g.values(parameter.shape, -1, 1).astype(g.dtype)
    return layer(g.x((*g.ns(2), 3)))


@cases("RNN", 8, "f64 f64 f64 f64")
def sequence_lengths(g: Draw) -> Symbol:
    """Only cuDNN takes lengths. Each row must come out as if it were alone, and then zeros."""
    mode, gates = g.cycle(("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1))
    directions, steps, lengths = g.cycle(2, 1, every=4), 4, (g.n(1, 3), 4, g.n(1, 3))
    sizes = (gates * 3 * (width + 3 + 2) for width in (2, 3 * directions))
    x, weights = g.x((steps, 3, 2)), g.w((sum(sizes) * directions,), -0.5, 0.7)
    states = [g.x((2 * directions, 3, 3), -1, 1) for _ in range(1 + (mode == "lstm"))]
    attrs = {"mode": mode, "state_size": 3, "num_layers": 2, "state_outputs": True}
    attrs["bidirectional"] = directions == 2
    rows = []
    for row, length in enumerate(lengths):
        own = [state.slice_axis(1, row, row + 1) for state in states]
        output, *ends = g(x.slice((0, row), (length, row + 1)), weights, *own, **attrs)
        padding = mx.sym.zeros((steps, 1, 3 * directions), g.dtype)
        rows.append([mx.sym.concat(output, padding, dim=0).slice_axis(0, 0, steps), *ends])
    g.stand_in = mx.sym.Group([mx.sym.concat(*parts, dim=1) for parts in zip(*rows, strict=True)])
    return g(x, weights, *states, g.feed(lengths, "int32"), use_sequence_length=True, **attrs)


@cases("RNN", 2)
def clipped_memory(g: Draw) -> Symbol:
    """Only cuDNN clips. Here the LSTM takes single steps, and its memory is clipped between."""
    steps, batch, size, low, high = *g.ns(3), g.real(-0.4, -0.1), g.real(0.1, 0.4)
    x, weights = g.x((steps, batch, 2)), g.w((4 * size * (2 + size + 2),))
    starts = [g.x((1, batch, size)) for _ in range(2)]
    attrs = {"mode": "lstm", "state_size": size, "num_layers": 1, "state_outputs": True}
    outputs, (hidden, memory) = [], starts
    for step in range(steps):
        _, hidden, unclipped = g(x.slice_axis(0, step, step + 1), weights, hidden, memory, **attrs)
        memory = unclipped.clip(low, high)
        hidden = hidden / unclipped.tanh() * memory.tanh()
        outputs.append(hidden)
    g.stand_in = mx.sym.Group([mx.sym.concat(*outputs, dim=0), hidden, memory])
    limits = {"lstm_state_clip_min": low, "lstm_state_clip_max": high}
    return g(x, weights, *starts, lstm_state_clip_nan=g.cycle(OMIT, True), **limits, **attrs)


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
