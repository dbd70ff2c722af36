"""Elementwise operators of one operand."""

import math
import operator
from collections.abc import Callable

from symserve.converter.attributes import BOOL, FLOAT32
from symserve.converter.builder import Builder
from symserve.converter.lowering import arithmetic, special_functions
from symserve.converter.lowering.activation import activation
from symserve.converter.lowering.casts import FLOAT16, FLOAT64, in_floats, is_float, widened
from symserve.converter.registry import lowering
from symserve.converter.symbol import Node
from symserve.converter.value import Value

Function = Callable[[Value], Value]


def _onnx(op: str) -> Function:
    return lambda x: x.g.multi(op, 1, x)[0]


def _scaled_log(base: float) -> Function:
    def log(x: Value) -> Value:  # in float64, so that a power of the base gives a whole number
        return (x.g.Log(x.astype(FLOAT64)) / math.log(base)).astype(x.dtype)

    return in_floats(log)


#: Functions that take any type as it is.
_EXACT: dict[str, Function] = {
    "abs": _onnx("Abs"),
    "negative": operator.neg,
    "sign": arithmetic.sign,
    "relu": lambda x: x.g.Relu(x) if is_float(x) else arithmetic.maximum(x, 0),
    "square": lambda x: x * x if is_float(x) else in_floats(operator.mul)(x, x),
    "reciprocal": lambda x: x.g.Reciprocal(x) if is_float(x) else (1 / widened(x)).astype(x.dtype),
}
#: Functions of floats. Integers pass through float64, and the result is truncated.
_REAL: dict[str, Function] = {
    **{
        name: _onnx(name.replace("arc", "a").title())
        for name in (
            *("exp", "log", "sqrt", "erf", "sigmoid", "softsign", "ceil", "floor"),
            *("sin", "cos", "tan", "arcsin", "arccos", "arctan"),
            *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
        )
    },
    "trunc": arithmetic.trunc,
    "fix": arithmetic.trunc,
    "rint": arithmetic.round_half_down,
    "round": arithmetic.round_half_away,
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "log2": _scaled_log(2),
    "log10": _scaled_log(10),
    "log1p": arithmetic.log1p,
    "expm1": arithmetic.expm1,
    "rsqrt": lambda x: x.g.Reciprocal(x.g.Sqrt(x)),
    "cbrt": arithmetic.cbrt,
    "rcbrt": lambda x: x.g.Reciprocal(arithmetic.cbrt(x)),
    "gamma": special_functions.gamma,
    "gammaln": special_functions.gammaln,
    "digamma": special_functions.digamma,
    "erfinv": special_functions.erfinv,
    "log_sigmoid": lambda x: activation(x.g, x, act_type="log_sigmoid"),
    "mish": _onnx("Mish"),
}
#: What NumPy lacks stands in the `_npx_` namespace rather than in `_npi_`.
_EXTENSIONS = {
    *("relu", "sigmoid", "softsign", "log_sigmoid", "mish"),
    *("erf", "erfinv", "gamma", "gammaln", "digamma"),
}
_ALIASES = {
    "abs": ["_npi_absolute"],
    "degrees": ["_npi_rad2deg"],
    "radians": ["_npi_deg2rad"],
    **{
        name: [f"{prefix}{name}_ste" for prefix in ("_contrib_", "_sparse__contrib_", "_npx_")]
        for name in ("round", "sign")
    },
}


def _define(name: str, function: Function) -> None:
    numpy_name = f"_npx_{name}" if name in _EXTENSIONS else f"_npi_{name}"

    @lowering(name, f"_sparse_{name}", numpy_name, *_ALIASES.get(name, ()))
    def apply(g: Builder, data: Value, *, node: Node) -> Value:
        if is_float(data) or name in _EXACT:
            return function(data)
        if g.mxnet2 and node.op.startswith("_npi_"):
            signed_word = data.dtype.name in ("int32", "int64")
            return function(data.astype(FLOAT32)).astype(FLOAT32 if signed_word else FLOAT16)
        return function(data.astype(FLOAT64)).astype(data.dtype)


for _name, _function in (_EXACT | _REAL).items():
    _define(_name, _function)


@lowering("logical_not", "_npi_logical_not")
def logical_not(g: Builder, data: Value, *, node: Node) -> Value:
    return (~arithmetic.truth(data)).astype(data.dtype if node.op == "logical_not" else BOOL)


@lowering("_npi_bitwise_not", "_npi_invert")
def bitwise_not(g: Builder, data: Value) -> Value:
    return ~data if data.dtype == BOOL else g.BitwiseNot(data)


@lowering("_npi_isnan")
def isnan(g: Builder, data: Value) -> Value:
    return g.IsNaN(widened(data))


@lowering("_npi_isinf", "_npi_isposinf", "_npi_isneginf")
def isinf(g: Builder, data: Value, *, node: Node) -> Value:
    positive, negative = int("neg" not in node.op), int("pos" not in node.op)
    return g.IsInf(widened(data), detect_positive=positive, detect_negative=negative)


@lowering("_npi_isfinite")
def isfinite(g: Builder, data: Value) -> Value:
    return g.Abs(widened(data)) < math.inf


@lowering("_npi_around")
def around(g: Builder, data: Value, *, decimals: int = 0, decimal: int = 0) -> Value:
    decimals = decimals or decimal  # as MXNet 2 misspells it on export
    if not is_float(data):
        # MXNet divides in the integer type, so it truncates where NumPy would round.
        if decimals >= 0:
            return data
        unit = 10.0 ** min(-decimals, 20)
        return (arithmetic.trunc(data.astype(FLOAT64) / unit) * unit).astype(data.dtype)
    return _round_to(data, decimals)


def _round_to(x: Value, decimals: int) -> Value:
    """One digit at a time, as MXNet does it: the roundings on the way decide the ties."""
    scale, restore = (x.g.Mul, x.g.Div) if decimals > 0 else (x.g.Div, x.g.Mul)
    digits = range(min(abs(decimals), 700))  # by then any float64 has become 0 or infinite
    for _ in digits:
        x = scale(x, 10)
    x = x.g.Round(x)
    for _ in digits:
        x = restore(x, 10)
    return x


@lowering("hard_sigmoid")
def hard_sigmoid(g: Builder, data: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return g.HardSigmoid(data, alpha=alpha, beta=beta)


@lowering("smooth_l1", "_npx_smooth_l1", ignore={"is_int"})
def smooth_l1(g: Builder, data: Value, *, scalar: float = 1) -> Value:
    x, sigma = widened(data), widened(g.tensor(scalar, data.dtype))
    size, knee = g.Abs(x), 1 / (sigma * sigma)
    return g.Where(size > knee, size - knee / 2, x * x * (sigma * sigma / 2)).astype(data.dtype)


@lowering("_contrib_quadratic")
def quadratic(g: Builder, data: Value, *, a: float = 0, b: float = 0, c: float = 0) -> Value:
    return special_functions.polynomial(widened(data), [c, b, a]).astype(data.dtype)


@lowering("_contrib_div_sqrt_dim")
def div_sqrt_dim(g: Builder, data: Value) -> Value:
    return data / g.Sqrt(g.tensor(data.shape[-1], FLOAT64)).astype(data.dtype)
