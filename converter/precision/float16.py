"""Compute in float16 where that is safe. The model's inputs and outputs stay float32."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from symserve.converter.passes.editor import Editor, contents, is_constant, op_of
from symserve.ops.standard import RESHAPING, names

_FULL, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
#: These have weights, which is where float16 pays.
_LEADING = names("Conv ConvTranspose Gemm MatMul")
#: These follow their inputs. All else stays float32: sums, norms, softmax, exponentials, boxes.
_FOLLOWING = RESHAPING | names(
    "Add AveragePool Clip Concat DepthToSpace Gelu HardSigmoid LeakyRelu Max MaxPool Min Mul Pad "
    "PRelu Relu Sigmoid Slice Split Sub Tanh Transpose"
)


def to_float16(edit: Editor, nodes: Collection[str]) -> None:
    halved: set[ir.Value] = set()
    casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
    for node in edit.nodes():
        floats = [v for v in node.inputs if v is not None and (v in halved or v.dtype == _FULL)]
        half = node.name in nodes and node.graph is edit.graph and _suits(node, floats, halved)
        for index, value in enumerate(node.inputs):
            if (
                value is not None
                and value in floats
                and (value in halved) != half
                and node.op_type != "Shape"
            ):
                key = value, _HALF if half else _FULL
                casts[key] = casts.get(key) or _cast(edit, *key)
                edit.set_input(node, index, casts[key])
        for result in node.outputs if half else ():
            if result.dtype == _FULL:
                result.type = ir.TensorType(_HALF)
                halved.add(result)


def _suits(node: ir.Node, floats: list[ir.Value], halved: set[ir.Value]) -> bool:
    computed = [value for value in floats if not is_constant(value)]
    follows = op_of(node) in _FOLLOWING and bool(computed) and halved.issuperset(computed)
    if not (follows or op_of(node) in _LEADING) or node.outputs[0].dtype != _FULL:
        return False
    # What another domain's operator makes has no known type, so it could not be cast.
    return all(v is None or v.dtype for v in node.inputs) and all(map(_survives, floats))


def _survives(value: ir.Value) -> bool:
    """Not so a mask of -1e18, nor an epsilon of 1e-12."""
    array = contents(value)
    largest = 0 if array is None else float(np.abs(array).max(initial=0))
    limits = np.finfo(np.float16)
    return largest == 0 or float(limits.smallest_normal) <= largest <= float(limits.max)


def _cast(edit: Editor, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    if (array := contents(value)) is not None:
        return edit.constant(array, f"{value.name}/float16", np.float16)
    result = edit.add("Cast", [value], like=value, to=int(dtype))
    result.type = ir.TensorType(dtype)
    return result
