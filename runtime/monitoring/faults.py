"""Follow a NaN or an infinity back to where it arose."""

from collections.abc import Iterator, Mapping
from enum import IntEnum

from symserve.ops.standard import names
from symserve.runtime.monitoring.tapping import Twin, operands

#: A NaN that ends in one of these was looked for, or left out, on purpose.
_DELIBERATE = names(
    "Compress Equal Gather GatherElements GatherND Imputer IsInf IsNaN Shape Size Slice Split "
    "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor Where"
)


class Flaw(IntEnum):
    INFINITY = 1
    NAN = 2


def first_faulty(
    twin: Twin, flaws: Mapping[str, Flaw], outputs: Mapping[str, object], named: Mapping[str, str]
) -> str | None:
    """The layer at which the fault began, given the values that are not finite, in order.

    A fault is one that reaches an output, or a NaN that an operator such as ArgMax turns into
    a number. An infinity that goes no further, such as an attention mask, is none.
    """
    for end in (*(v for v in flaws if v in outputs), *_swallowed(twin, flaws)):
        trail = [end]
        while node := twin.producers.get(trail[-1]):
            causes = [name for name in operands(node) if name in flaws]
            if not causes:
                break
            trail.append(max(causes, key=flaws.__getitem__))
        for value in reversed(trail):
            if value in named:
                return named[value]
    return None


def _swallowed(twin: Twin, flaws: Mapping[str, Flaw]) -> Iterator[str]:
    for value, flaw in flaws.items():
        if flaw is Flaw.NAN and any(
            node.op_type not in _DELIBERATE and flaws.keys().isdisjoint(node.output)
            for node in twin.readers[value]
        ):
            yield value
