"""Rank groups of layers by how much each harms the outputs when it alone has a lower precision.

The graph is cut into stages, so that a trial converts and loads only the stage that it changes,
and starts from what the earlier stages have computed once.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import TypeAlias

import onnx_ir as ir

from symserve.arrays import Array
from symserve.converter.agreement import Agreement, Runner
from symserve.converter.samples import Feed

#: A copy of the model with those nodes in the lower precision, as far as they can be.
Method: TypeAlias = Callable[[ir.Model, Collection[str]], ir.Model]
#: The names of neighbouring nodes, in order.
Group: TypeAlias = list[str]

#: The larger a sample is, the more rounding errors it averages by itself.
_FEWEST_SAMPLES, _MOST_SAMPLES, _ENOUGH_NUMBERS = 4, 16, 500_000


def least_sensitive_first(
    model: ir.Model,
    groups: list[Group],
    method: Method,
    samples: Sequence[Feed],
    progress: Callable[[str], None],
) -> list[Group]:
    stages = _stages(model, {group[0] for group in groups})
    runners = [Runner(stage) for stage in stages]
    outputs = [value.name or "" for value in model.graph.outputs if value.producer()]

    def finish(state: Feed, remaining: Sequence[Runner]) -> list[Array]:
        for runner in remaining:
            state = runner.extend(state)
        return [state[name] for name in outputs]

    states = _few(samples)
    expected = [finish(state, runners) for state in states]
    harm = {}
    for stage in stages:
        unchanged, names = runners.pop(0), {node.name for node in stage.graph}
        for group in (group for group in groups if group[0] in names):
            progress(f"measuring the sensitivity of {group[0]}")
            trial = [Runner(method(stage, group)), *runners]
            actual = [finish(state, trial) for state in states]
            harm[group[0]] = Agreement.between(actual, expected).relative_error
        needed = {*outputs, *(name for runner in runners for name in runner.inputs)}
        states = [
            {name: array for name, array in unchanged.extend(state).items() if name in needed}
            for state in states
        ]
    return sorted(groups, key=lambda group: harm.get(group[0], 0))


def _few(samples: Sequence[Feed]) -> Sequence[Feed]:
    numbers = sum(array.size for array in samples[0].values()) or 1
    count = min(max(_ENOUGH_NUMBERS // numbers, _FEWEST_SAMPLES), _MOST_SAMPLES)
    return samples[:: -(-len(samples) // count)]


def _stages(model: ir.Model, starts: Collection[str]) -> list[ir.Model]:
    """Cut before each of those nodes, if all that crosses the cut is a tensor of a known type."""
    graph, nodes = model.graph, list(model.graph)
    made = dict.fromkeys(graph.inputs, -1) | {v: i for i, n in enumerate(nodes) for v in n.outputs}
    reads = [[value for value in _reads(node) if value in made] for node in nodes]
    last_read = {v: i for i, values in enumerate([*reads, graph.outputs]) for v in values}
    untyped = [v for v in made if v in last_read and not isinstance(v.type, ir.TensorType)]
    cuts = [
        i
        for i, node in enumerate(nodes)
        if i and node.name in starts and not any(made[v] < i <= last_read[v] for v in untyped)
    ]
    stages, functions = [], list(model.functions.values())
    for start, end in pairwise([0, *cuts, len(nodes)]):
        inputs = {v: None for values in reads[start:end] for v in values if made[v] < start}
        outputs = [v for n in nodes[start:end] for v in n.outputs if last_read.get(v, 0) >= end]
        if not outputs:
            continue
        part = ir.convenience.extract(graph, list(inputs), outputs)
        for value in (*part.inputs, *part.outputs):
            value.shape = None  # onnxruntime would enforce what was only inferred
        stages.append(ir.Model(part, ir_version=model.ir_version, functions=functions))
    return stages


def _reads(node: ir.Node) -> list[ir.Value]:
    """With what its branches and bodies read."""
    inner = ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[node]))
    return [value for each in inner for value in each.inputs if value is not None]
