"""Make the model take and return its images with the channels last."""

import onnx_ir as ir

from symserve.converter.passes.editor import Editor, dims, first, op_of
from symserve.converter.passes.layout import TO_CHANNELS_LAST, restore_for_readers, transposed
from symserve.converter.passes.layout_search import Network, Port, Tensor
from symserve.converter.passes.permutation import apply
from symserve.errors import ConversionError
from symserve.ops.standard import SPATIAL


def make_ends_channels_last(edit: Editor) -> list[str]:
    """Returns the inputs and outputs that changed. The layout pass then moves their transposes."""
    network = Network(edit.graph)
    channels = _channel_axes(network)
    changed, already = [], False
    for value in (*edit.graph.inputs, *edit.graph.outputs):
        shield = value.producer()
        inner = value if shield is None else first(shield)
        tensor, layout = network.view(inner) or (None, ())
        if (
            tensor not in channels
            or len(layout) != 4
            or (shield is None and value.is_graph_output())
        ):
            continue
        already |= layout[3] == channels[tensor]
        if layout[1] == channels[tensor]:
            value.shape = ir.Shape(apply(TO_CHANNELS_LAST, dims(inner) or ()))
            if shield is not None:
                shield.replace_input_with(0, transposed(edit, inner, TO_CHANNELS_LAST))
            else:
                edit.inherit_layers(restore_for_readers(edit, value), value)
            value.meta["transposed"] = TO_CHANNELS_LAST
            changed.append(value.name or "")
    if not changed and not already:
        raise ConversionError("no input or output is an image of four axes, to be made NHWC")
    return changed


def _channel_axes(network: Network) -> dict[Tensor, int]:
    """Spread outwards from the convolutions, through every node whose axes can be followed."""
    pending: list[tuple[Port, int]] = [
        (port, 1)
        for member in network.members
        if op_of(member.node) in (*SPATIAL, "DeformConv", "GridSample", "Resize")
        for port in member.ports
        if port.position in (None, 0) and len(port.original) == 4
    ]
    channels: dict[Tensor, int] = {}
    for port, axis in pending:
        if port.tensor in channels:
            continue
        channels[port.tensor] = port.original[axis]
        for near in port.tensor.ports:
            if near.member and near.labels:
                label = near.labels[near.original.index(channels[port.tensor])]
                far = (p for p in near.member.ports if p.labels and p.labels.count(label) == 1)
                pending += ((p, (p.labels or ()).index(label)) for p in far)
    return channels
