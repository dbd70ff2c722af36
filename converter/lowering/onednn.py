"""The nodes into which MXNet's oneDNN backend fuses layers, in float32 or quantized.

Most carry the layers that they replace as a subgraph. A quantized one takes the same tensors, some
of them as integers, followed by the range of each of those.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from symserve.converter.attributes import FLOAT32, parse_attribute
from symserve.converter.builder import Builder
from symserve.converter.lowering.normalization import along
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
    saturate,
)
from symserve.converter.lowering.quantized_layers import lower_as, result_names, with_ranges
from symserve.converter.registry import lowering
from symserve.converter.symbol import Node, ancestors
from symserve.converter.translate import lower_node, lower_subgraph
from symserve.converter.value import Value
from symserve.errors import ConversionError

#: These repeat what the subgraph and the types of the inputs say.
_SUMMARY = {
    *("with_bn", "with_act", "with_relu", "with_eltwise", "with_sum", "dedup_sum", "num_args"),
    *("with_postsum_act", "with_postsum_relu", "channel_wise_quantize"),
    *("transpose_a", "transpose_b"),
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
_SUMS = {"elemwise_add", "_npi_add"}


class Product(NamedTuple):
    """A quantized layer's result in real units, and the two factors that it multiplied."""

    real: Value
    a: Quantized
    b: Quantized
    unsigned: bool = False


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
    quantized: bool = False,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
    enable_float_output: bool = False,
    enabled_float_output: Literal["float32"] | None = None,
) -> Value | Quantized:
    if not quantized:
        return _in_floats(g, node, inputs, heads)
    known = calibration(g, min_calib_range, max_calib_range)
    to_float = enable_float_output or enabled_float_output is not None
    if node.op.endswith(("conv", "fully_connected")):
        result = _quantized_layer(g, node, inputs, rescaled=to_float or known is not None)
    else:
        factors = with_ranges(inputs[: len(inputs) // 3], inputs[len(inputs) // 3 :])
        real = _in_floats(g, node, [factor.real for factor in factors], heads)
        result = Product(real, factors[0], factors[-1])
    if to_float:
        return result.real
    if known:
        return Quantized.of(result.real, UINT8 if result.unsigned else INT8, *known)
    return accumulated(result.real * (result.a.gain * result.b.gain), result.a, result.b)


@lowering("_sg_onednn_batch_norm", ignore="*")
def batch_norm_relu(g: Builder, *inputs: Value, node: Node) -> Value:
    return lower_subgraph(g, node.subgraphs[0], inputs)[0]


@lowering("_sg_pow_mul_scalar", ignore={"exp_is_int", "mul_is_int"})
def scaled_power(g: Builder, data: Value, *, exponent: float = 1, multiplier: float = 1) -> Value:
    if data.dtype.kind != "f":
        raise ConversionError(f"its input is {data.dtype}, and only floats are supported")
    return g.Pow(data, exponent) * multiplier


def _in_floats(g: Builder, node: Node, inputs: Sequence[Value], heads: int) -> Value:
    if node.subgraphs:
        return lower_subgraph(g, node.subgraphs[0], inputs)[0]

    # MXNet 2's attention keeps no subgraph. Its projections are (batch, time, parts * width).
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

    if learned[0] in operands:
        reach = operands[learned[0]].magnitude
    else:
        reach = g.ReduceMax(g.Abs(weight), range(int(rescaled), weight.rank), keepdims=0)
    parameters = _rounded_parameters(g, weight, bias, gain_for(reach, INT8), data.gain)
    result = lower_as(g, layer.op, layer, [data.real, *parameters], no_bias=str(not bias))

    kinds = [step.attrs.get("act_type", step.op).removeprefix("_npi_") for step in tail]
    _check_activations(g, layer, tail, rescaled=rescaled)
    for step in tail:
        others = [edge.node for edge in step.inputs if edge.node.is_variable]
        terms = [operands[v].real if v in operands else tensors[v] for v in others]
        result = lower_node(g, step, [result, *terms])[0]
    # MXNet takes a dense layer's leaky ReLU for a plain one when it chooses the type.
    unsigned = _NEVER_NEGATIVE | ({"leaky", "LeakyReLU"} if layer.op == "FullyConnected" else set())
    weights = Quantized(saturate(weight, INT8), reach, reach)
    return Product(result, data, weights, unsigned=bool(kinds) and kinds[-1] in unsigned)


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


def _rounded_parameters(
    g: Builder, weight: Value, bias: list[Value], gain: Value, data_gain: Value
) -> list[Value]:
    """The weight as int8 and the bias as int32 hold them. `gain` may be one for each channel."""
    calibrated = data_gain.constant is not None
    if bias and calibrated:  # weights give up precision so that the bias fits
        room = FULL_SCALE[INT32] / 2 / g.Abs(bias[0]) / data_gain
        gain = g.Min(gain, room if gain.rank else g.ReduceMin(room, keepdims=0))
    weight = from_levels(saturate(weight * along(gain, 0, weight.rank), INT8), gain)
    if not bias:
        return [weight]
    gain = gain * data_gain
    levels = bias[0] * gain
    return [
        weight,
        from_levels(saturate(levels, INT32), gain) if calibrated else g.Round(levels) / gain,
    ]


def _check_activations(g: Builder, layer: Node, tail: list[Node], *, rescaled: bool) -> None:
    """Some kernels apply the activation to levels, which only suits those that ignore scale."""
    if rescaled and (g.mxnet2 or layer.op == "FullyConnected"):
        return
    harmless = {"relu", "leaky", "LeakyReLU", *_SUMS, *(["clip"] if rescaled else [])}
    for step in tail:
        if (kind := step.attrs.get("act_type", step.op)) not in harmless:
            raise ConversionError(f"with {kind} fused in, MXNet's own result is unreliable")
