"""Match small trees of operators.

A pattern is a number (a constant of about that value), a name (any value, the same one wherever
the name recurs), or a tuple of an operator and patterns for its leading inputs.
"""

import math
from collections.abc import Iterator
from typing import TypeAlias

import onnx_ir as ir

from symserve.converter.passes.editor import dims, op_of, scalar

Pattern: TypeAlias = "float | str | tuple[str, *tuple[Pattern, ...]]"
#: Values by name, and under each operator's name the result of its last match.
Bindings: TypeAlias = dict[str, ir.Value]


def match(pattern: Pattern, value: ir.Value | None) -> Bindings | None:
    return next(_matches(pattern, value, {}), None)


def _matches(pattern: Pattern, value: ir.Value | None, bound: Bindings) -> Iterator[Bindings]:
    if value is None:
        return
    if isinstance(pattern, str):
        if bound.get(pattern, value) is value:
            yield bound | {pattern: value}
    elif not isinstance(pattern, tuple):
        number = scalar(value) if dims(value) in ((), (1,)) else None
        if number is not None and math.isclose(number, pattern, rel_tol=1e-6):
            yield bound
    elif (node := value.producer()) is not None and op_of(node) == pattern[0]:
        inputs = [*node.inputs, *[None] * (len(pattern) - 1 - len(node.inputs))]
        for order in (inputs, inputs[::-1]) if node.op_type in ("Add", "Mul") else (inputs,):
            found = [bound | {node.op_type: value}]
            for part, operand in zip(pattern[1:], order, strict=False):
                found = [more for each in found for more in _matches(part, operand, each)]
            yield from found
