"""The passes over the ONNX graph, in the order in which they run."""

from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from symserve.converter.passes.channels_last import make_ends_channels_last
from symserve.converter.passes.editor import Editor
from symserve.converter.passes.ends import shield_outputs, unshield_outputs
from symserve.converter.passes.fold_affine import fold_into_earlier_layer, fold_into_later_layer
from symserve.converter.passes.fold_constants import fold_constants
from symserve.converter.passes.fold_pad import fold_pad
from symserve.converter.passes.fuse_activations import fuse_activations
from symserve.converter.passes.fuse_clamps import fuse_clamps
from symserve.converter.passes.fuse_layer_norm import fuse_layer_norm
from symserve.converter.passes.layout import optimize_layout
from symserve.converter.passes.merge_repeats import merge_repeats
from symserve.converter.passes.remove_no_ops import remove_no_ops
from symserve.converter.passes.tune_for_cpu import (
    batch_norm_as_convolution,
    keep_layer_norm_apart,
    stream_dense_weights,
    unfold_prelu,
)
from symserve.errors import ConversionError

#: `auto` moves transposes to where they cost least. `NHWC` also makes the ends channels-last.
Layout = Literal["auto", "NHWC", "off"]


class Pass(NamedTuple):
    #: What its count of changes counts.
    outcome: str
    run: Callable[[Editor], int]


def remove_dead_nodes(edit: Editor) -> int:
    before = edit.graph.num_nodes()
    RemoveUnusedNodesPass()(edit.model)
    return before - edit.graph.num_nodes()


DEAD_NODES = Pass("dead nodes removed", remove_dead_nodes)
CONSTANTS = Pass("constants folded", fold_constants)
NO_OPS = Pass("idle nodes removed", remove_no_ops)
LAYOUT = Pass("transposes removed", optimize_layout)
PIPELINE = (
    # First, because a value with a second reader, even a dead one, cannot be folded.
    DEAD_NODES,
    CONSTANTS,
    NO_OPS,
    Pass("repeated nodes merged", merge_repeats),
    # Before the layout pass, which could move a transpose into the middle of a pattern.
    Pass("layer norms fused", fuse_layer_norm),
    Pass("activations fused", fuse_activations),
    Pass("activations fused", fuse_clamps),
    LAYOUT,
    # With the transposes gone, reshapes meet each other, and pads and scales meet their layers.
    NO_OPS,
    Pass("pads folded", fold_pad),
    Pass("scales and shifts folded", fold_into_earlier_layer),
    # After the pads, which decide whether a shift can be folded into the next layer.
    Pass("scales and shifts folded", fold_into_later_layer),
    DEAD_NODES,
)
#: By precision. They run after all the others, which would undo them.
_TUNING = {
    "float32": (unfold_prelu, stream_dense_weights, keep_layer_norm_apart),
    "int8": (batch_norm_as_convolution, keep_layer_norm_apart),
}


def tuning(precision: str) -> tuple[Pass, ...]:
    return tuple(Pass("layers tuned for the CPU", step) for step in _TUNING.get(precision, ()))


def optimize(
    model: ir.Model, layout: Layout = "auto", passes: tuple[Pass, ...] = PIPELINE
) -> list[str]:
    """Run the passes in place, and say what they did."""
    edit = Editor(model)
    shield_outputs(edit)
    turned = make_ends_channels_last(edit) if layout == "NHWC" else []
    changes = Counter[str]()
    for step in passes:
        try:
            changes[step.outcome] += 0 if step is LAYOUT and layout == "off" else step.run(edit)
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            raise ConversionError(
                f"the pass {step.run.__name__} failed ({error!r}); --no-optimize skips it"
            ) from error
    unshield_outputs(edit)
    done = ", ".join(f"{outcome}: {count:,}" for outcome, count in changes.items() if count > 0)
    return [f"channels last: {', '.join(turned)}"] * bool(turned) + [done] * bool(done)
