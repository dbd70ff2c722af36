"""MXNet's integer tensors, and the operators that make and unmake them.

Each travels with the range that it spans. The scales are those of MXNet's oneDNN kernels.
"""

from typing import Literal, NamedTuple, Self

import numpy as np

from symserve.converter.attributes import FLOAT32, DType
from symserve.converter.builder import Builder
from symserve.converter.kernels import Inferred
from symserve.converter.registry import lowering, numbered
from symserve.converter.value import Value
from symserve.errors import ConversionError

OutType = Literal["auto", "int8", "uint8"]

INT8, UINT8, INT32 = map(np.dtype, ("int8", "uint8", "int32"))
#: The level for which the end of a range stands. Some operators leave out the half.
FULL_SCALE: dict[DType, float] = {INT8: 127.5, UINT8: 255.5, INT32: 2.0**31}
WITH_RANGE = ("output", "min_output", "max_output")
#: Signed activations are written as uint8 around this zero. onnxruntime's fast kernels want that,
#: and its own rewriting of int8 to it can break the graph.
_SHIFT = 128


class Quantized(NamedTuple):
    levels: Value
    low: Value
    high: Value

    @classmethod
    def of(cls, real: Value, dtype: DType, low: Value | float, high: Value | float) -> Self:
        low, high = (real.g.tensor(end, FLOAT32).reshape(1) for end in (low, high))
        return cls(to_levels(real, gain_for(magnitude(low, high), dtype), dtype), low, high)

    @property
    def magnitude(self) -> Value:
        return magnitude(self.low, self.high)

    @property
    def gain(self) -> Value:
        """Levels to one real unit."""
        return gain_for(self.magnitude, self.levels.dtype)

    @property
    def real(self) -> Value:
        return from_levels(self.levels, self.gain)

    def signed(self, low: Value, high: Value) -> "Quantized":
        """If unsigned, brought to int8 in that range.

        Not by `of`, because onnxruntime merges two quantizations that follow each other.
        """
        if self.levels.dtype == INT8:
            return self
        ratio = gain_for(magnitude(low, high), INT8) / self.gain
        return Quantized(saturate(self.levels.astype(FLOAT32) * ratio, INT8), low, high)


def magnitude(low: Value, high: Value) -> Value:
    return low.g.Max(low.g.Abs(low), low.g.Abs(high)).reshape()


def gain_for(reach: Value, dtype: DType) -> Value:
    if dtype not in FULL_SCALE:
        raise ConversionError(f"{dtype} is not a quantized type")
    return reach.g.Where(reach > 0, FULL_SCALE[dtype] / reach, FULL_SCALE[INT32])


def saturate(levels: Value, dtype: DType) -> Value:
    """Round, to even at a tie, into an integer type."""
    limits = np.iinfo(dtype)
    highest = min(limits.max, 2**31 - 128)  # the last float32 that int32 holds
    return levels.g.Clip(levels.g.Round(levels), limits.min, highest).astype(dtype)


def to_levels(real: Value, gain: Value, dtype: DType) -> Value:
    if dtype == INT32 or gain.constant is None or real.constant is not None:
        # A range taken from the tensor puts its extreme on a tie, which dividing would move.
        return saturate(real * gain, dtype)
    shifted = real.g.QuantizeLinear(real, 1 / gain, np.uint8(_SHIFT if dtype == INT8 else 0))
    if dtype == UINT8:
        return shifted
    levels = (shifted.astype(INT32) - _SHIFT).astype(INT8)
    levels.onnx.meta["shifted"] = shifted  # for `as_unsigned`, which leaves the casts unused
    return levels


def as_unsigned(levels: Value) -> tuple[Value, int]:
    """The levels of an activation as uint8, and the level that then stands for zero."""
    if levels.dtype != INT8:
        return levels, 0
    known = levels.onnx.meta.get("shifted")
    return (levels.astype(INT32) + _SHIFT).astype(UINT8) if known is None else known, _SHIFT


def from_levels(levels: Value, gain: Value) -> Value:
    """Never folded: weights stay integers in the file, and engines can use integer kernels."""
    g = levels.g
    levels, zero = as_unsigned(levels) if levels.constant is None else (levels, 0)
    inputs = [levels, 1 / gain, g.full(gain.shape, zero, levels.dtype)]
    return g.add_node("DequantizeLinear", inputs, {"axis": 0}, [Inferred(FLOAT32, levels.shape)])[0]


def accumulated(levels: Value, a: Quantized, b: Quantized) -> Quantized:
    """Sums of products of the levels of `a` and `b`, as int32."""
    step_a, step_b = (x.magnitude / int(FULL_SCALE[x.levels.dtype]) for x in (a, b))
    high = (step_a * step_b * FULL_SCALE[INT32]).reshape(1)
    return Quantized(saturate(levels, INT32), -high, high)


def calibration(g: Builder, low: float | None, high: float | None) -> tuple[Value, Value] | None:
    return (
        None
        if low is None or high is None
        else (g.tensor([low], FLOAT32), g.tensor([high], FLOAT32))
    )


@lowering("_contrib_quantize", "_npx_contrib_quantize", outputs=numbered(3))
def quantize(
    g: Builder,
    data: Value,
    low: Value,
    high: Value,
    *,
    out_type: Literal["int8", "uint8"] = "uint8",
) -> Quantized:
    dtype = np.dtype(out_type)
    levels = to_levels(data, int(FULL_SCALE[dtype]) / magnitude(low, high), dtype)
    return Quantized(levels, *_stated_range(dtype, low, high))


@lowering("_contrib_quantize_v2", "_npx_contrib_quantize_v2", outputs=numbered(3))
def quantize_v2(
    g: Builder,
    data: Value,
    *,
    out_type: OutType = "int8",
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
) -> Quantized:
    known = calibration(g, min_calib_range, max_calib_range)
    dtype = _chosen_type(out_type, min_calib_range if known else None)
    if data.dtype in (INT8, UINT8):
        if data.dtype != dtype:
            raise ConversionError(f"from {data.dtype} to {dtype}, MXNet's own result is unreliable")
        top = g.tensor([FULL_SCALE[dtype]])
        return Quantized(data, *(known or _stated_range(dtype, top * 0, top)))
    return Quantized.of(data, dtype, *_stated_range(dtype, *(known or _extremes(g, data))))


@lowering("_contrib_quantize_asym", outputs=("output", "scale", "shift"))
def quantize_asymmetric(
    g: Builder,
    data: Value,
    *,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
) -> list[Value]:
    if data.dtype in (INT8, UINT8):
        scale, shift = g.tensor([1.0]), g.tensor([128.0 if data.dtype == INT8 else 0.0])
    else:
        low, high = calibration(g, min_calib_range, max_calib_range) or _extremes(g, data)
        scale = 255 / (high - low)
        shift = 255 - high * scale
    return [saturate(data.astype(FLOAT32) * scale + shift, UINT8), scale, shift]


@lowering("_contrib_dequantize")
def dequantize(
    g: Builder, levels: Value, low: Value, high: Value, *, out_type: Literal["float32"] = "float32"
) -> Value:
    return Quantized(levels, low, high).real


@lowering("_contrib_requantize", "_npx_requantize", outputs=numbered(3))
def requantize(
    g: Builder,
    levels: Value,
    low: Value,
    high: Value,
    *,
    out_type: OutType = "int8",
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
) -> Quantized:
    known = calibration(g, min_calib_range, max_calib_range)
    dtype = _chosen_type(out_type, min_calib_range if known else None)
    real = levels.astype(FLOAT32) * (magnitude(low, high) / FULL_SCALE[INT32])
    top = magnitude(*(known or _extremes(g, real)))[None]
    return quantize(g, real, top * 0, top, out_type="int8" if dtype == INT8 else "uint8")


def _chosen_type(out_type: OutType, low: float | None) -> DType:
    if out_type == "auto":
        return UINT8 if low is not None and low >= 0 else INT8
    return np.dtype(out_type)


def _stated_range(dtype: DType, low: Value, high: Value) -> tuple[Value, Value]:
    if dtype == UINT8:
        return low, high
    top = magnitude(low, high)[None]
    return -top, top


def _extremes(g: Builder, data: Value) -> tuple[Value, Value]:
    return g.ReduceMin(data, keepdims=0)[None], g.ReduceMax(data, keepdims=0)[None]
