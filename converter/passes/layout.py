"""Move transposes to where they cost least, and cancel, merge or fold those that can be.

x -> T -> Conv -> T' -> Relu -> T -> Conv -> T' -> Flatten -> Gemm(W)
becomes
x -> T -> Conv -> Relu -> Conv -> Flatten -> Gemm(W reordered)
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from symserve.converter.passes.editor import Dims, Editor, contents, dims, first, reshape_codes
from symserve.converter.passes.layout_rules import arrangement
from symserve.converter.passes.layout_search import Member, Network, Port, Tensor
from symserve.converter.passes.permutation import (
    Permutation,
    apply,
    between,
    factor_common,
    is_identity,
    reverse,
)
from symserve.ops.standard import SPATIAL

#: Where onnxruntime keeps the channels-last forms of operators, for providers that have them.
CHANNELS_LAST_DOMAIN = "com.ms.internal.nhwc"
TO_CHANNELS_LAST = between("NCHW", "NHWC")

#: For each axis of a result, the axis of the source that it is, or None for a new one of size 1.
_Placement = tuple[int | None, ...]


def optimize_layout(edit: Editor, target: Literal["NCHW", "NHWC"] = "NCHW") -> int:
    """Returns how many fewer transposes there are. `target` is the layout for convolutions."""
    if target == "NHWC":
        _use_channels_last_operators(edit)
    before = sum(1 for _ in edit.nodes("Transpose"))
    if before:
        network = Network(edit.graph)
        network.improve()
        _Rewriter(edit, network).run()
    return before - sum(1 for _ in edit.nodes("Transpose"))


def transposed(edit: Editor, value: ir.Value, order: Permutation) -> ir.Value:
    shape = dims(value)
    result = None if shape is None else apply(order, shape)
    return edit.add("Transpose", [value], like=value, shape=result, perm=order)


def restore_for_readers(edit: Editor, value: ir.Value) -> ir.Value:
    """The value has become channels-last. Its readers get it with the channels first, as before."""
    readers = list(value.uses())
    restored = transposed(edit, value, reverse(TO_CHANNELS_LAST))
    for reader, position in readers:
        reader.replace_input_with(position, restored)
    return restored


def _use_channels_last_operators(edit: Editor) -> None:
    for node in edit.nodes(*SPATIAL):
        result = node.outputs[0]
        if node.graph is edit.graph and len(node.outputs) == 1 and len(dims(result) or ()) == 4:
            edit.set_input(node, 0, transposed(edit, first(node), TO_CHANNELS_LAST))
            node.domain = CHANNELS_LAST_DOMAIN
            edit.graph.opset_imports[node.domain] = edit.graph.opset_imports[""]
            edit.note_transposed(result, TO_CHANNELS_LAST)
            restore_for_readers(edit, result)


class _Rewriter:
    def __init__(self, edit: Editor, network: Network) -> None:
        self._edit, self._network = edit, network

    def run(self) -> None:
        edit, network = self._edit, self._network
        for view, (tensor, layout) in network.views.items():
            edit.inherit_layers(tensor.value, view, layout)
        for tensor in network.tensors.values():
            self._supply(tensor)
        for member in network.members:
            if member.freedom and not is_identity(member.order) and member.node.graph is not None:
                self._transpose_constants(member)
                member.freedom.rewrite(edit, member.order)
        for view in reversed(network.views):
            edit.discard_if_unused(view)

    def _supply(self, tensor: Tensor) -> None:
        """Give every reader the layout that it needs, making each layout once."""
        made, needed = factor_common([port.layout() for port in tensor.ports])
        if not is_identity(made):
            self._edit.note_transposed(tensor.value, made)
        shape = apply(made, tensor.shape)
        ready: dict[_Placement, ir.Value] = {needed[0]: tensor.value}
        for port, order in zip(tensor.ports[1:], needed[1:], strict=True):
            assert port.member is not None
            assert port.position is not None
            placement = _with_new_axes(port, order)
            if placement not in ready:
                ready[placement] = self._arrange(ready, shape, placement)
            port.member.node.replace_input_with(port.position, ready[placement])

    def _arrange(
        self, ready: dict[_Placement, ir.Value], shape: Dims, wanted: _Placement
    ) -> ir.Value:
        def in_memory(placement: _Placement) -> list[int]:
            return [axis for axis in placement if axis is not None and shape[axis] != 1]

        twin = next((have for have in ready if in_memory(have) == in_memory(wanted)), None)
        if twin is None:
            twin = order = tuple(axis for axis in wanted if axis is not None)
            ready[twin] = transposed(self._edit, next(iter(ready.values())), order)
        target = [1 if axis is None else shape[axis] for axis in wanted]
        return self._move_unit_axes(ready[twin], tuple(target))

    def _move_unit_axes(self, value: ir.Value, target: Dims) -> ir.Value:
        def step(op: str, source: ir.Value, setting: Sequence[int], shape: Dims) -> ir.Value:
            constant = self._edit.constant(setting, f"{value.name}/{op}", np.int64)
            return self._edit.add(op, [source, constant], like=value, shape=shape)

        source = dims(value) or ()
        if source == target:
            return value
        if (codes := reshape_codes(source, target)) is not None:
            return step("Reshape", value, codes, target)
        old, new = ([axis for axis, dim in enumerate(s) if dim == 1] for s in (source, target))
        bare = step("Squeeze", value, old, tuple(d for d in source if d != 1)) if old else value
        return step("Unsqueeze", bare, new, target)

    def _transpose_constants(self, member: Member) -> None:
        assert member.freedom is not None
        for position, labels in member.freedom.inputs.items():
            if (array := contents(member.node.inputs[position])) is not None:
                order = arrangement(labels, member.order)
                if member.freedom.broadcasts:
                    array, order = array[(None,) * (len(member.order) - array.ndim)], member.order
                if not is_identity(order):
                    self._edit.set_input(member.node, position, array.transpose(order))


def _with_new_axes(port: Port, order: Permutation) -> _Placement:
    """An input of lower rank needs axes of size 1 wherever the node's other labels have moved."""
    member = port.member
    if not (member and member.freedom and member.freedom.broadcasts and port.labels is not None):
        return order
    axes = iter(order)
    placement = [next(axes) if label in port.labels else None for label in member.order]
    while placement and placement[0] is None:
        placement.pop(0)
    return tuple(placement)
