"""Pooling.

ONNX's `ceil_mode` drops windows that MXNet keeps, so rounding up is written as more padding at the
end. onnxruntime refuses padding as large as the kernel, which then becomes a Pad of its own.
"""

import math
from typing import Literal

import numpy as np

from symserve.converter.attributes import Ints
from symserve.converter.builder import Builder
from symserve.converter.lowering.windows import Layout, Window, channels_first, in_layout
from symserve.converter.registry import lowering
from symserve.converter.value import Value
from symserve.errors import ConversionError

Convention = Literal["valid", "full", "same"]


@lowering("Pooling", "_npx_pooling")
def pooling(
    g: Builder,
    data: Value,
    *,
    kernel: Ints = (),
    stride: Ints = (),
    pad: Ints = (),
    pool_type: Literal["max", "avg", "sum", "lp"] = "max",
    global_pool: bool = False,
    pooling_convention: Convention = "valid",
    p_value: Literal[1, 2, 3] | None = None,
    count_include_pad: bool | None = None,
    layout: Layout = None,
    output_size: None = None,
) -> Value:
    data = channels_first(data, layout)
    if pool_type == "lp" and p_value is None:
        raise ConversionError("lp pooling needs a p_value")
    power = p_value if pool_type == "lp" and p_value else 1
    if power > 1:
        data = g.Pow(data, float(power))
    if global_pool:
        result = _global(g, data, pool_type)
    else:
        window = Window.of(kernel, stride, pad=pad if any(pad) else ())
        extra = _rounding_pad(data, window, pooling_convention)
        if pool_type == "max":
            result = _maximum(g, data, window, extra)
        elif pool_type == "avg":
            result = _average(g, data, window, extra, include_pad=count_include_pad is not False)
        else:
            result = _sum(g, data, window, extra)
    if power > 1:
        result = g.Sign(result) * g.Pow(g.Abs(result), 1 / power)
    return in_layout(result, layout)


@lowering("Pooling_v1")
def pooling_v1(
    g: Builder,
    data: Value,
    *,
    kernel: Ints = (),
    stride: Ints = (),
    pad: Ints = (),
    pool_type: Literal["max", "avg", "sum"] = "max",
    global_pool: bool = False,
    pooling_convention: Literal["valid", "full"] = "valid",
) -> Value:
    """Pads with zeros even for a maximum, and always averages over the whole kernel."""
    if global_pool:
        return _global(g, data, pool_type)
    window = Window.of(kernel, stride)
    data = _padded(g, data, pad, pad, 0)
    extra = _rounding_pad(data, window, pooling_convention)
    if pool_type == "max":
        return _maximum(g, data, window, extra)
    result = _sum(g, data, window, extra)
    return result / math.prod(kernel) if pool_type == "avg" else result


def _global(g: Builder, data: Value, pool_type: str) -> Value:
    if data.rank < 3:
        raise ConversionError(f"its input {data} has no spatial axes")
    if pool_type in ("sum", "lp"):
        return g.ReduceSum(data, range(2, data.rank))
    return g.GlobalMaxPool(data) if pool_type == "max" else g.GlobalAveragePool(data)


def _rounding_pad(data: Value, window: Window, convention: Convention) -> Ints:
    """The padding, beyond the window's own, under which rounding down gives MXNet's size."""
    sizes = data.expect([None] * (window.rank + 2), "the data").shape[2:]
    if convention == "valid":
        return (0,) * window.rank
    enough = tuple(n - 1 for n in (window.kernel if convention == "same" else window.stride))
    counts = window.positions(sizes, enough)
    needed = (
        (count - 1) * stride + kernel - size - 2 * pad
        for count, stride, kernel, size, pad in zip(
            counts, window.stride, window.kernel, sizes, window.pad, strict=True
        )
    )
    return tuple(
        max(exact, 0) if isinstance(exact, int) else most
        for exact, most in zip(needed, enough, strict=True)
    )


def _ends(window: Window, extra: Ints) -> Ints:
    return tuple(pad + more for pad, more in zip(window.pad, extra, strict=True))


def _fits(window: Window, extra: Ints) -> bool:
    return all(end < size for end, size in zip(_ends(window, extra), window.kernel, strict=True))


def _padded(g: Builder, data: Value, before: Ints, after: Ints, fill: float) -> Value:
    if not any((*before, *after)):
        return data
    sizes = (size + a + b for size, a, b in zip(data.shape[2:], before, after, strict=True))
    return g.Pad(data, [0, 0, *before, 0, 0, *after], fill, shape=(*data.shape[:2], *sizes))


def _pool(
    g: Builder,
    op: str,
    data: Value,
    window: Window,
    extra: Ints,
    count_include_pad: int | None = None,
) -> Value:
    shape = (*data.shape[:2], *window.positions(data.shape[2:], extra))
    pads = window.pad + _ends(window, extra)
    return g.multi(
        op,
        1,
        data,
        shapes=[shape],
        kernel_shape=window.kernel,
        strides=window.stride,
        pads=pads,
        count_include_pad=count_include_pad,
    )[0]


def _pool_padded(
    g: Builder, op: str, data: Value, window: Window, extra: Ints, fill: float
) -> Value:
    padded = _padded(g, data, window.pad, _ends(window, extra), fill)
    return _pool(g, op, padded, Window.of(window.kernel, window.stride), (0,) * window.rank)


def _maximum(g: Builder, data: Value, window: Window, extra: Ints) -> Value:
    if _fits(window, extra):
        return _pool(g, "MaxPool", data, window, extra)
    limits = np.finfo(data.dtype) if data.dtype.kind == "f" else np.iinfo(data.dtype)
    return _pool_padded(g, "MaxPool", data, window, extra, float(limits.min))


def _sum(g: Builder, data: Value, window: Window, extra: Ints) -> Value:
    return _pool_padded(g, "AveragePool", data, window, extra, 0) * math.prod(window.kernel)


def _average(g: Builder, data: Value, window: Window, extra: Ints, *, include_pad: bool) -> Value:
    """The window's own padding may count towards the divisor; what rounding adds never does."""
    counts_pad = include_pad and any(window.pad)
    if _fits(window, extra) and not (counts_pad and any(extra)):
        return _pool(g, "AveragePool", data, window, extra, count_include_pad=int(counts_pad))
    if counts_pad:
        padded = _padded(g, data, window.pad, window.pad, 0)
        return _average(
            g, padded, Window.of(window.kernel, window.stride), extra, include_pad=False
        )
    cells = _sum(g, g.full((1, 1, *data.shape[2:]), 1, data.dtype), window, extra)
    return _sum(g, data, window, extra) / g.Max(cells, 1)
