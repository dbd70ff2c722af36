"""Write a layer normalization that was spelled out as the one operator.

d = x - mean(x);  d / Sqrt(mean(d^2) + eps) * gamma + beta      becomes      LayerNormalization
"""

import numpy as np
import onnx_ir as ir

from symserve.converter.passes.editor import (
    Editor,
    attribute,
    contents,
    dims,
    feeder,
    first,
    op_of,
    operand,
    scalar,
)
from symserve.converter.passes.patterns import Pattern, match

_SQUARES: list[Pattern] = [("Pow", "centred", 2), ("Mul", "centred", "centred")]


def fuse_layer_norm(edit: Editor) -> int:
    changes = 0
    for node in edit.nodes("Div"):
        result = node.outputs[0]
        if result.dtype == ir.DataType.FLOAT and (found := _standardized(result)):
            x, width, epsilon = found
            ones = edit.constant(np.ones(width, np.float32), f"{node.name}/scale")
            fused = edit.add(
                "LayerNormalization", [x, ones], before=node, like=result, epsilon=epsilon
            )
            edit.replace(result, fused)
            _absorb_parameter(edit, fused, "Mul", 1, width)
            _absorb_parameter(edit, fused, "Add", 2, width)
            changes += 1
    return changes


def _standardized(value: ir.Value) -> tuple[ir.Value, int, float] | None:
    for square in _SQUARES:
        outer = match(("Div", "centred", ("Sqrt", ("Add", ("ReduceMean", square), "eps"))), value)
        inner = outer and match(("Sub", "x", ("ReduceMean", "x")), outer["centred"])
        if not (outer and inner and (shape := dims(inner["x"])) and isinstance(shape[-1], int)):
            continue
        means = (found["ReduceMean"].producer() for found in (outer, inner))
        epsilon = scalar(outer["eps"]) if dims(outer["eps"]) in ((), (1,)) else None
        if epsilon is not None and all(m and _is_over_last_axis(m, len(shape)) for m in means):
            return inner["x"], shape[-1], epsilon
    return None


def _is_over_last_axis(mean: ir.Node, rank: int) -> bool:
    axes = contents(operand(mean, 1))
    return (
        axes is not None and axes.tolist() in ([-1], [rank - 1]) and attribute(mean, "keepdims", 1)
    )


def _absorb_parameter(edit: Editor, value: ir.Value, op: str, position: int, width: int) -> None:
    norm = feeder(value, "LayerNormalization")
    if norm is None or op_of(reader := value.consumers()[0]) != op:
        return
    vector = contents(reader.inputs[first(reader) is value])
    if vector is None or vector.ndim > len(dims(value) or ()):
        return
    if vector.size == width and vector.shape[-1:] == (width,):
        edit.set_input(norm, position, vector.ravel())
        edit.absorb(norm, reader)
