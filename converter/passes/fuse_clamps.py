"""Write bounds by a number as one Clip, which onnxruntime fuses into a convolution.

Min(Max(x, 0), 6)      becomes      Clip(x, 0, 6)
"""

import math

import numpy as np
import onnx_ir as ir

from symserve.converter.passes.editor import Editor, dims, feeder, first, scalar


def fuse_clamps(edit: Editor) -> int:
    changes = 0
    for node in edit.nodes("Max", "Min"):
        if (bounds := _bounds(node)) is None:
            continue
        source, (low, high), result = first(node), bounds, node.outputs[0]
        earlier = feeder(source, "Clip", "Relu")
        # Ranges that do not overlap would need their order to be kept.
        if earlier and (inner := _bounds(earlier)) and max(low, inner[0]) <= min(high, inner[1]):
            source, low, high = first(earlier), max(low, inner[0]), min(high, inner[1])
        limits = [edit.constant(bound, f"{node.name}/bound", np.float32) for bound in (low, high)]
        edit.replace(result, edit.add("Clip", [source, *limits], before=node, like=result))
        changes += 1
    return changes


def _bounds(node: ir.Node) -> tuple[float, float] | None:
    numbers = [scalar(value) if dims(value) == () else None for value in node.inputs[1:]]
    known = [number for number in numbers if number is not None and not math.isnan(number)]
    if node.outputs[0].dtype != ir.DataType.FLOAT or len(known) < len(numbers):
        return None
    match node.op_type, known:
        case "Relu", []:
            return 0, math.inf
        case "Max", [low]:
            return low, math.inf
        case "Min", [high]:
            return -math.inf, high
        case "Clip", [low, high]:
            return low, high
    return None
