"""Loops and branches. Their `*_locs` attributes wire the node's inputs to its subgraphs."""

from collections.abc import Sequence

from symserve.converter.attributes import BOOL, Ints
from symserve.converter.builder import Builder
from symserve.converter.control import Step, branch, loop
from symserve.converter.registry import lowering, numbered
from symserve.converter.symbol import Node, Symbol
from symserve.converter.translate import lower_subgraph
from symserve.converter.value import Value
from symserve.errors import ConversionError

_COUNTS = {"num_args", "num_outputs"}  # both can be seen from the graph


def _outputs(node: Node) -> list[str]:
    return numbered(len(node.subgraphs[-1].heads) if node.subgraphs else 1)


@lowering("_foreach", "_npx_foreach", ignore=_COUNTS, outputs=_outputs)
def foreach(
    g: Builder,
    *inputs: Value,
    node: Node,
    num_out_data: int,
    in_data_locs: Ints,
    in_state_locs: Ints,
    remain_locs: Ints,
    in_state_index: Ints | None = None,
) -> list[Value]:
    (body,) = node.subgraphs
    sequences, rest = inputs[: len(in_data_locs)], inputs[len(in_data_locs) :]
    starts, shared = rest[: len(in_state_locs)], rest[len(in_state_locs) :]
    steps = sequences[0].shape[0]
    for sequence in sequences:
        steps = g.axes.equate(steps, sequence.shape[0], "the lengths of its sequences")
    # The head from which each state is fed. In MXNet 2 the body may yield a state it never reads.
    order = range(len(starts)) if in_state_index is None else in_state_index
    fed_back = [num_out_data + index for index in order]
    stacked = [head for head in range(len(body.heads)) if head not in fed_back]

    def step(turn: Value, states: list[Value]) -> Step:
        items = [_item(g, sequence, turn) for sequence in sequences]
        places = (*in_data_locs, *in_state_locs, *remain_locs)
        bound = dict(zip(places, (*items, *states, *shared), strict=True))
        heads = lower_subgraph(g, body, [bound[place] for place in range(len(bound))])
        return Step([heads[i] for i in fed_back], [heads[i] for i in stacked])

    ends, outputs = loop(g, steps, step, starts)
    results = dict(zip(fed_back, ends, strict=True)) | {
        head: output if head < num_out_data else output[-1]
        for head, output in zip(stacked, outputs, strict=True)
    }
    return [results[head] for head in range(len(body.heads))]


@lowering("_while_loop", "_npx_while_loop", ignore=_COUNTS, outputs=_outputs)
def while_loop(
    g: Builder,
    *inputs: Value,
    node: Node,
    num_out_data: int,
    max_iterations: int,
    cond_input_locs: Ints,
    func_input_locs: Ints,
    func_var_locs: Ints,
) -> list[Value]:
    condition, body = node.subgraphs
    sources = [func_input_locs[place] for place in func_var_locs]
    if any(sources.count(source) > 1 for source in cond_input_locs):
        raise ConversionError(
            "its condition reads a tensor that starts two states; MXNet's own result is unreliable"
        )

    def current(states: Sequence[Value]) -> list[Value]:
        updated = dict(zip(sources, states, strict=True))
        return [updated.get(index, value) for index, value in enumerate(inputs)]

    def step(_: Value, states: list[Value]) -> Step:
        arguments = _pick(current(states), func_input_locs)
        for place, state in zip(func_var_locs, states, strict=True):
            arguments[place] = state
        heads = lower_subgraph(g, body, arguments)
        outputs, states = heads[:num_out_data], heads[num_out_data:]
        return Step(states, outputs, _holds(g, condition, _pick(current(states), cond_input_locs)))

    proceed = _holds(g, condition, _pick(inputs, cond_input_locs))
    ends, outputs = loop(
        g, max_iterations, step, _pick(inputs, sources), proceed=proceed, resizing=True
    )
    return [*(_with_rows(g, output, max_iterations) for output in outputs), *ends]


@lowering("_cond", "_npx_cond", ignore=_COUNTS, outputs=_outputs)
def cond(
    g: Builder,
    *inputs: Value,
    node: Node,
    cond_input_locs: Ints,
    then_input_locs: Ints,
    else_input_locs: Ints,
) -> list[Value]:
    condition, then, otherwise = node.subgraphs
    return branch(
        g,
        _holds(g, condition, _pick(inputs, cond_input_locs)),
        lambda: lower_subgraph(g, then, _pick(inputs, then_input_locs)),
        lambda: lower_subgraph(g, otherwise, _pick(inputs, else_input_locs)),
    )


def _pick(inputs: Sequence[Value], places: Sequence[int]) -> list[Value]:
    return [inputs[place] for place in places]


def _item(g: Builder, sequence: Value, turn: Value) -> Value:
    return g.Gather(sequence, turn if sequence.rank > 1 or g.numpy_shapes else turn[None])


def _holds(g: Builder, condition: Symbol, inputs: Sequence[Value]) -> Value:
    (result,) = lower_subgraph(g, condition, inputs)
    return result.astype(BOOL).reshape()


def _with_rows(g: Builder, stacked: Value, rows: int) -> Value:
    """MXNet leaves the rows of the turns not taken unset. Here they are zero."""
    taken, *row = stacked.shape
    # After no turn at all, onnxruntime does not know the sizes of a row.
    stacked = g.Reshape(stacked, stacked.shape, allowzero=1, shape=stacked.shape)
    return g.Pad(stacked, [0, rows - taken], None, [0], shape=(rows, *row))
