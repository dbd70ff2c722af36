"""Compute once what the graph computes several times."""

from collections.abc import Hashable

import onnx_ir as ir

from symserve.converter.passes.editor import Editor, is_constant, op_of
from symserve.ops.standard import RANDOM

#: A constant up to this size is compared by its contents.
_SMALL_BYTES = 512
_PLAIN_ATTRIBUTES = {"INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS"}


def merge_repeats(edit: Editor) -> int:
    seen: dict[Hashable, ir.Node] = {}
    changes = 0
    for node in edit.nodes():
        if (key := _signature(node)) is None or (original := seen.setdefault(key, node)) is node:
            continue
        if original.graph is None:
            seen[key] = node
            continue
        for old, new in zip(node.outputs, original.outputs, strict=True):
            edit.replace(old, new)
        changes += 1
    return changes


def _signature(node: ir.Node) -> Hashable | None:
    attributes = sorted(node.attributes.items())
    if op_of(node) in (None, "Identity", "Dropout", *RANDOM):
        return None
    if any(each.type.name not in _PLAIN_ATTRIBUTES for _, each in attributes):
        return None
    settings = repr([(name, each.value) for name, each in attributes])
    present = tuple(bool(output.name) for output in node.outputs)
    return id(node.graph), node.op_type, settings, present, *map(_identity, node.inputs)


def _identity(value: ir.Value | None) -> Hashable:
    if value is not None and value.const_value is not None and is_constant(value):
        tensor = value.const_value
        if tensor.dtype != ir.DataType.STRING and tensor.nbytes <= _SMALL_BYTES:
            return tensor.dtype, tuple(tensor.shape.numpy()), tensor.tobytes()
    return value
