"""The algebra of transposes. As in ONNX, axis i of the result is axis `order[i]` of the input."""

from collections.abc import Sequence
from typing import TypeAlias, TypeVar

Permutation: TypeAlias = tuple[int, ...]
T = TypeVar("T")


def identity(rank: int) -> Permutation:
    return tuple(range(rank))


def is_identity(order: Permutation) -> bool:
    return order == identity(len(order))


def reverse(order: Permutation) -> Permutation:
    """The transpose that undoes this one."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def apply(order: Permutation, items: Sequence[T]) -> tuple[T, ...]:
    """What becomes of anything that has one entry an axis, such as a shape."""
    return tuple(items[axis] for axis in order)


def compose(earlier: Permutation, later: Permutation) -> Permutation:
    return apply(later, earlier)


def between(source: str, target: str) -> Permutation:
    """The transpose that turns one layout into another."""
    return tuple(map(source.index, target))


def factor_common(orders: Sequence[Permutation]) -> tuple[Permutation, list[Permutation]]:
    """The first transpose, and for each what is left to do after that one."""
    undo = reverse(orders[0])
    return orders[0], [compose(undo, order) for order in orders]
