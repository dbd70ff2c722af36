"""Activation layers and dropout."""

from typing import Literal

from symserve.converter.attributes import Ints
from symserve.converter.builder import Builder
from symserve.converter.lowering.distributions import uniform
from symserve.converter.lowering.normalization import along
from symserve.converter.registry import lowering
from symserve.converter.value import Value
from symserve.converter.weights import weight_for
from symserve.errors import ConversionError

ActivationType = Literal["relu", "sigmoid", "tanh", "softrelu", "softsign", "log_sigmoid", "mish"]
_ONNX_NAMES = {"softrelu": "Softplus"}


@lowering("Activation", "_npx_activation")
def activation(g: Builder, data: Value, *, act_type: ActivationType) -> Value:
    if act_type == "log_sigmoid":
        return -g.Softplus(-data)
    return g.multi(_ONNX_NAMES.get(act_type, act_type.title()), 1, data)[0]


@lowering("LeakyReLU", "_npx_leaky_relu")
def leaky_relu(
    g: Builder,
    data: Value,
    gamma: Value | None = None,
    *,
    act_type: Literal[
        "leaky", "prelu", "rrelu", "elu", "selu", "gelu", "gelu_erf", "gelu_tanh"
    ] = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> Value:
    match act_type:
        case "leaky":
            return g.LeakyRelu(data, alpha=slope)
        case "rrelu":
            return g.LeakyRelu(data, alpha=(lower_bound + upper_bound) / 2)
        case "elu":
            return g.Elu(data, alpha=slope)
        case "selu":
            return g.Selu(data)
        case "gelu" | "gelu_erf" | "gelu_tanh":
            return g.Gelu(data, approximate="tanh" if act_type == "gelu_tanh" else None)
    if gamma is None:
        raise ConversionError("prelu needs a second input, gamma")
    if gamma.size != 1:
        channel = min(1, data.rank - 1)
        gamma = gamma.expect([*[None] * (gamma.rank - 1), data.shape[channel]], "gamma")
        gamma = along(gamma, channel, data.rank)
    return g.PRelu(data, weight_for(data, gamma))


@lowering("Dropout", "_npx_dropout")
def dropout(
    g: Builder,
    data: Value,
    *,
    p: float = 0.5,
    mode: Literal["training", "always"] = "training",
    axes: Ints = (),
) -> Value:
    if mode == "training" or p == 0:
        return data
    shared = set(map(data.axis, axes))
    shape = [1 if axis in shared else size for axis, size in enumerate(data.shape)]
    kept = uniform(g, tuple(shape)) >= p
    return data * kept.astype(data.dtype) / (1 - p)
