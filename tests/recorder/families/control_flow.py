"""Control flow."""

from __future__ import annotations

from typing import Any

import mxnet as mx
from mxnet.symbol import Symbol

from tests.recorder.draw import (
    Draw,
    cases,
)


@cases("_foreach", 6)
def foreach(g: Draw) -> Symbol:
    steps, batch, width = g.ns(3)
    data, state, weight = g.x((steps, batch, width)), g.x((batch, width)), g.w((width, width))

    def cell(item: Symbol, states: list[Symbol]) -> tuple[Any, list[Symbol]]:
        hidden = g.op(
            "tanh", g.op("FullyConnected", states[0], weight, num_hidden=width, no_bias=True) + item
        )
        return hidden * 2, [hidden]

    def pair(items: list[Symbol], states: list[Symbol]) -> tuple[Any, list[Symbol]]:
        return [items[0] * states[1], items[1] + states[0]], [
            states[1] + items[0],
            states[0] - items[1],
        ]

    if g.k % 3 == 2:
        return mx.sym.contrib.foreach(
            lambda item, _: (g.op("dot", item, weight) + state, []), data, []
        )[0]
    if g.k % 3 == 1:
        outputs, states = mx.sym.contrib.foreach(
            pair, [data, g.x((steps, batch, width))], [state, g.x((batch, width))]
        )
        return mx.sym.Group(outputs + states)
    output, states = mx.sym.contrib.foreach(cell, data, [state])
    return mx.sym.Group([output, *states])


@cases("_while_loop", 6)
def while_loop(g: Draw) -> Symbol:
    shape, limit = g.ns(2), g.n(3, 5)
    steps = g.cycle(limit, limit - 1, limit + 2)
    counter, value, stop, weight = g.feed([0]), g.x(shape), g.feed([steps]), g.w(shape)
    outputs, states = mx.sym.contrib.while_loop(
        lambda i, _: i < stop,
        lambda i, v: ([v * 2], [i + 1, g.op("tanh", v + weight)]),
        [counter, value],
        max_iterations=limit,
    )
    written = g.op(
        "slice_axis", outputs[0], axis=0, begin=0, end=min(steps, limit)
    )  # later rows are undefined
    return mx.sym.Group([written, *states] if g.k < 3 else states)


@cases("_cond", 4)
def cond(g: Draw) -> Symbol:
    shape = g.ns(2)
    x, weight, switch = g.x(shape), g.w(shape), g.x((1,), *g.cycle((0.5, 1), (-1, -0.5)))
    count = g.cycle(1, 2, every=2)
    return mx.sym.Group(
        mx.sym.contrib.cond(
            switch > 0,
            lambda: [x * weight, x + 1][:count],
            lambda: [g.op("relu", x) - weight, x * 3][:count],
        )
    )


@cases("_foreach", 1)
def over_a_vector(g: Draw) -> Symbol:
    output, (total,) = mx.sym.contrib.foreach(
        lambda item, sums: (item * 2, [sums[0] + item]), g.x((g.n(),)), [g.x((1,))]
    )
    return mx.sym.Group([output, total])


@cases("_foreach", 1)
def start_state_of_deferred_size(g: Draw) -> Symbol:
    shape = g.ns(3)
    start = mx.sym.zeros((0, shape[2]))
    return mx.sym.contrib.foreach(lambda x, s: (x + s, (x + s).tanh()), g.x(shape), start)[0]


@cases("_foreach", 1)
def nested(g: Draw) -> Symbol:
    shape = g.ns(3)
    weight = g.w(shape[2:])

    def inner(item: Symbol, state: Symbol) -> tuple[Symbol, Symbol]:
        return item * state, (state + weight).tanh()

    def outer(items: Symbol, state: Symbol) -> tuple[Symbol, Symbol]:
        return mx.sym.contrib.foreach(inner, items, state, name="inner")

    return mx.sym.Group(mx.sym.contrib.foreach(outer, g.x(shape), g.x(shape[2:])))


@cases("_while_loop", 2)
def growing_state(g: Draw) -> Symbol:
    """A decoder that appends to its state, for some turns or for none."""
    batch, stop = g.n(), g.feed([g.cycle(g.n(), 0)])

    def append(i: Symbol, tokens: Symbol) -> tuple[list[Symbol], list[Symbol]]:
        return [], [i + 1, mx.sym.concat(tokens, tokens.sum(axis=1, keepdims=True).tanh(), dim=1)]

    _, states = mx.sym.contrib.while_loop(
        lambda i, _: i < stop, append, [g.feed([0]), g.x((batch, 2))], max_iterations=5
    )
    return mx.sym.Group(states)
