"""Arithmetic on axis sizes that are not known until the model runs.

A `Size` is an integer polynomial in named axes, and in quotients, minima and maxima of other
sizes. It has one normal form, so `(N * 12) // 4 == 3 * N` holds, and a result without a free axis
is a plain `int`. A lowering therefore does its shape arithmetic once, for fixed and free axes.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias


@dataclass(frozen=True, order=True)
class Factor:
    """A named axis, or an operation that polynomials cannot express. Its text identifies it."""

    text: str
    operation: Literal["//", "min", "max"] | None = field(default=None, compare=False)
    operands: tuple[Dim, ...] = field(default=(), compare=False)


Monomial: TypeAlias = tuple[Factor, ...]


class Size:
    """A size that depends on a free axis. `==` is true only where equality is certain."""

    __slots__ = ("axes", "terms", "text")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        #: Coefficients by monomial, from the highest degree down to the constant.
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        self.text = "".join(map(_spell, self.terms, self.terms.values())).removeprefix("+")
        self.axes: frozenset[str] = frozenset(
            name
            for monomial in terms
            for factor in monomial
            for name in (axes_of(factor.operands) if factor.operation else [factor.text])
        )

    @staticmethod
    def named(name: str) -> Size:
        return Size({(Factor(name),): 1})

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return NotImplemented
        return _polynomial([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return NotImplemented
        if other == 1:
            return self
        return _polynomial(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms.items()
            for right, b in _terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return _divide_by_number(self, other)
        exact = _divide_exactly(self, other)
        return _apply("//", self, other) if exact is None else exact

    def __rfloordiv__(self, other: int) -> Dim:
        return other and _apply("//", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    return _polynomial(term for dim in dims for term in _terms(dim).items())


def ceil_div(numerator: Dim, denominator: Dim) -> Dim:
    return (numerator + denominator - 1) // denominator


def at_least(a: Dim, b: Dim) -> bool:
    """Whether `a >= b` for certain, whatever sizes the free axes take."""
    difference = _terms(a - b)
    return all(
        coefficient >= 0 and all(map(_never_negative, monomial))
        for monomial, coefficient in difference.items()
    )


def minimum(a: Dim, b: Dim) -> Dim:
    return b if at_least(a, b) else a if at_least(b, a) else _apply("min", *sorted((a, b), key=str))


def maximum(a: Dim, b: Dim) -> Dim:
    return a if at_least(a, b) else b if at_least(b, a) else _apply("max", *sorted((a, b), key=str))


def axes_of(dims: Iterable[Dim]) -> frozenset[str]:
    """The names of the free axes that these sizes depend on."""
    return frozenset(name for dim in dims if isinstance(dim, Size) for name in dim.axes)


def substitute(dim: Dim, known: Mapping[str, Dim]) -> Dim:
    """The size with some axes replaced."""
    if isinstance(dim, int) or not any(name in known for name in dim.axes):
        return dim

    def replace(factor: Factor) -> Dim:
        if factor.operation:
            return _OPERATIONS[factor.operation](*(substitute(d, known) for d in factor.operands))
        return known[factor.text] if factor.text in known else Size.named(factor.text)

    return total(c * product(map(replace, monomial)) for monomial, c in dim.terms.items())


def spell_shape(shape: Iterable[Dim]) -> str:
    return f"({', '.join(map(str, shape))})"


_OPERATIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "//": operator.floordiv,
    "min": minimum,
    "max": maximum,
}


def _terms(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Size) else {(): dim}


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    summed: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        summed[monomial] = summed.get(monomial, 0) + coefficient
    kept = {monomial: coefficient for monomial, coefficient in summed.items() if coefficient}
    return Size(kept) if any(kept) else kept.get((), 0)


def _spell(monomial: Monomial, coefficient: int) -> str:
    number = [] if monomial and abs(coefficient) == 1 else [str(abs(coefficient))]
    return ("-" if coefficient < 0 else "+") + "*".join(number + [f.text for f in monomial])


def _apply(operation: Literal["//", "min", "max"], a: Dim, b: Dim) -> Size:
    if operation == "//":
        left, right = (str(d) if str(d).isalnum() else f"({d})" for d in (a, b))
        text = f"floor({left}/{right})"
    else:
        text = f"{operation}({a},{b})"
    return Size({(Factor(text, operation, (a, b)),): 1})


def _never_negative(factor: Factor) -> bool:
    check = any if factor.operation == "max" else all
    return check(at_least(operand, 0) for operand in factor.operands)


def _divide_by_number(size: Size, divisor: int) -> Dim:
    if divisor < 0:
        return -size // -divisor
    whole = _polynomial((monomial, c // divisor) for monomial, c in size.terms.items())
    rest = size - whole * divisor
    if isinstance(rest, int):
        return whole
    offset = rest.terms.get((), 0)
    if (common := math.gcd(divisor, *(c for m, c in rest.terms.items() if m))) > 1:
        reduced = _polynomial((monomial, c // common) for monomial, c in rest.terms.items())
        return whole + reduced // (divisor // common)
    # (a // b + c) // d == (a + b*c) // (b*d), which keeps a chain of strided layers flat.
    match list(_terms(rest - offset).items()):
        case [((Factor(operation="//", operands=(inner, int(step))),), 1)]:
            return whole + (inner + offset * step) // (step * divisor)
    return whole + _apply("//", rest, divisor)


def _divide_exactly(dividend: Dim, divisor: Size) -> Dim | None:
    """Long division, or None if it leaves a remainder."""
    lead, lead_coefficient = next(iter(divisor.terms.items()))
    quotient: Dim = 0
    while dividend != 0:
        monomial, coefficient = next(iter(_terms(dividend).items()))
        if Counter(lead) - Counter(monomial) or coefficient % lead_coefficient:
            return None
        left = tuple(sorted((Counter(monomial) - Counter(lead)).elements()))
        term = _polynomial([(left, coefficient // lead_coefficient)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient
