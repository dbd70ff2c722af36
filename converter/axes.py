"""What the graph demands of its free axes.

Lowering meets demands one at a time: a weight fixes the channels, a Reshape the batch size, the
consumer of a start state its rows. `Axes` records what each implies, and the graph is lowered
again with that knowledge until nothing new is learnt.
"""

from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum

from symserve.converter.sizes import Dim, Size, at_least, axes_of, maximum, product, substitute
from symserve.errors import ConversionError

_USUAL_SIZES = (32, 28, 64, 112, 128, 224, 256, 299, 512)
#: Sizes to try for a free axis, the usual ones first, and of those the cheapest to run.
EXAMPLE_SIZES = (*_USUAL_SIZES, *range(1, 1025))


class Origin(IntEnum):
    """Why an axis is free. When two must be equal, the lower one gives way."""

    DEFERRED = 0  # a size of 0 in an operator such as `_zeros`, left to its consumer
    GUESSED = 1  # on an input that came with no shape
    OPEN = 2  # left as None in a shape that was given
    FREED = 3  # a leading 1, free only as long as the graph allows
    NAMED = 4  # named by the user


class NeedsShapeError(ConversionError):
    """The graph could be converted if its input shapes were known better."""


class Axes:
    def __init__(self) -> None:
        self.origins: dict[str, Origin] = {}
        self.solved: dict[str, Dim] = {}
        #: Differences that must be zero, but do not determine any one axis.
        self.assumed: set[Size] = set()

    def declare(self, name: str, origin: Origin) -> Dim:
        """The axis of that name, or what it has been found to be."""
        self.origins.setdefault(name, origin)
        return self.resolve(Size.named(name))

    def resolve(self, dim: Dim) -> Dim:
        while (resolved := substitute(dim, self.solved)) is not dim:
            dim = resolved
        return dim

    def fixed(self, dim: Dim, what: str = "this axis") -> int:
        """The size as a number, for a lowering that cannot do without one."""
        self._pin_freed(self.resolve(dim))
        if isinstance(dim := self.resolve(dim), Size):
            raise NeedsShapeError(f"{what} needs a fixed size, but is {dim}")
        return dim

    def equate(self, a: Dim, b: Dim, what: str = "sizes") -> Dim:
        """Demand that two sizes are equal, and return the better known of them."""
        if a == b:
            return a
        difference = self.resolve(a - b)
        if difference != 0 and not (isinstance(difference, Size) and self._solve(difference)):
            raise NeedsShapeError(f"{what} must be equal, but are {a} and {b}")
        return min(a, b, key=lambda dim: (isinstance(dim, Size), not self.on_inputs(dim)))

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        """The size of an axis along which `a` and `b` meet under NumPy's rules."""
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if any(self._origin(dim) in (Origin.DEFERRED, Origin.GUESSED) for dim in (a, b)):
            return self.equate(a, b)
        if isinstance(a, int) and isinstance(b, int):
            raise NeedsShapeError(f"sizes {a} and {b} do not broadcast")
        if isinstance(difference := self.resolve(a - b), Size) and self.on_inputs(difference):
            self._pin_freed(difference)
        return a if isinstance(a, int) else b if isinstance(b, int) else maximum(a, b)

    def at_least(self, a: Dim, b: Dim) -> bool:
        """Whether `a >= b` for certain, given that no axis of an input is empty."""
        names = axes_of([a, b]) & self.origins.keys()
        return at_least(substitute(a - b, {name: Size.named(name) + 1 for name in names}), 0)

    def divide(self, dim: Dim, parts: Dim, what: str = "an axis") -> Dim:
        """Demand that a size falls into equal parts, and return the size of one."""
        part = dim // parts
        self.equate(dim, part * parts, f"{what} and its {parts} equal parts together")
        return part

    def is_deferred(self, name: str) -> bool:
        return self.origins.get(name) is Origin.DEFERRED and name not in self.solved

    def on_inputs(self, dim: Dim) -> bool:
        """Whether the input shapes determine this size, as opposed to the input values."""
        return all(self.origins.get(name, 0) > Origin.DEFERRED for name in axes_of([dim]))

    def example(
        self, batch_axes: Iterable[str], hints: Mapping[str, int], filled: Iterable[Dim] = ()
    ) -> dict[str, int] | None:
        """A size for each free input axis that meets all demands with no size in `filled` empty."""
        demands = [size for size in self.assumed if self.on_inputs(size)]
        derived = list(filter(self.on_inputs, {*map(self.resolve, self.solved.values()), *filled}))
        for sizes in self._candidates(set(batch_axes), hints):
            try:
                if all(substitute(demand, sizes) == 0 for demand in demands) and all(
                    at_least(substitute(size, sizes), 1) for size in derived
                ):
                    return sizes
            except ZeroDivisionError:
                continue
        return None

    def _candidates(self, batch: set[str], hints: Mapping[str, int]) -> Iterator[dict[str, int]]:
        for hinted in (hints, {}) if hints else ({},):
            for size in EXAMPLE_SIZES:
                yield {n: 1 if n in batch else hinted.get(n, size) for n in self.origins}
        # A leading axis may be time, and a dense layer may need an image that is not square.
        for size in _USUAL_SIZES:
            yield dict.fromkeys(self.origins, size)
        inner = [n for n in self.origins if n not in batch and n not in self.solved]
        for first in inner[:1] if len(inner) > 1 else ():
            for size in _USUAL_SIZES:
                for other in range(4, 513, 4):
                    yield {n: 1 if n in batch else size for n in self.origins} | {first: other}

    def _origin(self, dim: Dim) -> Origin | None:
        return self.origins.get(dim.text) if isinstance(dim, Size) else None

    def _pin_freed(self, dim: Dim) -> bool:
        freed = [name for name in axes_of([dim]) if self.origins.get(name) is Origin.FREED]
        self.solved.update(dict.fromkeys(freed, 1))
        return bool(freed)

    def _solve(self, difference: Size) -> bool:
        """Learn what `difference == 0` implies. False if it cannot hold."""
        # In N*C*4 - N*12, N says nothing: no axis of an input is empty.
        common = set.intersection(*(set(monomial) for monomial in difference.terms))
        reduced = difference // product(Size({(factor,): 1}) for factor in common)
        if isinstance(reduced, int):
            return not self.on_inputs(difference)
        newest_first = [name for name in reversed(self.origins) if name in reduced.axes]
        for name in sorted(newest_first, key=self.origins.__getitem__):
            slope = reduced.terms.get(next(iter(Size.named(name).terms)))
            rest = reduced - Size.named(name) * (slope or 0)
            if not slope or name in axes_of([rest]):
                continue
            value, origin = -rest // slope, self.origins[name]
            if isinstance(value, int):
                return value > 0 and value * slope == -rest and self._pin(name, value)
            if value * slope == -rest and self._gives_way(origin, value):
                self.solved[name] = value
                return True
        if not (self.on_inputs(reduced) and self._pin_freed(reduced)):
            self.assumed.add(reduced)
        return True

    def _gives_way(self, origin: Origin, value: Size) -> bool:
        """Whether an axis of that origin may be replaced by a size made of other axes."""
        if origin is Origin.DEFERRED:
            return value.axes <= self.origins.keys()
        if origin <= Origin.OPEN and self.on_inputs(value):
            return next(iter(value.terms.values())) > 0  # unlike 6 - T, it suits large inputs
        return origin < Origin.NAMED and self._origin(value) is not None

    def _pin(self, name: str, value: int) -> bool:
        origin = self.origins[name]
        if origin is Origin.NAMED:
            raise NeedsShapeError(f"the graph fixes the free axis {name} at {value}")
        if origin is Origin.FREED and value != 1:
            raise NeedsShapeError(f"the graph needs {value} on a leading axis that was given as 1")
        self.solved[name] = value
        return True
