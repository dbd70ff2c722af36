"""Evaluate what does not depend on the inputs' values: constants, and arithmetic on shapes.

Reshape(x, Concat(Gather(Shape(x), 0), [12, 64]))      becomes      Reshape(x, [0, 12, 64])
"""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symserve.arrays import Array
from symserve.converter import kernels
from symserve.converter.passes.editor import (
    Dims,
    Editor,
    attribute,
    certain_dims,
    contents,
    dims,
    first,
    is_constant,
    op_of,
    reshape_codes,
)
from symserve.errors import ConversionError

#: These would turn an int8 weight back into a float one.
_KEPT = ("DequantizeLinear", "QuantizeLinear", "Dropout")
#: Operators that only pick and arrange their inputs' entries.
_SELECTING = ("Concat", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze")
_LONGEST_SHAPE = 64


def fold_constants(edit: Editor) -> int:
    #: Small integer tensors whose entries are numbers or the names of free axes.
    symbolic: dict[ir.Value, NDArray[np.object_]] = {}
    changes = 0
    for node in edit.nodes():
        if op_of(node) in (None, *_KEPT) or node.outputs[0].is_graph_output():
            continue
        results = _evaluate(node)
        if results is None and (entries := _entries(node, symbolic)) is not None:
            symbolic[node.outputs[0]] = entries
            if all(isinstance(entry, int) for entry in entries.flat):
                results = [entries.astype(np.int64)]
        if results is not None:
            for old, array in zip(node.outputs, results, strict=True):
                if old.uses():
                    edit.replace(old, edit.constant(array, f"{old.name}/folded"))
            changes += 1
        elif node.op_type == "Reshape" and node.inputs[1] in symbolic:
            changes += _fix_target(edit, node, tuple(symbolic[node.inputs[1]].ravel().tolist()))
    return changes


def _evaluate(node: ir.Node) -> list[Array] | None:
    if not node.inputs or not all(value is None or is_constant(value) for value in node.inputs):
        return None
    arrays, shapes = list(map(contents, node.inputs)), list(map(dims, node.outputs))
    numeric = all(array is None or array.dtype.kind in "biuf" for array in arrays)
    sized = all(shape is not None and None not in shape for shape in shapes)
    return _run(node, arrays, shapes) if numeric and sized else None


def _run(
    node: ir.Node, arrays: list[Array | None], shapes: list[Dims | None]
) -> list[Array] | None:
    settings: list[tuple[str, object]] = []
    for name, each in node.attributes.items():
        if each.type.name in ("INTS", "FLOATS"):
            settings.append((name, tuple(each.value)))
        elif each.type.name in ("INT", "FLOAT", "STRING"):
            settings.append((name, each.value))
        elif node.op_type == "ConstantOfShape":
            arrays = [each.as_tensor().numpy().reshape(()), *arrays]
        else:
            return None
    op = "Expand" if node.op_type == "ConstantOfShape" and node.attributes else node.op_type
    dtypes = tuple(None if array is None else array.dtype for array in arrays)
    try:
        return kernels.fold(
            kernels.Call(op, tuple(settings), dtypes, len(node.outputs)), arrays, shapes
        )
    except ConversionError:  # perhaps in a branch that is never taken
        return None


def _entries(
    node: ir.Node, symbolic: dict[ir.Value, NDArray[np.object_]]
) -> NDArray[np.object_] | None:
    if node.op_type == "Shape" and (shape := dims(first(node))) is not None:
        return np.array(shape[attribute(node, "start", 0) : attribute(node, "end")], object)
    if node.op_type not in _SELECTING or not any(value in symbolic for value in node.inputs):
        return None
    # Let the real kernel select among the entries' positions in a table.
    table: list[object] = []
    arrays: list[Array | None] = []
    for position, value in enumerate(node.inputs):
        is_data = position == 0 or node.op_type == "Concat"
        array = symbolic.get(value, contents(value)) if value and is_data else contents(value)
        if value is not None and (array is None or array.size > _LONGEST_SHAPE):
            return None
        if is_data and array is not None:
            table += array.ravel().tolist()
            array = np.arange(len(table) - array.size, len(table)).reshape(array.shape)
        arrays.append(array)
    picked = _run(node, arrays, [])
    return None if picked is None else np.array(np.array(table, object)[picked[0]], object)


def _fix_target(edit: Editor, node: ir.Node, target: Dims) -> bool:
    source = certain_dims(first(node))
    # An inferred size would absorb a mismatch that the computed shape reports.
    if source is None or (codes := reshape_codes(source, target)) is None:
        return False
    if codes.count(-1) > target.count(-1) and not _only_regrouped(source, target):
        return False
    node.attributes.pop("allowzero", None)
    edit.set_input(node, 1, codes, np.int64)
    return True


def _only_regrouped(source: Dims, target: Dims) -> bool:
    """Whether both have the same free axes, and the same number of elements beside them."""

    def factors(shape: Dims) -> tuple[list[str], int]:
        numbers = [dim for dim in shape if isinstance(dim, int)]
        return sorted(str(dim) for dim in shape if not isinstance(dim, int)), int(np.prod(numbers))

    return None not in source and factors(source) == factors(target)
