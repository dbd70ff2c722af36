"""The fused RNN operator: stacks of LSTM, GRU or plain recurrent layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from symserve.converter.attributes import INT64, parse_attribute
from symserve.converter.builder import Builder
from symserve.converter.control import Step, loop
from symserve.converter.registry import lowering
from symserve.converter.sizes import Dim, Shape, product, total
from symserve.converter.symbol import Node
from symserve.converter.value import Value
from symserve.errors import ConversionError

Mode = Literal["lstm", "gru", "rnn_tanh", "rnn_relu"]

_MAX_LAYERS = 1024
#: ONNX's operator, and where it takes each gate from. MXNet's orders are i, f, c, o and r, z, h.
_NATIVE = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}


class Weights(NamedTuple):
    """Of one layer in one direction."""

    input_bias: Value
    state_bias: Value
    input: Value
    state: Value
    projection: Value | None = None


@dataclass(frozen=True)
class Cell:
    mode: Mode
    size: int
    projection: int | None = None
    #: Bounds on an LSTM's memory, and whether NaN counts as below them.
    clip: tuple[float, float, bool] | None = None
    #: What an LSTM's output passes through at each step.
    finish: Callable[[Value], Value] | None = None

    @property
    def gates(self) -> int:
        return len(_NATIVE[self.mode][1])

    @property
    def state_sizes(self) -> list[int]:
        return [self.projection or self.size, self.size][: 1 + (self.mode == "lstm")]

    def matrix_shapes(self, width: Dim) -> list[Shape]:
        shapes: list[Shape] = [(self.gates * self.size, n) for n in (width, self.state_sizes[0])]
        return [*shapes, (self.projection, self.size)] if self.projection else shapes

    def advance(self, g: Builder, driven: Value, states: list[Value], w: Weights) -> list[Value]:
        """The next states. `driven` is the input's share of the gates."""
        fed_back = g.Gemm(states[0], w.state, w.state_bias, transB=1, shape=driven.shape)
        if self.mode == "gru":
            (r, z, h), (r2, z2, h2) = self.split(g, driven), self.split(g, fed_back)
            candidate = g.Tanh(h + g.Sigmoid(r + r2) * h2)
            return [candidate + g.Sigmoid(z + z2) * (states[0] - candidate)]
        if self.mode != "lstm":
            return [(g.Relu if self.mode == "rnn_relu" else g.Tanh)(driven + fed_back)]
        i, f, c, o = self.split(g, driven + fed_back)
        memory = g.Sigmoid(f) * states[1] + g.Sigmoid(i) * g.Tanh(c)
        if self.clip:
            low, high, clip_nan = self.clip
            memory = g.Clip(
                g.Where(g.IsNaN(memory), low, memory) if clip_nan else memory, low, high
            )
        hidden = g.Sigmoid(o) * g.Tanh(memory)
        if self.finish:
            hidden = self.finish(hidden)
        return [hidden if w.projection is None else hidden @ w.projection.transpose(1, 0), memory]

    def split(self, g: Builder, gates: Value) -> list[Value]:
        return g.multi("Split", self.gates, gates, [self.size] * self.gates, axis=1)


def rnn_outputs(node: Node) -> list[str]:
    if not parse_attribute(node.attrs.get("state_outputs", "0"), bool):
        return ["output"]
    return ["output", "state_output", "statecell_output"][: 2 + (node.attrs.get("mode") == "lstm")]


@lowering("RNN", "_npx_rnn", ignore={"p"}, outputs=rnn_outputs)
def rnn(
    g: Builder,
    data: Value,
    parameters: Value,
    *rest: Value,
    mode: Mode,
    state_size: int,
    num_layers: int,
    bidirectional: bool = False,
    state_outputs: bool = False,
    projection_size: int | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: bool = False,
) -> list[Value]:
    clip = None
    if lstm_state_clip_min is not None and lstm_state_clip_max is not None:
        clip = lstm_state_clip_min, lstm_state_clip_max, lstm_state_clip_nan
    elif lstm_state_clip_min != lstm_state_clip_max:
        raise ConversionError("lstm_state_clip_min and lstm_state_clip_max go together")
    if mode != "lstm" and (clip or projection_size):
        raise ConversionError("only an LSTM can project or clip its state")
    if not 0 < num_layers <= _MAX_LAYERS:
        raise ConversionError(f"num_layers={num_layers} is not between 1 and {_MAX_LAYERS}")
    cell, directions = Cell(mode, state_size, projection_size, clip), 1 + bidirectional
    if len(rest) != len(cell.state_sizes) + use_sequence_length:
        raise ConversionError(f"it has {2 + len(rest)} inputs, which does not suit its attributes")

    _, batch, width = data.expect([None] * 3, "the data").shape
    lengths = rest[-1].expect([batch], "sequence_length") if use_sequence_length else None
    widths = [width, *[directions * cell.state_sizes[0]] * (num_layers - 1)]
    layers = unpack(parameters.astype(data.dtype), cell, widths, directions)
    results = stack_layers(g, cell, data, layers, rest[: len(cell.state_sizes)], lengths)
    return results if state_outputs else results[:1]


def stack_layers(
    g: Builder,
    cell: Cell,
    data: Value,
    layers: list[list[Weights]],
    starts: Sequence[Value],
    lengths: Value | None = None,
) -> list[Value]:
    """The last layer's output at every step, and the final states of all layers."""
    directions = len(layers[0])
    starts = [
        state.expect([len(layers) * directions, data.shape[1], size], "a start state")
        for state, size in zip(starts, cell.state_sizes, strict=True)
    ]
    # ONNX's recurrent operators have none of these options, and onnxruntime's have no float64.
    plain = not (cell.clip or cell.projection or cell.finish or data.dtype == "float64")
    ends = []
    for index, weights in enumerate(layers):
        own = slice(index * directions, (index + 1) * directions)
        states = [None if _is_zero(start) else start[own].astype(data.dtype) for start in starts]
        data, *last = (_native if plain else _stepwise)(g, cell, data, weights, states, lengths)
        ends.append(last)
    return [data, *(g.concat(parts, 0) for parts in zip(*ends, strict=True))]


def unpack(flat: Value, cell: Cell, widths: Sequence[Dim], directions: int) -> list[list[Weights]]:
    """The vector holds the matrices of every layer and direction, and then all their biases."""
    matrices = [cell.matrix_shapes(width) for width in widths for _ in range(directions)]
    shapes = [shape for group in matrices for shape in group]
    shapes += [(cell.gates * cell.size,)] * (2 * len(matrices))
    flat = flat.expect([total(map(product, shapes))], "the parameter vector")

    def cut() -> Iterator[Value]:
        start: Dim = 0
        for shape in shapes:
            dims = [flat.g.axes.resolve(dim) for dim in shape]
            yield flat[start : (start := start + product(dims))].reshape(*dims)

    pieces = cut()
    groups = [[next(pieces) for _ in group] for group in matrices]
    weights = [Weights(next(pieces), next(pieces), *group) for group in groups]
    return [weights[i : i + directions] for i in range(0, len(weights), directions)]


def _native(
    g: Builder,
    cell: Cell,
    data: Value,
    weights: list[Weights],
    states: list[Value | None],
    lengths: Value | None,
) -> list[Value]:
    op, order = _NATIVE[cell.mode]
    (steps, batch, _), directions = data.shape, len(weights)

    def for_onnx(arrays: list[Value]) -> Value:
        by_gate = g.stack(arrays, 0).reshape(directions, cell.gates, cell.size, -1)
        return g.Gather(by_gate, order, axis=1).reshape(directions, *arrays[0].shape)

    biases = [for_onnx([w.input_bias for w in weights]), for_onnx([w.state_bias for w in weights])]
    output, *ends = g.multi(
        op,
        1 + len(states),
        data,
        for_onnx([w.input for w in weights]),
        for_onnx([w.state for w in weights]),
        g.concat(biases, 1),
        None if lengths is None else lengths.astype("int32"),
        *states,
        hidden_size=cell.size,
        direction="bidirectional" if directions == 2 else "forward",
        linear_before_reset=1 if op == "GRU" else None,
        activations=[cell.mode.removeprefix("rnn_").title()] * directions if op == "RNN" else None,
    )
    if directions == 1:
        return [g.Squeeze(output, [1]), *ends]
    return [output.transpose(0, 2, 1, 3).reshape(steps, batch, 2 * cell.size), *ends]


def _stepwise(
    g: Builder,
    cell: Cell,
    data: Value,
    weights: list[Weights],
    states: list[Value | None],
    lengths: Value | None,
) -> list[Value]:
    steps, batch, _ = data.shape

    def sweep(direction: int, w: Weights) -> list[Value]:
        driven = data @ w.input.transpose(1, 0) + w.input_bias

        def step(turn: Value, old: list[Value]) -> Step:
            time = (steps - 1) - turn if direction else turn
            new = cell.advance(g, g.Gather(driven, time), old, w)
            if lengths is None:
                return Step(new, new[:1])
            live = time < lengths.astype(INT64)[:, None]
            held = [g.Where(live, *pair) for pair in zip(new, old, strict=True)]
            return Step(held, [g.Where(live, new[0], 0)])

        starts = [
            g.full([batch, size], 0, data.dtype) if state is None else state[direction]
            for state, size in zip(states, cell.state_sizes, strict=True)
        ]
        ends, (output,) = loop(g, steps, step, starts)
        return [output[::-1] if direction else output, *ends]

    outputs, *ends = zip(*(sweep(*each) for each in enumerate(weights)), strict=True)
    return [g.concat(outputs, 2), *(g.stack(end, 0) for end in ends)]


def _is_zero(state: Value) -> bool:
    """Whether it is zero for certain. Left out, such a state needs no arithmetic on the batch."""
    node = state.onnx.producer()
    source = node.inputs[0] if node is not None and node.op_type == "Expand" else state.onnx
    contents = None if source is None else source.const_value
    return contents is not None and not contents.numpy().any()
