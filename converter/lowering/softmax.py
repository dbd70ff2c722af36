"""The softmax family."""

import math
from typing import Literal

from symserve.converter.attributes import BOOL, INT64, DType
from symserve.converter.builder import Builder
from symserve.converter.lowering.normalization import along
from symserve.converter.registry import lowering
from symserve.converter.symbol import Node
from symserve.converter.value import Value
from symserve.errors import ConversionError


@lowering("softmax", "_npx_softmax", "log_softmax", "_npx_log_softmax", "softmin")
def softmax(
    g: Builder,
    data: Value,
    length: Value | None = None,
    *,
    node: Node,
    axis: int = -1,
    temperature: float | None = None,
    dtype: DType | None = None,
    use_length: bool | None = False,
) -> Value:
    axis = data.axis(axis)
    if dtype is not None and (dtype.itemsize > data.dtype.itemsize or data.dtype.kind != "f"):
        data = data.astype(dtype)
    scores = _tempered(-data if node.op == "softmin" else data, temperature)
    normalize = g.LogSoftmax if "log" in node.op else g.Softmax
    if not use_length:
        result = normalize(scores, axis=axis)
    elif length is None:
        raise ConversionError("use_length needs a second input, length")
    else:
        rows = [1 if i == axis else size for i, size in enumerate(data.shape)]
        positions = along(g.arange(data.shape[axis]), axis, data.rank)
        valid = positions < length.astype(INT64).reshape(*rows)
        result = g.Where(valid, normalize(g.Where(valid, scores, -math.inf), axis=axis), 0)
    return result if dtype is None else result.astype(dtype)


@lowering(
    "masked_softmax",
    "_npx_masked_softmax",
    "masked_log_softmax",
    "_npx_masked_log_softmax",
    ignore={"normalize"},  # whether to subtract the maximum first
)
def masked_softmax(
    g: Builder,
    data: Value,
    mask: Value,
    *,
    node: Node,
    axis: int = -1,
    temperature: float | None = None,
) -> Value:
    valid = mask.astype(BOOL)
    scores = g.Where(valid, _tempered(data, temperature), -math.inf)
    if "log" in node.op:
        return g.Where(valid, g.LogSoftmax(scores, axis=axis), -math.inf)
    return g.Where(valid, g.Softmax(scores, axis=axis), 0)


@lowering("SoftmaxActivation")
def softmax_activation(
    g: Builder, data: Value, *, mode: Literal["instance", "channel"] = "instance"
) -> Value:
    return g.Softmax(data, axis=data.axis(1 if mode == "channel" else -1))


def _tempered(scores: Value, temperature: float | None) -> Value:
    return scores if temperature in (None, 1) else scores / float(temperature or 0)
