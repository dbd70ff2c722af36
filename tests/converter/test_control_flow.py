"""What the recorded cases cannot show: refusals, unset rows, and MXNet 2's wiring."""

import json

import numpy as np
import pytest

import symserve


def graph(*nodes, heads=(-1,)):
    """A node is a variable's name, or (operator, input indices, attributes, subgraphs...)."""

    def spelled(index, op, inputs=(), attrs=None, *subgraphs):
        return {
            "op": op,
            "name": f"node{index}",
            "inputs": [[source, 0] for source in inputs],
            "attrs": {key: str(value) for key, value in (attrs or {}).items()},
            "subgraphs": subgraphs,
        }

    return {
        "nodes": [
            spelled(i, "null") | {"name": node} if isinstance(node, str) else spelled(i, *node)
            for i, node in enumerate(nodes)
        ],
        "heads": [[head % len(nodes), 0] for head in heads],
    }


@pytest.fixture
def run(tmp_path):
    def convert_and_run(symbol, outputs, **inputs):
        symbol["heads"] = [[len(symbol["nodes"]) - 1, index] for index in range(outputs)]
        path = tmp_path / "model-symbol.json"
        path.write_text(json.dumps(symbol))
        inputs = {name: np.float32(values) for name, values in inputs.items()}
        model = symserve.convert(path, shapes={name: [None] * x.ndim for name, x in inputs.items()})
        return [result.tolist() for result in symserve.Session(model).run(inputs).values()]

    return convert_and_run


def test_unknown_operators_in_nested_subgraphs_are_all_named(run):
    wiring = {"cond_input_locs": [0], "then_input_locs": [0], "else_input_locs": [0]}

    def cond(otherwise):
        test, then = graph("x", ("_copy", [0])), graph("x", ("Swish", [0]))
        return graph("x", ("_cond", [0], wiring, test, then, otherwise))

    with pytest.raises(symserve.ConversionError, match=r"operator Swish .* operator Mystery"):
        run(cond(cond(graph("x", ("Mystery", [0])))), 1, x=[1])


@pytest.mark.parametrize("op", ["_while_loop", "_npx_while_loop"])
@pytest.mark.parametrize(("start", "rows", "end"), [(1, [2, 4, 0], 4), (5, [0, 0, 0], 5)])
def test_rows_of_turns_not_taken_are_zero(run, op, start, rows, end):
    wiring = {"cond_input_locs": [0], "func_input_locs": [0], "func_var_locs": [0]}
    condition = graph("x", ("sum", [0]), ("_lesser_scalar", [1], {"scalar": 6}))
    body = graph("x", ("_mul_scalar", [0], {"scalar": 2}), heads=[1, 1])
    node = (op, [0], wiring | {"num_out_data": 1, "max_iterations": 3}, condition, body)
    assert run(graph("x", node), 2, x=[start] * 2) == [[[row] * 2 for row in rows], [end] * 2]


def test_mxnet2_foreach_may_yield_a_state_that_it_never_reads(run):
    wiring = {"in_data_locs": [0], "in_state_locs": [1], "remain_locs": [], "in_state_index": [1]}
    body = graph("item", "total", ("negative", [0]), ("elemwise_add", [0, 1]), heads=[2, 3])
    node = ("_npx_foreach", [0, 1], wiring | {"num_out_data": 0}, body)
    assert run(graph("x", "start", node), 2, x=[[1], [2], [3]], start=[10]) == [[-3], [16]]
