"""Elementwise operators on vectors. A NaN among the operands is always a NaN in the result."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from symserve.ops.jit.vectors import Vector

#: ln 2 in two parts, the first so short that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
#: Up to here, both exp(x) and its reciprocal are normal numbers.
_LARGEST_EXPONENT = 87


class Formula(NamedTuple):
    """Its terms are numbered: the operands first, and then the result of each operation."""

    operations: tuple[tuple[str, tuple[int, ...]], ...]
    results: tuple[int, ...]

    def evaluate(self, operands: Sequence[Vector]) -> list[Vector]:
        terms = list(operands)
        for name, arguments in self.operations:
            terms.append(OPERATIONS[name](*(terms[argument] for argument in arguments)))
        return [terms[result] for result in self.results]


def _exp_minus_one(x: Vector) -> Vector:
    """With x = n ln 2 + r, it is 2^n (exp(r) - 1) + 2^n - 1, and r is small enough for a series."""
    bounded = (x > -_LARGEST_EXPONENT).choose(x, Vector.of(-_LARGEST_EXPONENT))  # NaN too
    n = (bounded.at_most(_LARGEST_EXPONENT) * math.log2(math.e)).call("rint")
    r = x.at_least(-_LARGEST_EXPONENT).at_most(_LARGEST_EXPONENT)
    r = n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, r))
    series = Vector.of(1 / math.factorial(7))
    for power in range(6, 0, -1):
        series = series.times_plus(r, 1 / math.factorial(power))
    scale = n.power_of_two()
    return scale.times_plus(series * r, scale - 1)


def _sigmoid(x: Vector) -> Vector:
    return (x < -_LARGEST_EXPONENT).choose(Vector.of(0), 1 / (_exp_minus_one(-x) + 2))


def _tanh(x: Vector) -> Vector:
    grown = _exp_minus_one(x + x)
    return grown / (grown + 2)


OPERATIONS: dict[str, Callable[..., Vector]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Neg": operator.neg,
    "Abs": lambda x: x.call("fabs"),
    "Sqrt": lambda x: x.call("sqrt"),
    "Max": lambda a, b: b.is_nan().choose(b, a.at_least(b)),
    "Min": lambda a, b: b.is_nan().choose(b, a.at_most(b)),
    "Relu": lambda x: x.at_least(0),
    "PRelu": lambda x, slope: (x < 0).choose(x * slope, x),
    "Clip": lambda x, low, high: x.at_least(low).at_most(high),
    "Affine": Vector.times_plus,
    "HardSigmoid": lambda x, slope, shift: x.times_plus(slope, shift).at_least(0).at_most(1),
    "Sigmoid": _sigmoid,
    "Tanh": _tanh,
}
