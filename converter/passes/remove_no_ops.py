"""Remove nodes that return their input, and join chains of reshaping into one.

x -> Mul(1) -> Flatten -> Unsqueeze -> y      becomes      x -> Reshape -> y
"""

import numpy as np
import onnx_ir as ir

from symserve.converter.passes.editor import (
    Editor,
    attribute,
    certain_dims,
    contents,
    dims,
    first,
    op_of,
    operand,
    reshape_codes,
    same_dims,
)
from symserve.ops.standard import RESHAPING

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}


def remove_no_ops(edit: Editor) -> int:
    changes = 0
    for node in edit.nodes():
        if op_of(node) in RESHAPING:
            changes += _skip_earlier_reshaping(edit, node)
        if node.graph is None or node.outputs[0].is_graph_output():
            continue
        if (same := _unchanged_input(node)) is not None:
            edit.replace(node.outputs[0], same)
            changes += 1
    return changes


def _unchanged_input(node: ir.Node) -> ir.Value | None:
    op, result = op_of(node), node.outputs[0]
    if op == "Identity" or (op == "Concat" and len(node.inputs) == 1):
        return first(node)
    if op == "Cast" and attribute(node, "to") == first(node).dtype:
        return first(node)
    if op == "Dropout":
        training = operand(node, 2) is not None and np.any(contents(operand(node, 2)) != 0)
        return None if training or any(mask.uses() for mask in node.outputs[1:]) else first(node)
    if op in (*RESHAPING, "Expand", "Tile") and same_dims(certain_dims(first(node)), dims(result)):
        return first(node)
    for position in (1, 0) if op in ("Add", "Mul") else (1,) if op in _NEUTRAL else ():
        constant, other = contents(node.inputs[position]), node.inputs[1 - position]
        if constant is None or (constant != _NEUTRAL[node.op_type]).any():
            continue
        if constant.ndim == 0 or same_dims(dims(other), dims(result)):
            return other
    return None


def _skip_earlier_reshaping(edit: Editor, node: ir.Node) -> bool:
    earlier = first(node).producer()
    if earlier is None or op_of(earlier) not in RESHAPING:
        return False
    source, result = first(earlier), node.outputs[0]
    before, middle, after = certain_dims(source), dims(first(node)), dims(result)
    if before is None or middle is None or after is None or not _checks_nothing(earlier, node):
        return False
    if (codes := reshape_codes(before, after)) is None:
        return False
    shape = edit.constant(codes, f"{node.name}/shape", np.int64)
    edit.replace(result, edit.add("Reshape", [source, shape], before=node, like=result))
    return True


def _checks_nothing(*nodes: ir.Node) -> bool:
    """A Reshape to a computed shape may refuse sizes that a constant one would let through."""
    return all(node.op_type != "Reshape" or contents(node.inputs[1]) is not None for node in nodes)
