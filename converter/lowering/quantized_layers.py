"""The layers that MXNet's quantization pass writes. Each wraps the lowering of its float twin."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Literal

from symserve.converter.attributes import FLOAT32, Ints, parse_attribute
from symserve.converter.builder import Builder
from symserve.converter.lowering.quantization import (
    FULL_SCALE,
    INT8,
    INT32,
    UINT8,
    WITH_RANGE,
    Quantized,
    accumulated,
    as_unsigned,
    calibration,
    from_levels,
    saturate,
)
from symserve.converter.lowering.recurrent import Cell, Weights, rnn_outputs, stack_layers, unpack
from symserve.converter.registry import lowering
from symserve.converter.sizes import product
from symserve.converter.symbol import Node
from symserve.converter.translate import lower_node
from symserve.converter.value import Value
from symserve.errors import ConversionError

#: Operators that only move levels about, or drop the negative ones.
_RANGE_KEEPING = {
    "act": "Activation",
    "flatten": "Flatten",
    "embedding": "Embedding",
    "reshape": "Reshape",
    "transpose": "transpose",
}


def _names(*layers: str) -> list[str]:
    return [f"{prefix}_quantized_{layer}" for layer in layers for prefix in ("_contrib", "_npx")]


def result_names(node: Node) -> Sequence[str]:
    """For the operators that can turn their result back into floats themselves."""
    to_float = parse_attribute(node.attrs.get("enable_float_output", "0"), bool)
    to_float |= node.attrs.get("enabled_float_output", "None") != "None"
    return ["output"] if to_float else WITH_RANGE


def with_ranges(tensors: Sequence[Value], ranges: Sequence[Value]) -> list[Quantized]:
    """MXNet lists all tensors first, and then the low and high end of each."""
    return [Quantized(*each) for each in zip(tensors, ranges[::2], ranges[1::2], strict=True)]


def lower_as(g: Builder, op: str, node: Node, inputs: Sequence[Value], **changes: str) -> Value:
    """Lower another operator with this node's attributes."""
    kept = {key: text for key, text in node.attrs.items() if not key.endswith("_calib_range")}
    return lower_node(
        g, Node(op, node.name, kept | changes, [*node.inputs[:1]] * len(inputs)), inputs
    )[0]


@lowering(*_names(*_RANGE_KEEPING), ignore="*", outputs=WITH_RANGE)
def range_keeping(g: Builder, *inputs: Value, node: Node) -> Quantized:
    *tensors, low, high = inputs
    if node.attrs.get("act_type", "relu") != "relu":
        raise ConversionError("of all activations, only relu can be quantized")
    if node.op.endswith("act") and tensors[0].dtype == UINT8:
        raise ConversionError("for uint8, which it labels int8, MXNet's own result is unreliable")
    op = "_npx_reshape" if "newshape" in node.attrs else _RANGE_KEEPING[node.op.split("_")[-1]]
    return Quantized(lower_as(g, op, node, tensors), low, high)


@lowering(*_names("pooling"), ignore="*", outputs=WITH_RANGE)
def pooling(
    g: Builder,
    levels: Value,
    low: Value,
    high: Value,
    *,
    node: Node,
    kernel: Ints = (),
    pool_type: Literal["max", "avg"] = "max",
    global_pool: bool = False,
    count_include_pad: bool | None = None,
) -> Quantized:
    if pool_type == "max":
        return Quantized(lower_as(g, "Pooling", node, [levels]), low, high)
    inputs = [levels.astype(FLOAT32)]
    if global_pool or count_include_pad is False:
        mean = lower_as(g, "Pooling", node, inputs)
    else:  # here even the padding that rounding adds is counted
        mean = g.Round(lower_as(g, "Pooling", node, inputs, pool_type="sum")) / math.prod(kernel)
    return Quantized(saturate(mean, levels.dtype), low, high)


def dense_sums(g: Builder, node: Node, data: Value, weight: Value) -> Value:
    """A dense layer on levels. As a float product, onnxruntime might quantize the data anew."""
    data, zero = as_unsigned(data)
    if parse_attribute(node.attrs.get("flatten", "True"), bool):
        data = data.reshape(data.shape[0], product(data.shape[1:]))
    units, _ = weight.expect([None, data.shape[-1]], "the weight").shape
    sums = g.MatMulInteger(data, weight.transpose(1, 0), zero, shape=(*data.shape[:-1], units))
    return sums.astype(FLOAT32)


@lowering(*_names("conv", "fully_connected"), ignore="*", outputs=WITH_RANGE)
def linear(g: Builder, *inputs: Value, node: Node) -> Quantized:
    count = len(inputs) // 3
    data, weight, *biases = with_ranges(inputs[:count], inputs[count:])
    is_dense = node.op.endswith("connected")
    offsets = [bias.levels.astype(FLOAT32) for bias in biases]
    stated = data
    if not is_dense and data.levels.dtype == UINT8:
        # MXNet's CPU kernel adds the bias unscaled, and states the range of signed data.
        stated = data._replace(levels=weight.levels)
    elif biases:
        rescale = data.gain * weight.gain * biases[0].magnitude / FULL_SCALE[INT8]
        offsets = [(offsets[0] * rescale).astype(INT32).astype(FLOAT32)]
    if is_dense:
        sums = reduce(g.Add, offsets, dense_sums(g, node, data.levels, weight.levels))
    else:
        factors = [from_levels(each.levels, g.tensor(1.0)) for each in (data, weight)]
        sums = lower_as(g, "Convolution", node, [*factors, *offsets])
    return accumulated(sums, stated, weight)


@lowering(*_names("batch_norm", "batch_norm_relu"), ignore="*", outputs=WITH_RANGE)
def batch_norm(
    g: Builder,
    *inputs: Value,
    node: Node,
    min_calib_range: float,
    max_calib_range: float,
    eps: float = 1e-3,
) -> Quantized:
    levels, *statistics, low, high = inputs
    data = Quantized(levels, low, high).signed(low, high)
    # The kernel gets the statistics folded into gamma and beta, and adds eps to a variance of 1.
    real = from_levels(data.levels, data.gain * math.sqrt(1 + eps))
    result = lower_as(g, "BatchNorm", node, [real, *statistics], fix_gamma="False")
    result = g.Relu(result) if node.op.endswith("relu") else result
    return Quantized.of(result, INT8, min_calib_range, max_calib_range)


@lowering(*_names("concat"), outputs=WITH_RANGE)
def concat(g: Builder, *inputs: Value, num_args: int, dim: int = 1) -> Quantized:
    parts = with_ranges(inputs[:num_args], inputs[num_args:])
    low = reduce(g.Min, (part.low for part in parts), g.tensor([0.0]))
    high = reduce(g.Max, (part.high for part in parts), g.tensor([0.0]))
    dtype = INT8 if any(part.levels.dtype == INT8 for part in parts) else UINT8
    return Quantized.of(g.concat([part.real for part in parts], dim), dtype, low, high)


@lowering(*_names("elemwise_add", "npi_add"), outputs=WITH_RANGE)
def add(
    g: Builder,
    *inputs: Value,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
) -> Quantized:
    a, b = with_ranges(inputs[:2], inputs[2:])
    known = calibration(g, min_calib_range, max_calib_range)
    mixed = a.levels.dtype != b.levels.dtype
    if mixed and not g.mxnet2:
        if not known:
            raise ConversionError(
                "for int8 plus uint8 with no calibration, MXNet's own result is unreliable"
            )
        a, b = a.signed(*known), b.signed(*known)
    if known:
        return Quantized.of(a.real + b.real, INT8 if mixed else a.levels.dtype, *known)
    reach = a.magnitude + b.magnitude
    return Quantized.of(a.real + b.real, INT32, -reach, reach)


@lowering(*_names("elemwise_mul"), outputs=result_names)
def multiply(
    g: Builder,
    *inputs: Value,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
    enable_float_output: bool = False,
) -> Value | Quantized:
    a, b = with_ranges(inputs[:2], inputs[2:])
    if enable_float_output:
        return a.real * b.real
    products = a.levels.astype(FLOAT32) * b.levels.astype(FLOAT32)
    if not (known := calibration(g, min_calib_range, max_calib_range)):
        return accumulated(products, a, b)
    result = Quantized(a.levels, *known)
    levels = products * (result.gain / a.gain / b.gain)
    # This kernel truncates, and wraps around where the others saturate.
    return result._replace(levels=levels.astype(INT32).astype(INT8))


def _lstm_outputs(node: Node) -> list[str]:
    return [name.replace("cell_output", "cell_ouput") for name in rnn_outputs(node)]  # sic


@lowering(
    "_contrib_quantized_rnn",
    "_npx_contrib_quantized_rnn",
    ignore={"p", "lstm_state_clip_nan", "quantized"},
    outputs=_lstm_outputs,
)
def lstm(
    g: Builder,
    levels: Value,
    parameters: Value,
    state: Value,
    memory: Value,
    scale: Value,
    shift: Value,
    *,
    mode: Literal["lstm"],
    state_size: int,
    num_layers: int,
    bidirectional: bool = False,
    state_outputs: bool = False,
    projection_size: None = None,
    lstm_state_clip_min: None = None,
    lstm_state_clip_max: None = None,
    use_sequence_length: bool = False,
) -> list[Value]:
    if num_layers != 1 or use_sequence_length:  # the scales are read from the wrong weights
        raise ConversionError(
            "with several layers or with sequence lengths, MXNet's own result is unreliable"
        )

    def real(levels: Value) -> Value:
        return (levels.astype(FLOAT32) - shift) / scale

    def rounded(hidden: Value) -> Value:
        return real(saturate(hidden * scale + shift, UINT8))

    cell = Cell(mode, state_size, finish=rounded)
    (weights,) = unpack(parameters, cell, [levels.shape[2]], 1 + bidirectional)
    rows = g.concat([matrix for w in weights for matrix in (w.input, w.state)], 1)
    gain = 127 / g.ReduceMax(g.Abs(rows), [1])

    def coarse(w: Weights) -> Weights:
        return w._replace(
            input=g.Round(w.input * gain) / gain, state=g.Round(w.state * gain) / gain
        )

    results = stack_layers(
        g, cell, real(levels), [[*map(coarse, weights)]], [rounded(state), memory]
    )
    return results if state_outputs else results[:1]
