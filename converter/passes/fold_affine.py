"""Fold a scale and shift by channel, as BatchNormalization is, into a neighbouring layer's weights.

    Conv(W, b) -> * s + t      becomes      Conv(W * s, b * s + t)
    * s + t -> Conv(W, b)      becomes      Conv(W * s, b + W . t)

The second holds for a shift only if the layer adds no padding: its zeros are not shifted.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symserve.arrays import Array
from symserve.converter.passes.editor import (
    Editor,
    attribute,
    contents,
    dims,
    feeder,
    first,
    is_constant,
    op_of,
    operand,
)

_AFFINE = ("Add", "BatchNormalization", "Div", "Mul", "Sub")
_LAYERS = ("Conv", "ConvTranspose", "Gemm")
#: A shift this many times the scale cancels against the data, and folding would lose those digits.
_MAX_SHIFT = 1000


class _Affine(NamedTuple):
    source: ir.Value
    #: In float64, with one entry a channel or one for all.
    scale: Array
    shift: Array


def fold_into_earlier_layer(edit: Editor) -> int:
    changes = 0
    for node in edit.nodes(*_AFFINE):
        affine = as_affine(node)
        layer = feeder(affine.source, *_LAYERS) if affine else None
        if affine and layer and (parameters := _parameters(layer)):
            weight, bias = parameters
            if affine.scale.size in (1, len(bias)) and affine.shift.size in (1, len(bias)):
                scaled = _scaled(layer, weight, affine.scale, outputs=True)
                if _store(edit, layer, scaled, bias * affine.scale + affine.shift):
                    edit.absorb(layer, node)
                    changes += 1
    return changes


def fold_into_later_layer(edit: Editor) -> int:
    changes = 0
    for layer in edit.nodes("Conv", "Gemm"):
        while (node := feeder(first(layer), *_AFFINE)) and (affine := as_affine(node)):
            if not _fold_forward(edit, layer, affine):
                break
            edit.set_input(layer, 0, affine.source)
            changes += 1
    return changes


def _fold_forward(edit: Editor, layer: ir.Node, affine: _Affine) -> bool:
    padded = any(attribute(layer, "pads", ())) or "SAME" in attribute(layer, "auto_pad", "")
    if (padded and affine.shift.any()) or attribute(layer, "transA"):
        return False
    cancels = (np.abs(affine.shift) > _MAX_SHIFT * np.abs(affine.scale)).any()
    if cancels or (parameters := _parameters(layer)) is None or parameters[0].itemsize < 4:
        return False
    weight, bias = parameters
    if affine.shift.any():
        shifted = _scaled(layer, weight, affine.shift, outputs=False)
        by_output = shifted.T if _is_dense_by_columns(layer) else shifted
        bias = bias + by_output.reshape(len(bias), -1).sum(1, dtype=float)
    return _store(edit, layer, _scaled(layer, weight, affine.scale, outputs=False), bias)


def as_affine(node: ir.Node) -> _Affine | None:
    """The node as a scale and a shift along axis 1, if it is one."""
    with np.errstate(all="ignore"):
        if node.op_type == "BatchNormalization":
            arrays = [a.astype(float) for a in map(contents, node.inputs[1:]) if a is not None]
            if len(arrays) < 4 or attribute(node, "training_mode") or len(node.outputs) > 1:
                return None
            gamma, beta, mean, variance = arrays
            scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
            return _Affine(first(node), scale, beta - mean * scale)
        constant_first = is_constant(node.inputs[0])
        source = node.inputs[constant_first]
        vector = _by_channel(contents(node.inputs[not constant_first]), source)
        if source is None or vector is None or (constant_first and node.op_type == "Div"):
            return None
        sign = -1 if node.op_type == "Sub" else 1
        if node.op_type in ("Add", "Sub"):
            scale, shift = (
                (np.array([sign]), vector) if constant_first else (np.ones(1), sign * vector)
            )
            return _Affine(source, scale, shift)
        return _Affine(source, vector if node.op_type == "Mul" else 1 / vector, np.zeros(1))


def _by_channel(array: Array | None, source: ir.Value | None) -> Array | None:
    shape = dims(source)
    if array is None or shape is None or len(shape) < max(array.ndim, 2):
        return None
    aligned = (1,) * (len(shape) - array.ndim) + array.shape
    fits = array.size == 1 or array.size == aligned[1] == shape[1]
    return array.ravel().astype(float) if fits else None


def _is_dense_by_columns(layer: ir.Node) -> bool:
    return layer.op_type == "Gemm" and not attribute(layer, "transB")


def _parameters(layer: ir.Node) -> tuple[Array, Array] | None:
    """The weight, and the bias in float64 with one entry an output channel."""
    weight, bias = contents(layer.inputs[1]), operand(layer, 2)
    if weight is None or weight.dtype.kind != "f" or not (bias is None or is_constant(bias)):
        return None
    if attribute(layer, "alpha", 1) != 1 or attribute(layer, "beta", 1) != 1:
        return None
    # An unrolled network would get a copy of its weights for every step.
    if layer.inputs[1] is None or len(layer.inputs[1].uses()) > 1:
        return None
    if op_of(layer) == "ConvTranspose":
        outputs = weight.shape[1] * attribute(layer, "group", 1)
    else:
        outputs = weight.shape[_is_dense_by_columns(layer)]
    values = np.zeros(1) if (stored := contents(bias)) is None else stored.astype(float)
    if values.size not in (1, outputs) or values.shape[-1:] not in ((), (values.size,)):
        return None
    return weight, np.broadcast_to(values.ravel(), outputs)


def _scaled(layer: ir.Node, weight: Array, factors: Array, *, outputs: bool) -> Array:
    """The weight, multiplied along its output channels or its input channels."""
    if (factors == 1).all():
        return weight
    factors = factors.astype(np.result_type(weight, np.float32))
    groups = attribute(layer, "group", 1)
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    outputs_lead = not (_is_dense_by_columns(layer) or layer.op_type == "ConvTranspose")
    along = (groups, -1, 1, 1) if outputs == outputs_lead else (groups, 1, -1, 1)
    with np.errstate(all="ignore"):
        return np.reshape(
            grouped * (factors.reshape(along) if factors.size > 1 else factors), weight.shape
        )


def _store(edit: Editor, layer: ir.Node, weight: Array, bias: Array) -> bool:
    """False if the new values overflow their type."""
    old = contents(layer.inputs[1])
    assert old is not None
    with np.errstate(all="ignore"):
        weight, bias = (array.astype(old.dtype, copy=False) for array in (weight, bias))
    if not (np.isfinite(bias).all() and np.isfinite(weight).all()):
        return False
    if weight is not old:
        edit.set_input(layer, 1, weight)
    edit.set_input(layer, 2, bias)
    return True
