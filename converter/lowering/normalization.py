"""Normalization layers."""

from typing import Literal

import numpy as np

from symserve.converter.attributes import FLOAT32, is_on
from symserve.converter.builder import Builder
from symserve.converter.registry import lowering
from symserve.converter.sizes import product
from symserve.converter.symbol import Node
from symserve.converter.value import Value
from symserve.converter.weights import MixedTypesError, weight_for

#: At inference the moving statistics are always used. Calibration ranges matter only in int8.
_TRAINING = {
    "momentum",
    "use_global_stats",
    "output_mean_var",
    "min_calib_range",
    "max_calib_range",
}


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of that rank."""
    return vector.reshape(*vector.shape, *[1] * (rank - 1 - axis))


def _with_statistics(node: Node) -> list[str]:
    return ["output", "mean", "std"] if is_on(node.attrs.get("output_mean_var")) else ["output"]


@lowering(
    "BatchNorm",
    "_npx_batch_norm",
    "BatchNorm_v1",
    "CuDNNBatchNorm",
    "_contrib_SyncBatchNorm",
    ignore=_TRAINING | {"key", "ndev"},
)
def batch_norm(
    g: Builder,
    data: Value,
    gamma: Value,
    beta: Value,
    moving_mean: Value,
    moving_var: Value,
    *,
    eps: float = 1e-3,
    fix_gamma: bool = True,
    axis: int = 1,
) -> Value:
    axis = data.axis(axis)
    if data.dtype.kind != "f":
        raise MixedTypesError(f"its data is {data.dtype}, and not a float")
    working = np.promote_types(data.dtype, FLOAT32)  # float16 data has float32 statistics
    gamma, beta, mean, variance = (
        value.expect([data.shape[axis]], "a parameter").astype(working)
        for value in (gamma, beta, moving_mean, moving_var)
    )
    if fix_gamma:
        gamma = g.full(gamma.shape, 1, working)
    if axis == 1:
        result = g.BatchNormalization(
            data.astype(working), gamma, beta, mean, variance, epsilon=eps
        )
    else:
        scale = gamma / g.Sqrt(variance + eps)
        scaled = data.astype(working) * along(scale, axis, data.rank)
        result = scaled + along(beta - mean * scale, axis, data.rank)
    return result.astype(data.dtype)


@lowering("_contrib_BatchNormWithReLU", ignore=_TRAINING)
def batch_norm_with_relu(
    g: Builder,
    data: Value,
    *statistics: Value,
    eps: float = 1e-3,
    fix_gamma: bool = True,
    axis: int = 1,
) -> Value:
    return g.Relu(batch_norm(g, data, *statistics, eps=eps, fix_gamma=fix_gamma, axis=axis))


def _standardize(g: Builder, data: Value, axis: int, eps: float) -> tuple[Value, Value, Value]:
    mean = g.ReduceMean(data, [axis])
    centered = data - mean
    deviation = g.Sqrt(g.ReduceMean(centered * centered, [axis]) + eps)
    return centered / deviation, mean, deviation


@lowering("LayerNorm", "_npx_layer_norm", outputs=_with_statistics)
def layer_norm(
    g: Builder,
    data: Value,
    gamma: Value,
    beta: Value,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> list[Value]:
    size = [data.shape[data.axis(axis)]]
    gamma, beta = (weight_for(data, v.expect(size, "a parameter")) for v in (gamma, beta))
    result = g.LayerNormalization(data.moveaxis(axis, -1), gamma, beta, epsilon=eps)
    statistics = _standardize(g, data, axis, eps)[1:] if output_mean_var else ()
    return [result.moveaxis(-1, axis), *statistics]


@lowering("InstanceNorm", "_npx_instance_norm")
def instance_norm(
    g: Builder, data: Value, gamma: Value, beta: Value, *, eps: float = 1e-3
) -> Value:
    gamma, beta = (
        weight_for(data, v.expect([data.shape[1]], "a parameter")) for v in (gamma, beta)
    )
    return g.InstanceNormalization(data, gamma, beta, epsilon=eps)


@lowering("GroupNorm", "_npx_group_norm", outputs=_with_statistics)
def group_norm(
    g: Builder,
    data: Value,
    gamma: Value,
    beta: Value,
    *,
    num_groups: int = 1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> list[Value]:
    batch, channels, *sizes = data.shape
    groups = data.reshape(batch, num_groups, channels // num_groups * product(sizes))
    if gamma.shape == (num_groups,):  # MXNet 1 has a parameter for each group
        result = instance_norm(g, groups, gamma, beta, eps=eps).reshape(*data.shape)
    else:  # and MXNet 2 for each channel
        one, zero = (g.full([num_groups], fill, data.dtype) for fill in (1, 0))
        result = instance_norm(g, groups, one, zero, eps=eps).reshape(*data.shape)
        gamma, beta = (
            along(v.expect([channels], "a parameter"), 1, data.rank) for v in (gamma, beta)
        )
        result = result * gamma + beta
    statistics = _standardize(g, groups, 2, eps)[1:] if output_mean_var else ()
    return [result, *(value[:, :, 0] for value in statistics)]


@lowering("L2Normalization")
def l2_normalization(
    g: Builder,
    data: Value,
    *,
    eps: float = 1e-10,
    mode: Literal["instance", "channel", "spatial"] = "instance",
) -> Value:
    axes = [1] if mode == "channel" else range(1 if mode == "instance" else 2, data.rank)
    return data / g.Sqrt(g.ReduceSumSquare(data, axes, noop_with_empty_axes=1) + eps)


@lowering("LRN")
def local_response_norm(
    g: Builder,
    data: Value,
    *,
    nsize: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    knorm: float = 2,
) -> Value:
    data = data.expect([None] * 4, "the data")
    return g.LRN(data, size=nsize, alpha=alpha, beta=beta, bias=float(knorm))
