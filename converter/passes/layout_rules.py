"""How each operator runs in another layout. One that has no rule keeps its own.

A rule labels the axes of the node's tensors, as an einsum would. A layout for the node is an order
of those labels, and each tensor's axes follow it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from symserve.converter.passes.editor import (
    Dims,
    Editor,
    attribute,
    contents,
    dims,
    first,
    is_constant,
    op_of,
    operand,
    reshape_codes,
    set_attribute,
)
from symserve.converter.passes.permutation import Permutation, apply, identity
from symserve.ops.standard import ELEMENTWISE, REDUCTIONS

Labels = Sequence[int]


@dataclass(frozen=True)
class Freedom:
    """The layouts that one node can take."""

    #: The labels of the inputs that follow the layout, by position, and of the outputs.
    inputs: Mapping[int, Labels]
    outputs: Sequence[Labels]
    #: Adapts the node's settings to an order of the labels.
    rewrite: Callable[[Editor, Permutation], None] = lambda edit, order: None
    allows: Callable[[Permutation], bool] = lambda order: True
    #: Whether inputs with fewer axes are aligned with the last ones.
    broadcasts: bool = False


def arrangement(labels: Labels, order: Permutation) -> Permutation:
    """The transpose of a tensor with these labels. Axes that share a label stay together."""
    return tuple(sorted(range(len(labels)), key=lambda axis: order.index(labels[axis])))


Rule = Callable[[ir.Node, Permutation], Freedom | None]
RULES: dict[str, Rule] = {}


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    """The function gets the node, and one label for each axis of its first input."""

    def register(function: Rule) -> Rule:
        for op in ops:
            if RULES.setdefault(op, function) is not function:
                raise ValueError(f"{op} already has a layout rule")
        return function

    return register


def freedom_of(node: ir.Node) -> Freedom | None:
    rule = RULES.get(op_of(node) or "")
    if rule is None or any(dims(v) is None for v in (*node.inputs, *node.outputs) if v is not None):
        return None
    return rule(node, identity(_rank(first(node))))


def _shape(value: ir.Value | None) -> Dims:
    return dims(value) or ()


def _rank(value: ir.Value | None) -> int:
    return len(_shape(value))


def _setting(node: ir.Node, position: int, rank: int) -> list[int] | None:
    """Axes that are given as a constant input, counted from the front."""
    axes = contents(operand(node, position))
    return None if axes is None else [axis % rank for axis in axes.ravel().tolist()]


def _moves_axes(
    node: ir.Node, position: int, axes: Sequence[int]
) -> Callable[[Editor, Permutation], None]:
    return lambda edit, order: edit.set_input(
        node, position, list(map(order.index, axes)), np.int64
    )


@_rule(*ELEMENTWISE)
def _elementwise(node: ir.Node, _: Permutation) -> Freedom:
    axes = identity(_rank(node.outputs[0]))
    varying = [(i, value) for i, value in enumerate(node.inputs) if set(_shape(value)) - {1}]
    inputs = {i: axes[-_rank(value) :] for i, value in varying}
    return Freedom(inputs, [axes], broadcasts=True)


@_rule(
    "ArgMax",
    "ArgMin",
    "Concat",
    "GatherElements",
    "Hardmax",
    "LogSoftmax",
    "LpNormalization",
    "Softmax",
    "Split",
    "TopK",
)
def _along_an_axis(node: ir.Node, axes: Permutation) -> Freedom:
    starts_at_front = node.op_type in ("ArgMax", "ArgMin", "GatherElements", "Split")
    axis = attribute(node, "axis", 0 if starts_at_front else -1) % len(axes)
    kept = axes if attribute(node, "keepdims", 1) else axes[:axis] + axes[axis + 1 :]
    count = len(node.inputs) if node.op_type in ("Concat", "GatherElements") else 1
    return Freedom(
        dict.fromkeys(range(count), axes),
        [kept] * len(node.outputs),
        lambda edit, order: set_attribute(node, "axis", order.index(axis)),
    )


@_rule(*REDUCTIONS)
def _reduction(node: ir.Node, axes: Permutation) -> Freedom | None:
    reduced = _setting(node, 1, len(axes))
    if not reduced:
        everything = operand(node, 1) is None and not attribute(node, "noop_with_empty_axes")
        return Freedom({0: axes}, []) if everything else None
    kept = [axis for axis in axes if attribute(node, "keepdims", 1) or axis not in reduced]
    return Freedom({0: axes}, [kept], _moves_axes(node, 1, reduced))


@_rule("Slice")
def _slice(node: ir.Node, axes: Permutation) -> Freedom | None:
    count = _shape(node.inputs[1])[0]
    leading = operand(node, 3) is None and isinstance(count, int)
    sliced = axes[: int(count or 0)] if leading else _setting(node, 3, len(axes))
    return None if sliced is None else Freedom({0: axes}, [axes], _moves_axes(node, 3, sliced))


@_rule("Pad", "Tile")
def _by_axis_counts(node: ir.Node, axes: Permutation) -> Freedom | None:
    if (counts := contents(node.inputs[1])) is None or operand(node, 3) is not None or not axes:
        return None
    rows = counts.reshape(-1, len(axes))
    return Freedom(
        {0: axes}, [axes], lambda edit, order: edit.set_input(node, 1, rows[:, order].ravel())
    )


@_rule("Gather")
def _gather(node: ir.Node, axes: Permutation) -> Freedom | None:
    axis, picks = attribute(node, "axis", 0) % len(axes), _rank(node.inputs[1])
    if is_constant(first(node)):
        return None
    return Freedom(
        {0: axes},
        [axes[:axis] + (axis,) * picks + axes[axis + 1 :]],
        lambda edit, order: set_attribute(node, "axis", order.index(axis)),
    )


@_rule("Shape")
def _shape_of(node: ir.Node, axes: Permutation) -> Freedom:
    wanted = axes[attribute(node, "start", 0) : attribute(node, "end")]

    def rewrite(edit: Editor, order: Permutation) -> None:
        old = node.outputs[0]
        whole = edit.add("Shape", [first(node)], before=node, like=old, shape=(len(axes),))
        places = edit.constant(list(map(order.index, wanted)), f"{node.name}/axes", np.int64)
        edit.replace(old, edit.add("Gather", [whole, places], before=node, like=old))

    return Freedom({0: axes}, [], rewrite)


@_rule("Squeeze")
def _squeeze(node: ir.Node, axes: Permutation) -> Freedom | None:
    if (dropped := _setting(node, 1, len(axes))) is None:
        return None
    return Freedom(
        {0: axes}, [[a for a in axes if a not in dropped]], _moves_axes(node, 1, dropped)
    )


@_rule("Unsqueeze")
def _unsqueeze(node: ir.Node, _: Permutation) -> Freedom | None:
    axes = identity(_rank(node.outputs[0]))
    if (added := _setting(node, 1, len(axes))) is None:
        return None
    return Freedom({0: [a for a in axes if a not in added]}, [axes], _moves_axes(node, 1, added))


@_rule("LayerNormalization")
def _layer_norm(node: ir.Node, axes: Permutation) -> Freedom | None:
    start = attribute(node, "axis", -1) % len(axes)
    if any(_rank(value) > len(axes) - start for value in node.inputs[1:]):
        return None
    return Freedom(
        {0: axes}, [axes] * len(node.outputs), allows=lambda order: order[start:] == axes[start:]
    )


@_rule("MatMul")
def _matmul(node: ir.Node, axes: Permutation) -> Freedom | None:
    if _rank(node.inputs[1]) != 2:
        return None
    return Freedom({0: axes}, [axes], allows=lambda order: order[-1] == axes[-1])


@_rule("Gemm")
def _gemm(node: ir.Node, _: Permutation) -> Freedom:
    def rewrite(edit: Editor, order: Permutation) -> None:
        for flag, (row, column) in (("transA", (0, 1)), ("transB", (2, 3))):
            swapped = order.index(row) > order.index(column)
            set_attribute(node, flag, attribute(node, flag, 0) ^ swapped)

    return Freedom({0: (0, 1), 1: (2, 3)}, [], rewrite)


@_rule("Flatten", "Reshape")
def _reshape(node: ir.Node, axes: Permutation) -> Freedom | None:
    before, after = _shape(first(node)), _shape(node.outputs[0])
    if node.op_type == "Reshape" and not is_constant(node.inputs[1]):
        return None
    if dense := _flattening_into_dense_layers(node, axes):
        return dense
    if (groups := _groups(before, after)) is None:
        return None

    def codes(order: Permutation) -> list[int] | None:
        source, target = (
            apply(arrangement(g, order), s) for g, s in zip(groups, (before, after), strict=True)
        )
        return reshape_codes(source, target)

    def rewrite(edit: Editor, order: Permutation) -> None:
        node.op_type = "Reshape"
        node.attributes.clear()
        edit.set_input(node, 1, codes(order) or [], np.int64)

    return Freedom({0: groups[0]}, [groups[1]], rewrite, lambda order: codes(order) is not None)


def _groups(before: Dims, after: Dims) -> tuple[list[int], list[int]] | None:
    """Labels for both shapes, shared by the runs of axes that hold the same elements."""
    labels: tuple[list[int], list[int]] = ([], [])
    count = 0
    while len(labels[0]) < len(before) or len(labels[1]) < len(after):
        rests = before[len(labels[0]) :], after[len(labels[1]) :]
        if not rests[0] or not rests[1] or (rests[0][0] == 1) != (rests[1][0] == 1):
            side = 0 if rests[0][:1] == (1,) else 1
            if rests[side][:1] != (1,):
                return None
            lengths = (1 - side, side)
        else:
            lengths = _equal_runs(*rests)
        for side, length in enumerate(lengths):
            labels[side].extend([count] * length)
        count += 1
    return labels


def _equal_runs(a: Dims, b: Dims) -> tuple[int, int]:
    """The shortest leading runs with as many elements; everything, if free axes hide that."""
    if a[0] == b[0] and a[0] is not None:
        return 1, 1
    runs = ((i, j) for i in range(1, len(a) + 1) for j in range(1, len(b) + 1))
    for i, j in runs:
        if (size := _fixed_size(a[:i])) and size == _fixed_size(b[:j]):
            return i, j
    return len(a), len(b)


def _fixed_size(shape: Dims) -> int | None:
    numbers = [dim for dim in shape if isinstance(dim, int)]
    return math.prod(numbers) if len(numbers) == len(shape) else None


def _flattening_into_dense_layers(node: ir.Node, axes: Permutation) -> Freedom | None:
    """Any order of the features will do, if the weights that read them are reordered to match."""
    before, result = _shape(first(node)), node.outputs[0]
    features = _fixed_size(before[1:])
    if len(axes) < 3 or not features or _shape(result)[1:] != (features,):
        return None
    for reader, position in result.uses():
        is_dense = op_of(reader) in ("Gemm", "MatMul") and not attribute(reader, "transA")
        if not (
            is_dense
            and position == 0
            and is_constant(reader.inputs[1])
            and _rank(reader.inputs[1]) == 2
        ):
            return None

    def rewrite(edit: Editor, order: Permutation) -> None:
        numbered = np.arange(features).reshape([1, *(int(dim or 0) for dim in before[1:])])
        result.meta.pop("layers", None)
        result.name = edit.unique(f"{result.name}/reordered")
        node.op_type = "Reshape"
        node.attributes.clear()
        edit.set_input(node, 1, [0, features], np.int64)
        for reader in result.consumers():
            weight = np.asarray(contents(reader.inputs[1]))
            edit.set_input(
                reader,
                1,
                weight.take(numbered.transpose(order).ravel(), attribute(reader, "transB", 0)),
            )

    return Freedom({0: axes}, [], rewrite, lambda order: order[0] == 0)
