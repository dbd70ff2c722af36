"""The partitioner, by itself and within onnxruntime."""

from graphlib import TopologicalSorter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import symserve
from symserve import InputError, ModelError, Selector, Session
from symserve.ops.graph import Node
from symserve.ops.selector import CLAIMANTS, Partition
from symserve.runtime.rows import examine
from tests.ops.samples import X, model

#: For each node: its two operands, the selector that wants it, and whether `filter` keeps it.
GRAPHS = st.integers(1, 14).flatmap(
    lambda count: st.tuples(
        *(
            st.tuples(
                *[st.integers(max(-1, i - 5), i - 1)] * 2, st.integers(0, 2), st.integers(0, 4)
            )
            for i in range(count)
        )
    )
)
CHAIN = "(float[N,3] x) => (float[N,3] y) { a = Neg(x) b = Sin(a) y = Abs(b) }"


def linked(*sources):
    nodes = [Node(str(place)) for place in range(len(sources))]
    for node, places in zip(nodes, sources, strict=True):
        node.producers = [nodes[place] for place in dict.fromkeys(places) if place >= 0]
        for producer in node.producers:
            producer.consumers.append(node)
    return nodes


def selector(wants, keeps=lambda node: True, name="Wanted"):
    methods = {
        "select": lambda self, node: wants(node),
        "select_input": lambda self, node, other: wants(other),
        "select_output": lambda self, node, other: wants(other),
        "filter": lambda self, nodes: filter(keeps, nodes),
    }
    return type(name, (Selector,), methods)


def rivals(graph, place):
    return [
        selector(lambda n, k=k: graph[place(n)][2] == k, lambda n: graph[place(n)][3], f"S{k}")
        for k in (0, 1)
    ]


@settings(max_examples=400)
@given(GRAPHS)
def test_groups_never_form_a_cycle(graph):
    nodes = linked(*(entry[:2] for entry in graph))
    partition = Partition(nodes)
    groups = [group for each in rivals(graph, nodes.index) for group in partition.claim(each)]
    members = [node for group in groups for node in group]
    assert len(set(members)) == len(members)
    assert all(graph[nodes.index(node)][3] for node in members)
    head = {node: node for node in nodes} | {n: group[0] for group in groups for n in group}
    sorter = TopologicalSorter()
    for node in nodes:
        sorter.add(head[node], *{head[producer] for producer in node.producers} - {head[node]})
    sorter.prepare()


@settings(max_examples=250)
@given(GRAPHS, st.booleans())
def test_onnxruntime_accepts_any_groups_and_the_results_stand(graph, optimize):
    def evaluate(steps, values):
        for result, (a, b) in steps:
            values[result] = values[a] - values[b]
        return values

    def compile_(group):
        steps = [(n.outputs[0].name, [v.name for v in n.inputs]) for n in group.nodes]
        inputs, outputs = ([v.name for v in side] for side in (group.inputs, group.outputs))
        return lambda *arrays: [
            evaluate(steps, dict(zip(inputs, arrays, strict=True)))[name] for name in outputs
        ]

    CLAIMANTS.clear()
    for each in rivals(graph, lambda node: int(node.outputs[0].name[1:])):
        wants = each.select
        each.select = lambda self, node, wants=wants: node.op_type == "Sub" and wants(self, node)
        each.select_input = each.select_output = lambda self, node, other: self.select(other)
        symserve.compiles(each)(compile_)
    steps = [
        (f"v{i}", [f"v{p}" if p >= 0 else end for p, end in zip(entry, "xw", strict=False)])
        for i, entry in enumerate(graph)
    ]
    read = {name for _, operands in steps for name in operands}
    ends = ", ".join(f"float[N,3] {name}" for name, _ in steps if name not in read)
    body = " ".join(f"{name} = Sub({a}, {b})" for name, (a, b) in steps)
    text = f"(float[N,3] x, float[N,3] w) => ({ends}) {{ {body} }}"
    expected = evaluate(steps, {"x": X, "w": X**2})
    session = Session(model(text), threads=1, optimize=optimize, accelerate=False)
    for name, result in session.run({"x": X, "w": X**2}).items():
        assert (result == expected[name]).all()


def test_a_group_that_would_make_a_cycle_is_reset_and_grows_again():
    nodes, resets = linked([], [0], [0], [1, 2]), []
    wanted = selector(lambda node: node is not nodes[1])
    wanted.reset = lambda self: resets.append(self)
    assert Partition(nodes).claim(wanted) == [[nodes[0], nodes[2]], [nodes[3]]]
    assert len(resets) == 1


def test_a_compiler_sees_attributes_types_and_constants():
    seen = {}

    @symserve.compiles(selector(lambda node: True))
    def compile_(group):
        for node in group.nodes:
            seen[node.op_type] = node.attributes, node.domain, node.since_version
        seen["inputs"] = [(v.name, v.dtype, v.shape) for v in group.inputs]
        seen["constant"] = group.nodes[0].inputs[1].constant().tolist()
        seen["late"] = group.nodes[0].outputs[0]
        return lambda x: x.T

    text = """(double[N,3] x) => (double[3,N] y) <double[3] k = {1, 2, 3}> {
        a = Mul(x, k) b = LeakyRelu<alpha = 0.5>(a) c = Transpose<perm = [1, 0]>(b)
        y = Einsum<equation = "ij->ij">(c) }"""
    session = Session(model(text), optimize=False)
    assert (session.run({"x": X})["y"] == X.T).all()
    with pytest.raises(ModelError, match="after its group was compiled"):
        _ = seen.pop("late").dtype
    assert seen == {
        "Mul": ({}, "", 14),
        "LeakyRelu": ({"alpha": 0.5}, "", 16),
        "Transpose": ({"perm": (1, 0)}, "", 21),
        "Einsum": ({"equation": "ij->ij"}, "", 12),
        "inputs": [("x", np.float64, ("N", 3))],
        "constant": [1, 2, 3],
    }
    assert "the selector Wanted" in examine(session).batching_obstacle


@pytest.mark.parametrize("method", ["select", "select_output", "filter"])
def test_an_error_in_a_selector_fails_the_load(method):
    faulty = selector(lambda node: True)
    setattr(faulty, method, lambda *_: 1 / 0)
    symserve.compiles(faulty)(lambda group: abs)
    with pytest.raises(ModelError, match="Wanted: ZeroDivisionError"):
        Session(model(CHAIN))


@pytest.mark.parametrize(
    ("compiler", "kind", "cause"),
    [
        (lambda group: [][0], ModelError, "IndexError"),
        (lambda group: None, ModelError, "its compiler returned None"),
        (lambda group: lambda x: int("x"), InputError, "ValueError: invalid literal"),
        (lambda group: lambda x: [x, x], InputError, "it returned 2 arrays, not 1"),
    ],
)
def test_an_error_in_a_compiler_or_its_function_reaches_the_caller(compiler, kind, cause):
    symserve.compiles(selector(lambda node: True))(compiler)
    with pytest.raises(kind, match=f"Wanted: {cause}"):
        Session(model(CHAIN)).run({"x": X})
