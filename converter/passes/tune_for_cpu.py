"""Steer around the slow spots of onnxruntime's CPU kernels. Each rewrite is exact.

They make the graph longer, and may slow other engines, so they can be left out as a group.
"""

import numpy as np
import onnx_ir as ir

from symserve.arrays import Array
from symserve.converter.passes.editor import Editor, contents, dims, feeder, first, op_of
from symserve.converter.passes.fold_affine import as_affine
from symserve.converter.passes.layout import TO_CHANNELS_LAST, transposed
from symserve.converter.passes.permutation import reverse

#: onnxruntime's fast convolutions work on blocks of up to this many channels.
_BLOCK = 16
_MIN_PRELU_CHANNELS = 8
#: A smaller weight stays in the cache, where MatMul is as fast.
_MIN_STREAMED_ELEMENTS = 1 << 18


def depthwise(edit: Editor, x: ir.Value, scale: Array, shift: Array | None = None) -> ir.Value:
    """A scale and a shift by channel, as a convolution of a 4-D tensor."""
    parameters = [scale.reshape(-1, 1, 1, 1), *([] if shift is None else [shift])]
    constants = [edit.constant(array, f"{x.name}/by_channel", np.float32) for array in parameters]
    return edit.add("Conv", [x, *constants], like=x, group=scale.size, kernel_shape=[1, 1])


def unfold_prelu(edit: Editor) -> int:
    """PRelu(x, a) becomes Relu(x) + Conv(Relu(Conv(x, -1)), -a).

    PRelu branches on every element, and forces its neighbours out of their blocked layout.
    """
    changes = 0
    for node in edit.nodes("PRelu"):
        x, slope, result = first(node), contents(node.inputs[1]), node.outputs[0]
        shape = dims(x) or ()
        if len(shape) != 4 or slope is None or slope.dtype != np.float32:
            continue
        if slope.shape[-3:] == (shape[1], 1, 1) and shape[1] == slope.size >= _MIN_PRELU_CHANNELS:
            below = edit.add("Relu", [depthwise(edit, x, -np.ones(slope.size))], like=x)
            parts = [depthwise(edit, below, -slope), edit.add("Relu", [x], like=x)]
            edit.replace(result, edit.add("Add", parts, before=node, like=result))
            changes += 1
    return changes


def batch_norm_as_convolution(edit: Editor) -> int:
    """For int8: a BatchNormalization has no quantized kernel, and a convolution has."""
    changes = 0
    for node in edit.nodes("BatchNormalization"):
        result, affine = node.outputs[0], as_affine(node)
        if affine and len(dims(result) or ()) == 4 and result.dtype == ir.DataType.FLOAT:
            edit.replace(result, depthwise(edit, affine.source, affine.scale, affine.shift))
            changes += 1
    return changes


def stream_dense_weights(edit: Editor) -> int:
    """A MatMul of tokens with a large weight becomes a 1x1 convolution over those tokens.

    MatMul waits for each block of the weight and then computes; the convolution does both at once.
    onnxruntime merges the transposes into the reordering that it does anyway.
    """
    if list(edit.nodes("Compress", "NonMaxSuppression", "NonZero")):
        return 0  # they may leave no tokens, and a convolution refuses an empty image
    changes = 0
    for node in edit.nodes("MatMul"):
        x, weight, result = first(node), contents(node.inputs[1]), node.outputs[0]
        shape = dims(x) or ()
        if len(shape) != 3 or weight is None or weight.ndim != 2 or weight.dtype != np.float32:
            continue
        shared = node.inputs[1] is None or len(node.inputs[1].uses()) > 1
        if shared or weight.size < _MIN_STREAMED_ELEMENTS or any(n % _BLOCK for n in weight.shape):
            continue
        parameters = [edit.constant(weight.T[:, :, None, None], f"{node.name}/weight")]
        if feeder(result, "MatMul") and op_of(add := result.consumers()[0]) == "Add":
            bias = contents(add.inputs[first(add) is result])
            if (
                bias is not None
                and bias.ndim <= 3
                and (bias.size,) == bias.shape[-1:] == weight.shape[1:]
            ):
                parameters.append(edit.constant(bias.ravel(), f"{node.name}/bias"))
                result = add.outputs[0]
        front = edit.constant([0], f"{node.name}/axes", np.int64)
        image = edit.add("Unsqueeze", [x, front], before=node, like=x, shape=(1, *shape))
        image = transposed(edit, image, reverse(TO_CHANNELS_LAST))
        sizes = (1, weight.shape[1], *shape[:2])
        image = edit.add("Conv", [image, *parameters], like=x, shape=sizes, kernel_shape=[1, 1])
        image = transposed(edit, image, TO_CHANNELS_LAST)
        edit.replace(result, edit.add("Squeeze", [image, front], like=result))
        changes += 1
    return changes


def keep_layer_norm_apart(edit: Editor) -> int:
    """The Add before a LayerNormalization becomes a Sum.

    onnxruntime would fuse the two into SkipLayerNormalization, which takes eight times as long.
    """
    sums = [first(norm).producer() for norm in edit.nodes("LayerNormalization")]
    adds = {n for n in sums if n and op_of(n) == "Add" and n.outputs[0].dtype == ir.DataType.FLOAT}
    for node in adds:
        node.op_type = "Sum"
    return len(adds)
