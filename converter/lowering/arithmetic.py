"""Functions of C's math library that ONNX lacks, with MXNet's answers at their edges."""

import math

import numpy as np

from symserve.converter.attributes import BOOL, INT64
from symserve.converter.control import Step, loop
from symserve.converter.lowering.casts import FLOAT64, in_floats, is_float
from symserve.converter.value import Operand, Value


def truth(x: Value) -> Value:
    return x.astype(BOOL)


def maximum(a: Value, b: Operand) -> Value:
    # onnxruntime's Max, Min and Clip misorder int64 values that differ in bit 31.
    return a.g.Where(a > b, a, b) if a.dtype == INT64 else a.g.Max(a, b)


def minimum(a: Value, b: Operand) -> Value:
    return a.g.Where(a < b, a, b) if a.dtype == INT64 else a.g.Min(a, b)


def sign(x: Value) -> Value:
    """Unlike ONNX's Sign, 0 for NaN."""
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def copysign(magnitude: Value, signed: Value) -> Value:
    """MXNet counts -0.0 as positive."""
    size = magnitude.g.Abs(magnitude)
    return size.g.Where(signed >= 0, size, -size)


def trunc(x: Value) -> Value:
    return x.g.Where(x < 0, x.g.Ceil(x), x.g.Floor(x))


def round_half_down(x: Value) -> Value:
    below, above = x.g.Floor(x), x.g.Ceil(x)
    return x.g.Where(x - below <= above - x, below, above)


def round_half_away(x: Value) -> Value:
    size = x.g.Abs(x)
    whole = x.g.Floor(size)
    return x.g.Sign(x) * (whole + (size - whole >= 0.5).astype(x.dtype))


@in_floats
def log1p(x: Value) -> Value:
    g, rounded = x.g, x + 1
    # What the sum lost to rounding comes back as a first-order term.
    lost = (x - (rounded - 1)) / rounded
    return g.Log(rounded) + g.Where(g.Abs(x) < 1, lost, 0)


@in_floats
def expm1(x: Value) -> Value:
    g, power = x.g, x.g.Exp(x)
    return g.Where(g.Abs(x) < 1, g.Tanh(x / 2) * (power + 1), power - 1)


@in_floats
def cbrt(x: Value) -> Value:
    root = x.g.Pow(x.g.Abs(x).astype(FLOAT64), np.float64(1 / 3))  # 1/3 is too coarse in float32
    return x.g.Where(truth(x), x.g.Sign(x) * root.astype(x.dtype), x)


def power(base: Value, exponent: Value) -> Value:
    raise_to = base.g.Pow if is_float(base) else in_floats(base.g.Pow)
    return raise_to(base, exponent)


@in_floats
def ldexp(x: Value, exponent: Value) -> Value:
    return x * x.g.Pow(x.g.tensor(2, x.dtype), exponent)


@in_floats
def hypot(a: Value, b: Value) -> Value:
    x, y = a.astype(FLOAT64), b.astype(FLOAT64)  # so that the squares of float32 cannot overflow
    return a.g.Sqrt(x * x + y * y).astype(a.dtype)


@in_floats
def logaddexp(a: Value, b: Value) -> Value:
    return a.g.Log(a.g.Exp(a) + a.g.Exp(b))


@in_floats
def arctan2(y: Value, x: Value) -> Value:
    g = y.g
    rise, run = g.Abs(y), g.Abs(x)
    diagonal = (rise > 0).astype(y.dtype)  # the slope where 0/0 or inf/inf would be NaN
    angle = g.Atan(g.Where(g.Equal(rise, run), diagonal, rise / run))
    angle = g.Where(_has_sign_bit(x), math.pi - angle, angle)
    return g.Where(_has_sign_bit(y), -angle, angle)


def floor_divide(a: Value, b: Value) -> Value:
    if is_float(a):
        return in_floats(lambda x, y: x.g.Floor(x / y))(a, b)
    return a.g.Floor(a.astype(FLOAT64) / b.astype(FLOAT64)).astype(a.dtype)


def fmod(a: Value, b: Value) -> Value:
    """The remainder with the sign of the dividend. A divisor of 0 gives 0."""
    if is_float(a):
        return a.g.Where(a.g.Equal(b, 0), 0, a.g.Mod(a, b, fmod=1))
    return a.g.Mod(a, _nonzero(b), fmod=1)


def mod(a: Value, b: Value) -> Value:
    """The remainder with the sign of the divisor. A divisor of 0 gives 0."""
    if not is_float(a):
        return a.g.Mod(a, _nonzero(b))
    rest = fmod(a, b)
    return a.g.Where(rest * a.g.Sign(b) < 0, rest + b, rest)


def gcd(a: Value, b: Value) -> Value:
    """Euclid's algorithm, until every element has finished."""
    g, shape = a.g, a.g.broadcast_shape(a.shape, b.shape)

    def divide(_turn: Value, pair: list[Value]) -> Step:
        x, y = pair
        rest = mod(x, y)
        return Step([g.Where(truth(y), y, x), rest], proceed=any_of(truth(rest)))

    (divisor, _), _ = loop(g, None, divide, [g.Abs(v).broadcast_to(*shape) for v in (a, b)])
    return divisor


def lcm(a: Value, b: Value) -> Value:
    return a.g.Abs(a / _nonzero(gcd(a, b)) * b)


def shift_left(a: Value, bits: Value) -> Value:
    return a.g.Where(_is_shift(bits), _shift(a, bits, "LEFT"), 0)


def shift_right(a: Value, bits: Value) -> Value:
    # ONNX shifts only unsigned numbers. Flipping the negative ones makes the shift arithmetic.
    g, flip = a.g, -(a < 0).astype(a.dtype)
    shifted = g.Where(_is_shift(bits), _shift(g.BitwiseXor(a, flip), bits, "RIGHT"), 0)
    return g.BitwiseXor(shifted, flip)


def any_of(mask: Value) -> Value:
    """Whether any element of a boolean tensor is true, as a scalar."""
    return truth(mask.g.ReduceMax(mask.astype("uint8"), keepdims=0))


def _has_sign_bit(x: Value) -> Value:
    return x + x.g.Reciprocal(x) < 0


def _nonzero(divisor: Value) -> Value:
    return divisor.g.Where(truth(divisor), divisor, 1)


def _is_shift(bits: Value) -> Value:
    return (bits >= 0) & (bits < 8 * bits.dtype.itemsize)


def _shift(a: Value, bits: Value, direction: str) -> Value:
    return a.g.BitShift(a.astype("uint64"), bits.astype("uint64"), direction=direction).astype(
        a.dtype
    )
