"""The gamma function's family and the inverse error function, all evaluated in float64."""

import math
from collections.abc import Sequence
from functools import reduce

from symserve.converter.lowering.casts import FLOAT64
from symserve.converter.value import Value

#: The asymptotic series are summed at `x + _SHIFT`, where they are good to 1e-12.
_SHIFT = 8
#: The Bernoulli numbers B2, B4, ..., by their index.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}

# Wichura's rational approximations of the normal quantile (algorithm AS 241, PPND7), as numerator
# and denominator from the constant term up: for the centre, the near tails and the far tails.
_CENTRE = (
    (3.3871327179, 50.434271938, 159.29113202, 59.109374720),
    (1, 17.895169469, 78.757757664, 67.187563600),
)
_NEAR = (1.4234372777, 2.7568153900, 1.3067284816, 0.17023821103), (1, 0.73700164250, 0.12021132975)
_FAR = (
    (6.6579051150, 3.0812263860, 0.42868294337, 0.017337203997),
    (1, 0.24197894225, 0.012258202635),
)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The coefficients, two or more, run from the constant term up."""
    *lower, second, highest = coefficients
    return reduce(lambda sum_, c: sum_ * x + c, reversed(lower), x * highest + second)


def gammaln(data: Value) -> Value:
    """The logarithm of the magnitude of the gamma function."""
    g, x = data.g, data.astype(FLOAT64)
    direct = _gammaln_of_positive(_mirrored(x))
    reflected = math.log(math.pi) - g.Log(g.Abs(g.Sin(_phase(x)))) - direct
    result = g.Where(g.IsInf(x), math.inf, g.Where(x > 0, direct, reflected))
    return result.astype(data.dtype)


def gamma(data: Value) -> Value:
    g, x = data.g, data.astype(FLOAT64)
    size, floor = g.Exp(gammaln(x)), g.Floor(x)
    whole, odd = g.Equal(x, floor), g.Mod(floor, 2, fmod=1) < 0
    # Factorials are whole numbers, and must stay so when they are cast to integers.
    result = g.Where(whole, g.Where(x < 0, math.nan, g.Round(size)), g.Where(odd, -size, size))
    return g.Where(g.Equal(x, 0), 1 / x, result).astype(data.dtype)


def digamma(data: Value) -> Value:
    g, x = data.g, data.astype(FLOAT64)
    z = _mirrored(x)
    far = z + _SHIFT
    series = polynomial(1 / (far * far), [0, *(b / n for n, b in _BERNOULLI.items())])
    direct = reduce(g.Sub, (1 / (z + i) for i in range(_SHIFT)), g.Log(far) - 0.5 / far - series)
    phase = _phase(x)
    reflected = g.Where(g.Equal(phase, 0), math.inf, direct - math.pi * g.Cos(phase) / g.Sin(phase))
    return g.Where(x > 0, direct, reflected).astype(data.dtype)


def erfinv(data: Value) -> Value:
    g, x = data.g, data.astype(FLOAT64)

    def ratio(at: Value, terms: tuple[Sequence[float], Sequence[float]]) -> Value:
        return polynomial(at, terms[0]) / polynomial(at, terms[1])

    size = g.Abs(x)
    centre = x / 2 * ratio(0.180625 - x * x / 4, _CENTRE)
    depth = g.Sqrt(-g.Log((1 - size) / 2))
    tail = g.Where(depth <= 5, ratio(depth - 1.6, _NEAR), ratio(depth - 5, _FAR))
    tail = g.Sign(x) * g.Where(g.Equal(size, 1), math.inf, tail)
    return (g.Where(size <= 0.85, centre, tail) / math.sqrt(2)).astype(data.dtype)


def _gammaln_of_positive(x: Value) -> Value:
    """Stirling's series, brought back from `x + _SHIFT` by the recurrence."""
    g, far = x.g, x + _SHIFT
    series = polynomial(1 / (far * far), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]) / far
    # Each factor is divided by `far`, so that their product cannot overflow.
    factors = reduce(g.Mul, ((x + i) / far for i in range(1, _SHIFT)), x / far)
    return (x - 0.5) * g.Log(far) - far + math.log(2 * math.pi) / 2 + series - g.Log(factors)


def _mirrored(x: Value) -> Value:
    """The positive argument from which the reflection formulas reach `x`."""
    return x.g.Where(x > 0, x, 1 - x)


def _phase(x: Value) -> Value:
    """`pi * x` less a whole number of half turns, so that it is exactly 0 at the poles."""
    return math.pi * (x - x.g.Round(x))
