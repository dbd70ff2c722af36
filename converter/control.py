"""ONNX's If and Loop, with their subgraphs written as Python functions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from symserve.converter.attributes import BOOL, INT64
from symserve.converter.builder import Builder
from symserve.converter.kernels import Inferred
from symserve.converter.sizes import Dim
from symserve.converter.value import Value
from symserve.errors import ConversionError


class Step(NamedTuple):
    """What one turn of a loop yields."""

    states: Sequence[Value] = ()
    #: Stacked along a new first axis, so their shapes must be the same in every turn.
    outputs: Sequence[Value] = ()
    #: A boolean scalar. The loop ends early when it is false.
    proceed: Value | None = None


def branch(
    g: Builder,
    condition: Value,
    then: Callable[[], Sequence[Value]],
    otherwise: Callable[[], Sequence[Value]],
) -> list[Value]:
    """The results of one function or the other, by a boolean tensor of one element."""
    if condition.constant is not None:
        return list(then() if condition.constant.item() else otherwise())
    graphs, results = {}, []
    for key, build in (("then_branch", then), ("else_branch", otherwise)):
        with g.subgraph() as graphs[key]:
            results.append(build())
            _set_outputs(g, results[-1])
    if len({tuple((value.dtype, value.rank) for value in side) for side in results}) > 1:
        raise ConversionError(f"its branches yield {results[0]} and {results[1]}")
    types = [_common_type(Inferred(a.dtype, a.shape), b) for a, b in zip(*results, strict=True)]
    return g.add_node("If", [condition], graphs, types)


def loop(
    g: Builder,
    turns: Dim | None,
    body: Callable[[Value, list[Value]], Step],
    states: Sequence[Value] = (),
    *,
    proceed: Value | None = None,
    resizing: bool = False,
) -> tuple[list[Value], list[Value]]:
    """Call `body(turn, states)` up to `turns` times. Returns the last states and stacked outputs.

    proceed: a boolean scalar that says whether to take the first turn.
    resizing: the states may change their sizes, though not their ranks, from turn to turn.
    """
    carried = [Inferred(state.dtype, state.shape) for state in states]
    graph, step = _loop_body(g, body, carried)
    # The body is built again, each time with no size assumed for the axes that it changed.
    while resizing and (looser := [*map(_common_type, carried, step.states)]) != carried:
        _discard(graph)
        carried = looser
        graph, step = _loop_body(g, body, carried)
    for state, like in zip(step.states, carried, strict=True):
        state.expect(like.shape or (), "a state of the loop")
        if state.dtype != like.dtype:
            raise ConversionError(f"a state changes from {like.dtype} to {state.dtype}")
    taken = turns if proceed is None and step.proceed is None else None
    stacked = [
        Inferred(output.dtype, (taken, *(d if g.is_visible(d) else None for d in output.shape)))
        for output in step.outputs
    ]
    limit = None if turns is None else g.tensor(turns)
    inputs = [limit, g.tensor(True) if proceed is None else proceed, *states]
    results = g.add_node("Loop", inputs, {"body": graph}, [*carried, *stacked])
    return results[: len(states)], results[len(states) :]


def _loop_body(
    g: Builder, body: Callable[[Value, list[Value]], Step], carried: Sequence[Inferred]
) -> tuple[ir.Graph, Step]:
    def parameter(name: str, like: Inferred) -> Value:
        return g.input(g.unique(f"{g.layer}/{name}"), like.dtype, like.shape or ())

    with g.subgraph() as graph:
        turn = parameter("turn", Inferred(INT64, ()))
        running = parameter("running", Inferred(BOOL, ()))
        step = body(turn, [parameter("state", like) for like in carried])
        more = running if step.proceed is None else step.proceed
        _set_outputs(g, [more, *step.states, *step.outputs])
    return graph, step


def _common_type(like: Inferred, value: Value) -> Inferred:
    """The type with only those sizes that the value is sure to share."""
    resolve = value.g.axes.resolve
    if value.rank != len(like.shape or ()):
        raise ConversionError(f"a state changes its rank, from {len(like.shape or ())} to {value}")
    pairs = zip(like.shape or (), value.shape, strict=True)
    shape = tuple(a if a is not None and resolve(a - b) == 0 else None for a, b in pairs)
    return Inferred(like.dtype, shape)


def _discard(graph: ir.Graph) -> None:
    """Disconnect an abandoned subgraph, so that it does not count as a reader of outer values."""
    for node in graph.all_nodes():
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)


def _set_outputs(g: Builder, values: Sequence[Value]) -> None:
    for value in values:
        g.output(value, g.unique(f"{g.layer}/result"))
