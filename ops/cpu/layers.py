"""Read ONNX nodes as the layers that our kernels compute. This does not load LLVM."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from symserve.arrays import Array
from symserve.ops.graph import Node, Value
from symserve.ops.standard import names

#: A tensor, or a way to compute a constant, which waits until a group is compiled.
Operand = Value | Callable[[], Array]

_AS_THEY_ARE = {
    **dict.fromkeys(names("Abs Neg Relu Sigmoid Sqrt Tanh"), 1),
    **dict.fromkeys(names("Add Div Max Min Mul PRelu Sub Sum"), 2),
}
_POOLS = names("AveragePool GlobalAveragePool GlobalMaxPool MaxPool")
_LARGEST = float(np.finfo(np.float32).max)


class Elementwise(NamedTuple):
    #: One of `formulas.OPERATIONS`.
    operation: str
    operands: list[Operand]


def result_of(node: Node) -> Value | None:
    """The float32 tensor that a standard node makes, if that is all that it makes."""
    result, *others = node.outputs or [None]
    is_plain = result and not any(others) and not node.domain and result.dtype == np.float32
    return result if is_plain else None


def as_elementwise(node: Node) -> Elementwise | None:
    op, given = node.op_type, [value for value in node.inputs if value]
    if op in _AS_THEY_ARE:
        # Before version 7, broadcasting had other rules.
        if len(given) == _AS_THEY_ARE[op] and (len(given) == 1 or node.since_version >= 7):
            return Elementwise("Add" if op == "Sum" else op, [*given]) if result_of(node) else None
    elif op in _READERS and result_of(node) and all(value.is_constant for value in given[1:]):
        return _READERS[op](node, given[0])
    return None


def channels_of(value: Value | None) -> int | None:
    """If it is known to be a batch of images."""
    shape = (value and value.shape) or ()
    return shape[1] if len(shape) == 4 and isinstance(shape[1], int) and shape[1] else None


def fits_a_region(node: Node) -> bool:
    """Whether it maps images to images, in a way that we can compute channels-last."""
    op = node.op_type
    if not (op in _AS_THEY_ARE or op in _READERS or op in _POOLS or op == "Concat"):
        return False
    channels, given = channels_of(result_of(node)), [value for value in node.inputs if value]
    if not channels:
        return False
    if layer := as_elementwise(node):
        values = [operand for operand in layer.operands if isinstance(operand, Value)]
        return not all(value.is_constant for value in values) and all(
            _is_by_channel(value) if value.is_constant else channels_of(value) == channels
            for value in values
        )
    images = given if op == "Concat" else given[:1]
    if any(image.is_constant or not channels_of(image) for image in images):
        return False
    attributes = node.attributes
    if op == "Concat":
        return attributes["axis"] in (1, -3)
    if op == "Conv":
        return _is_dense(node, *given)
    return op in _POOLS and (
        attributes.get("auto_pad", "NOTSET") in ("NOTSET", *["VALID"] * ("pads" not in attributes))
        and set(attributes.get("dilations", [1])) == {1}
        and not (attributes.get("ceil_mode") and attributes.get("count_include_pad"))
        and max(attributes.get("pads", [0])) < min(attributes.get("kernel_shape", [1]))
    )


def suits_winograd(weights: Array) -> bool:
    """Whether they look trained, so that their sums are rounded by any method.

    Masks, blurs, edge filters and binary networks give exact zeros or signs if computed directly,
    and what follows may rely on that. It takes several filters to notice a result being drowned.
    """
    sample = weights.ravel()[:: weights.size // 1024 | 1]
    return bool(
        len(weights) >= 8
        and sample.min() < 0 < sample.max()
        and 4 * np.count_nonzero(sample) > sample.size
        and len(set(np.abs(sample).tolist())) > 16
    )


def _is_dense(node: Node, image: Value, weights: Value, bias: Value | None = None) -> bool:
    """What is malformed is left for onnxruntime to refuse."""
    attributes, shape = node.attributes, weights.shape or ()
    taps = min((n for n in shape[2:] if isinstance(n, int)), default=0)
    same = (
        attributes["auto_pad"] == "SAME_UPPER"
        and set(attributes.get("dilations", [1])) == {1}
        # With longer strides, onnxruntime pads by a negative amount.
        and max(attributes.get("strides", [1])) <= taps + 1
    )
    return (
        weights.is_constant
        and attributes["group"] == 1
        and shape[:2] == (channels_of(node.outputs[0]), channels_of(image))
        and len(shape) == 4
        and 0 not in shape
        and attributes.get("kernel_shape", shape[2:]) == shape[2:]
        and (bias is None or (bias.is_constant and bias.shape == shape[:1]))
        and min(attributes.get("pads", [0])) >= 0
        and (attributes["auto_pad"] == "NOTSET" or "pads" not in attributes)
        and (attributes["auto_pad"] in ("NOTSET", "VALID") or same)
    )


def _is_by_channel(constant: Value) -> bool:
    shape = constant.peek().shape
    return math.prod(shape) == (shape[-3] if len(shape) > 2 else 1)


def _number(value: float) -> Operand:
    return lambda: np.array(value, np.float32)


def _clip(node: Node, x: Value) -> Elementwise | None:
    if node.since_version < 11:
        return None
    _, low, high = [*node.inputs, None, None][:3]
    if any(limit and limit.peek().size != 1 for limit in (low, high)):
        return None
    limits = [(low, -_LARGEST), (high, _LARGEST)]
    return Elementwise("Clip", [x, *(_number(v.peek().item() if v else no) for v, no in limits)])


def _batch_norm(node: Node, x: Value) -> Elementwise | None:
    parameters = [value for value in node.inputs[1:] if value]
    if node.attributes.get("training_mode") or any(
        p.shape != (channels_of(x),) for p in parameters
    ):
        return None
    gain, shift, mean, variance = (p.peek().astype(float)[:, None, None] for p in parameters)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.attributes["epsilon"])
        offset = shift - mean * scale
    return Elementwise("Affine", [x, lambda: scale, lambda: offset])


def _scaling_convolution(node: Node, x: Value) -> Elementwise | None:
    """Depthwise and 1x1: how the converter writes PRelu and BatchNorm for onnxruntime's sake."""
    channels, attributes = channels_of(x), node.attributes
    parameters = [value for value in node.inputs[1:] if value]
    if (
        attributes["group"] != channels
        or [p.shape for p in parameters] != [(channels, 1, 1, 1), (channels,)][: len(parameters)]
        or set(attributes.get("strides", [1])) != {1}
        or any(attributes.get("pads", []))
    ):
        return None
    constants: list[Operand] = [lambda p=p: p.peek().reshape(-1, 1, 1) for p in parameters]  # type: ignore[misc]
    return Elementwise("Affine" if len(constants) == 2 else "Mul", [x, *constants])


_READERS: dict[str, Callable[[Node, Value], Elementwise | None]] = {
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Conv": _scaling_convolution,
    "HardSigmoid": lambda node, x: Elementwise(
        "HardSigmoid", [x, *(_number(node.attributes[name]) for name in ("alpha", "beta"))]
    ),
    "LeakyRelu": lambda node, x: Elementwise("PRelu", [x, _number(node.attributes["alpha"])]),
}
