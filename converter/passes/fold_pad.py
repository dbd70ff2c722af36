"""Let a convolution do its own padding with zeros.

x -> Pad(0) -> Conv -> y      becomes      x -> Conv(pads) -> y
"""

import numpy as np
import onnx_ir as ir

from symserve.converter.passes.editor import (
    Editor,
    attribute,
    contents,
    dims,
    first,
    op_of,
    operand,
    scalar,
    set_attribute,
)


def fold_pad(edit: Editor) -> int:
    changes = 0
    for conv in edit.nodes("Conv"):
        pad = first(conv).producer()
        widths = _zero_padding(pad) if pad is not None and op_of(pad) == "Pad" else None
        if pad is None or widths is None or "SAME" in attribute(conv, "auto_pad", ""):
            continue
        conv.attributes.pop("auto_pad", None)
        set_attribute(conv, "pads", np.add(attribute(conv, "pads", 0), widths).tolist())
        edit.set_input(conv, 0, first(pad))
        changes += 1
    return changes


def _zero_padding(pad: ir.Node) -> list[int] | None:
    """The widths before and then after the spatial axes, if zeros there are all that it adds."""
    widths, fill, axes = contents(pad.inputs[1]), operand(pad, 2), operand(pad, 3)
    if widths is None or axes is not None or dims(first(pad)) is None:
        return None
    if attribute(pad, "mode", "constant") != "constant" or (fill is not None and scalar(fill) != 0):
        return None
    sides = widths.reshape(2, -1)
    return None if sides[:, :2].any() or (sides < 0).any() else list(sides[:, 2:].ravel())
