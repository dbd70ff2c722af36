"""The nodes into which MXNet's oneDNN backend fuses layers, in float32 or quantized.

Most carry the layers that they replace as a subgraph. A quantized one takes the same tensors, some
of them as integers, followed by the range of each of those.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from symserve.converter.attributes import FLOAT32, DType, parse_attribute
from symserve.converter.builder import Builder
from symserve.converter.lowering.normalization import along
from symserve.converter.lowering.products import batch_dot
from symserve.converter.lowering.quantization import (
    FULL_SCALE,
    INT8,
    INT32,
    UINT8,
    Quantized,
    accumulated,
    calibration,
    from_levels,
    gain_for,
    magnitude,
    saturate,
)
from symserve.converter.lowering.quantized_layers import (
    dense_sums,
    lower_as,
    result_names,
    with_ranges,
)
from symserve.converter.registry import lowering
from symserve.converter.symbol import Node, ancestors
from symserve.converter.translate import lower_node, lower_subgraph
from symserve.converter.value import Value
from symserve.errors import ConversionError

#: These repeat what the subgraph and the types of the inputs say.
_SUMMARY = {
    *("with_bn", "with_act", "with_relu", "with_eltwise", "with_sum", "dedup_sum", "num_args"),
    *("with_postsum_act", "with_postsum_relu", "channel_wise_quantize"),
}
_LAYERS = (
    "conv",
    "fully_connected",
    "batch_dot",
    "selfatt_qk",
    "selfatt_qk_split",
    "selfatt_valatt",
)
_NEVER_NEGATIVE = {"relu", "sigmoid", "softrelu", "clip", "square", "sqrt", "exp", "abs"}
_LEAKY = {"leaky", "LeakyReLU"}
_SUMS = {"elemwise_add", "add"}


class Product(NamedTuple):
    """A quantized layer's result in real units, and the two factors that it multiplied."""

    real: Value
    a: Quantized
    b: Quantized
    unsigned: bool = False
    #: The type of the tensor that a convolution adds to its result.
    addend: DType | None = None


def _outputs(node: Node) -> Sequence[str]:
    if not parse_attribute(node.attrs.get("quantized", "0"), bool):
        return ["output"]
    names = result_names(node)
    return ["output", "output_min", "output_max"][: len(names)] if "conv" in node.op else names


@lowering(
    *(f"_sg_{library}_{layer}" for layer in _LAYERS for library in ("mkldnn", "onednn")),
    ignore=_SUMMARY,
    outputs=_outputs,
)
def fused(
    g: Builder,
    *inputs: Value,
    node: Node,
    heads: int = 1,
    transpose_a: bool = False,
    transpose_b: bool = False,
    quantized: bool = False,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
    enable_float_output: bool = False,
    enabled_float_output: Literal["float32"] | None = None,
) -> Value | Quantized:
    def in_floats(tensors: Sequence[Value]) -> Value:
        if node.subgraphs:
            return lower_subgraph(g, node.subgraphs[0], tensors)[0]
        if node.op.endswith("batch_dot"):
            return batch_dot(g, *tensors, transpose_a=transpose_a, transpose_b=transpose_b)
        return _attention(g, node, tensors, heads)

    if not quantized:
        return in_floats(inputs)
    known = calibration(g, min_calib_range, max_calib_range)
    to_float = enable_float_output or enabled_float_output is not None
    if node.op.endswith(("conv", "fully_connected")):
        result = _quantized_layer(g, node, inputs, rescaled=to_float or known is not None)
    else:
        factors = with_ranges(inputs[: len(inputs) // 3], inputs[len(inputs) // 3 :])
        real = in_floats([factor.real for factor in factors])
        result = Product(real, factors[0], factors[-1])
    if to_float:
        return result.real
    if known:
        return _rescaled(g, result, *known)
    return accumulated(result.real * (result.a.gain * result.b.gain), result.a, result.b)


@lowering("_sg_onednn_batch_norm", ignore="*")
def batch_norm_relu(g: Builder, *inputs: Value, node: Node) -> Value:
    return lower_subgraph(g, node.subgraphs[0], inputs)[0]


@lowering("_sg_pow_mul_scalar", ignore={"exp_is_int", "mul_is_int"})
def scaled_power(g: Builder, data: Value, *, exponent: float = 1, multiplier: float = 1) -> Value:
    if data.dtype.kind != "f":
        raise ConversionError(f"its input is {data.dtype}, and only floats are supported")
    return g.Pow(data, exponent) * multiplier


def _rescaled(g: Builder, result: Product, low: Value, high: Value) -> Quantized:
    real, dtype = result.real, UINT8 if result.unsigned else INT8
    # A convolution writes over its addend, and saturates as that type does.
    if (result.addend, dtype) == (INT8, UINT8):
        real = g.Min(real, 127 / gain_for(magnitude(low, high), dtype))
    elif (result.addend, dtype) == (UINT8, INT8):
        unsigned = saturate(real * gain_for(magnitude(low, high), dtype), UINT8)
        return Quantized(unsigned.astype(INT8), low, high)
    return Quantized.of(real, dtype, low, high)


def _attention(g: Builder, node: Node, inputs: Sequence[Value], heads: int) -> Value:
    """As MXNet 2 fuses it, with no subgraph. Projections are (batch, time, parts * width)."""

    def by_head(packed: Value, part: int, parts: int) -> Value:
        width = g.axes.divide(packed.shape[2], parts * heads)
        own = packed[..., part * heads * width : (part + 1) * heads * width]
        return own.reshape(*packed.shape[:2], heads, width).transpose(0, 2, 1, 3)

    if node.op.endswith("valatt"):
        attention, packed = inputs
        context = attention @ by_head(packed, 2, 3)
        return context.transpose(0, 2, 1, 3).reshape(packed.shape[0], attention.shape[2], -1)
    if "selfatt_qk" not in node.op:
        raise ConversionError("it has no subgraph")
    if len(inputs) == 1:
        queries, keys = (by_head(inputs[0], part, 3) for part in (0, 1))
    else:
        queries, keys = (by_head(each, 0, 1) for each in inputs)
    return queries @ keys.transpose(0, 1, 3, 2)


def _quantized_layer(g: Builder, node: Node, inputs: Sequence[Value], *, rescaled: bool) -> Product:
    """A convolution or dense layer, then perhaps a BatchNorm, then activations and a sum."""
    (symbol,) = node.subgraphs
    tensors = dict(zip(symbol.variables(), inputs, strict=False))
    integers = [variable for variable, value in tensors.items() if value.dtype.kind in "iu"]
    ranged = with_ranges([tensors[variable] for variable in integers], inputs[len(tensors) :])
    operands = dict(zip(integers, ranged, strict=True))
    layer, *tail = (each for each in ancestors(symbol.heads) if not each.is_variable)
    source, *learned = (edge.node for edge in layer.inputs)
    data = operands[source]
    weight, *bias = (
        tensors[v].astype(FLOAT32) / operands[v].gain if v in operands else tensors[v]
        for v in learned
    )
    if tail and tail[0].op == "BatchNorm":
        norm = tail.pop(0)
        statistics = [tensors[edge.node] for edge in norm.inputs[1:]]
        weight, *bias = _with_batch_norm(g, norm, weight, bias, statistics)

    kinds = [step.attrs.get("act_type", step.op).removeprefix("_npi_") for step in tail]
    _refuse_faults(g, layer, kinds, rescaled=rescaled)

    if learned[0] in operands:
        reach = operands[learned[0]].magnitude
    else:
        reach = g.ReduceMax(g.Abs(weight), range(int(rescaled), weight.rank), keepdims=0)
    result = _with_rounded_parameters(g, layer, data, weight, bias, gain_for(reach, INT8))

    for step in tail:
        others = [edge.node for edge in step.inputs if edge.node.is_variable]
        terms = [operands[v].real if v in operands else tensors[v] for v in others]
        result = lower_node(g, step, [result, *terms])[0]
    # MXNet takes a dense layer's leaky ReLU for a plain one when it chooses the type.
    unsigned = _NEVER_NEGATIVE | (_LEAKY if layer.op == "FullyConnected" else set())
    weights = Quantized(g.tensor(0, INT8), reach, reach)  # only its type and range are needed
    addend = ranged[-1].levels.dtype if layer.op == "Convolution" and _SUMS & {*kinds} else None
    return Product(result, data, weights, bool(kinds) and kinds[-1] in unsigned, addend)


def _with_batch_norm(
    g: Builder, norm: Node, weight: Value, bias: list[Value], statistics: list[Value]
) -> list[Value]:
    gamma, beta, mean, variance = statistics
    if parse_attribute(norm.attrs.get("fix_gamma", "True"), bool):
        gamma = g.tensor(1.0)
    # In MXNet's precision, because the last bit decides how each channel's largest weight rounds.
    spread = g.Sqrt(variance.astype("float64") + float(norm.attrs.get("eps", 1e-3)))
    factor = (gamma.astype("float64") / spread).astype(FLOAT32)
    offset = bias[0] - mean if bias else -mean
    return [weight * along(factor, 0, weight.rank), beta + factor * offset]


def _with_rounded_parameters(
    g: Builder, layer: Node, data: Quantized, weight: Value, bias: list[Value], gain: Value
) -> Value:
    """The layer with an int8 weight and an int32 bias. `gain` may be one for each channel."""
    calibrated = data.gain.constant is not None
    if bias and calibrated:  # weights give up precision so that the bias fits
        room = FULL_SCALE[INT32] / 2 / g.Abs(bias[0]) / data.gain
        gain = g.Min(gain, room if gain.rank else g.ReduceMin(room, keepdims=0))
    levels = saturate(weight * along(_gain_by_group(g, layer, gain), 0, weight.rank), INT8)
    both = gain * data.gain
    offsets = [g.Round(each * both) for each in bias]
    if layer.op == "FullyConnected":
        result = dense_sums(g, layer, data.levels, levels) * (1 / both)
        return result + offsets[0] / both if bias else result
    offsets = [from_levels(x.astype(INT32), both) if calibrated else x / both for x in offsets]
    inputs = [data.real, from_levels(levels, gain), *offsets]
    return lower_as(g, layer.op, layer, inputs, no_bias=str(not bias))


def _gain_by_group(g: Builder, layer: Node, gain: Value) -> Value:
    """MXNet rounds all weights of group i with the gain of filter i, and never makes up for it."""
    groups = parse_attribute(layer.attrs.get("num_group", "1"), int)
    if groups == 1 or not gain.rank:
        return gain
    filters = g.axes.fixed(gain.shape[0])
    return g.Gather(gain, np.arange(filters) // (filters // groups))


def _refuse_faults(g: Builder, layer: Node, kinds: list[str], *, rescaled: bool) -> None:
    if rescaled and (g.mxnet2 or layer.op == "FullyConnected"):
        return
    # The other kernels apply the activation to levels, which suits only those that ignore scale.
    for kind in {*kinds} - {"relu", *_LEAKY, *_SUMS, *(["clip"] if rescaled else [])}:
        raise ConversionError(f"with {kind} fused in, MXNet's own result is unreliable")
