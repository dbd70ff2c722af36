"""Draw an operator case: its shapes, attributes and values, all from a seed."""

from __future__ import annotations

import ctypes
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import mxnet as mx
import numpy as np
from mxnet._ctypes.symbol import _symbol_creator
from mxnet.symbol import Symbol

T = TypeVar("T")
Shape = tuple[int, ...]
OMIT: Any = object()  # as an attribute or input: leave it out, so that the default applies
DTYPES = {
    "f16": "float16",
    "f64": "float64",
    "i8": "int8",
    "u8": "uint8",
    "i32": "int32",
    "i64": "int64",
}


HALVES = (-2.5, -1.7, -1.5, -1, -0.5, -0.2, 0, 0.3, 0.5, 1, 1.5, 2.5, 2.8, 3.5)
LEVELS = (-2, -1, 0, 0, 1, 2)


class Draw:
    """Random choices and graph building for a case. Calling it applies the operator under test."""

    def __init__(self, op: str, k: int, dtype: str, seed: int) -> None:
        self.name, self.k, self.dtype = op, k, dtype
        self.random = random.Random(f"{seed}/{op}/{k}")
        self.rng = np.random.default_rng(self.random.getrandbits(64))
        self.inputs: dict[str, np.ndarray] = {}
        self.weights: dict[str, np.ndarray] = {}
        self.nodes = 0
        #: For a graph that MXNet runs only on a GPU: the same result from other operators.
        self.stand_in: Symbol | None = None

    def __call__(self, *inputs: Symbol, **attrs: Any) -> Symbol:
        return self.op(self.name, *inputs, **attrs)

    def op(self, op: str, /, *inputs: Symbol, **attrs: Any) -> Symbol:
        handle = ctypes.c_void_p()
        mx.base.check_call(mx.base._LIB.NNGetOpHandle(op.encode(), ctypes.byref(handle)))
        given = {key: str(value) for key, value in attrs.items() if value is not OMIT}
        given.update(mx.AttrScope._current.value.get({}))  # marks the nodes of a loop body
        args = [symbol for symbol in inputs if symbol is not OMIT]
        self.nodes += 1
        # The prefix that MXNet's Python operators give.
        name = f"{op.lower().replace('_scalar', 'scalar')}_n{self.nodes}"
        return _symbol_creator(
            handle.value, args, {}, list(given), list(given.values()), name, False, False
        )

    # Attribute values. Ranges include both ends.

    def cycle(self, *options: Any, every: int = 1) -> Any:
        """Choose by case number, so that every option is reached whatever the seed."""
        return options[self.k // every % len(options)]

    def pick(self, *options: T) -> T:
        return self.random.choice(options)

    def maybe(self, value: T) -> T:
        return self.pick(value, value, OMIT)

    def flag(self) -> bool:
        return self.pick(True, True, False, OMIT)

    def n(self, lo: int = 2, hi: int = 4) -> int:
        return self.random.randint(lo, hi)

    def ns(self, count: int, lo: int = 2, hi: int = 4) -> Shape:
        return tuple(self.n(lo, hi) for _ in range(count))

    def real(self, lo: float = -2, hi: float = 2) -> float:
        return round(self.random.uniform(lo, hi), 3)

    def shape(self) -> Shape:
        return self.pick(self.ns(1, 8, 12), self.ns(2, 3, 5), self.ns(3), self.ns(4, 2, 3))

    def axis(self, rank: int) -> int:
        return self.n(-rank, rank - 1)

    def perm(self, rank: int) -> Shape:
        return tuple(self.random.sample(range(rank), rank))

    def axes(self, rank: int) -> Shape:
        return tuple(
            a - self.pick(0, 0, rank) for a in sorted(self.perm(rank)[: self.n(1, rank - 1)])
        )

    def thin(self, shape: Shape) -> Shape:
        """A shape that broadcasts to the given one."""
        return tuple(self.pick(1, size) for size in shape)

    # Tensors.

    def values(self, shape: Shape, lo: float, hi: float) -> np.ndarray:
        if self.dtype.startswith("float"):
            return self.rng.uniform(lo, hi, shape)
        floor = max(lo, 0.25) if self.dtype == "uint8" else lo
        return self.rng.integers(math.ceil(4 * floor), math.floor(4 * hi), shape, endpoint=True)

    def feed(self, value: Any, dtype: str | None = None) -> Symbol:
        name = f"data{len(self.inputs) or ''}"
        self.inputs[name] = np.array(value).astype(dtype or self.dtype)
        return mx.sym.var(name)

    def x(self, shape: Shape | None = None, lo: float = -2, hi: float = 2) -> Symbol:
        return self.feed(self.values(self.shape() if shape is None else shape, lo, hi))

    def w(self, shape: Shape, lo: float = -1, hi: float = 1, dtype: str | None = None) -> Symbol:
        return self.stored(self.values(shape, lo, hi), dtype)

    def stored(self, value: Any, dtype: str | None = None, suffix: str = "") -> Symbol:
        name = f"param{len(self.weights)}{suffix}"
        self.weights[name] = np.array(value).astype(dtype or self.dtype)
        return mx.sym.var(name)

    def among(
        self, options: Sequence[float], shape: Shape | None = None, dtype: str | None = None
    ) -> Symbol:
        shape = shape or (self.n(3, 4), self.n(5, 6))
        return self.feed(
            self.rng.permutation(
                np.resize(self.rng.permutation(options), math.prod(shape))
            ).reshape(shape),
            dtype,
        )

    def index(self, shape: Shape, lo: int, hi: int, dtype: str | None = None) -> Symbol:
        return self.feed(self.rng.integers(lo, hi, shape, endpoint=True), dtype)

    def mask(self, shape: Shape) -> Symbol:
        return self.among((0, 1), shape, "bool")

    def unique(self, shape: Shape, lo: float = -2, hi: float = 2) -> np.ndarray:
        """Well separated values, for operators whose order among ties is unspecified."""
        size = math.prod(shape)
        ranks = self.rng.permutation(size).reshape(shape)
        return (
            lo + (hi - lo) * (ranks + self.rng.uniform(0.3, 0.7, shape)) / size
            if self.dtype.startswith("float")
            else ranks
        )

    def distinct(self, shape: Shape) -> Symbol:
        return self.feed(self.unique(shape))

    def boxes(self, shape: Shape, extent: float = 1) -> np.ndarray:
        corner = self.rng.uniform(0, 0.45, (*shape, 2))
        return extent * np.concatenate(
            [corner, corner + self.rng.uniform(0.2, 0.55, (*shape, 2))], -1
        )

    def rois(self, batch: int, extent: float, count: int = 3) -> Symbol:
        return self.feed(np.c_[self.rng.integers(0, batch, count), self.boxes((count,), extent)])

    def square(self, kind: str = "general", size: int = 0, batch: Shape | None = None) -> Symbol:
        """Well conditioned matrices."""
        size = size or self.n()
        a = self.rng.uniform(
            -0.6, 0.6, (*(self.cycle((2,), ()) if batch is None else batch), size, size)
        )
        a += np.diag(1.5 * self.rng.permutation(size) + 2)
        kinds = {
            "general": a[..., self.perm(size), :],
            "spd": a + a.swapaxes(-1, -2),
            "lower": np.tril(a),
            "upper": np.triu(a),
        }
        return self.feed(kinds[kind])

    def shape_of(self, symbol: Symbol) -> Shape:
        known = {**self.inputs, **self.weights}
        return symbol.infer_shape(**{n: known[n].shape for n in symbol.list_arguments()})[1][0]


Builder = Callable[[Draw], Symbol]
CASES: dict[str, tuple[str, int, str, Builder]] = {}  # case name -> operator, k, dtype, builder


def table(ops: str, count: int, build: Builder, dtypes: str = "", prefix: str = "") -> None:
    """For each operator, add `count` float32 cases and one more for each extra dtype."""
    for op in (prefix + name for name in ops.split()):
        for dtype in ["float32"] * count + [DTYPES[d] for d in dtypes.split()]:
            k = next(i for i in range(1000) if f"{op}_{i}" not in CASES)
            CASES[f"{op}_{k}"] = op, k, dtype, build


def cases(ops: str, count: int, dtypes: str = "", prefix: str = "") -> Callable[[Builder], Builder]:
    def register(build: Builder) -> Builder:
        table(ops, count, build, dtypes, prefix)
        return build

    return register


def on(value: Any) -> bool:
    return value is True


def default(value: T, fallback: T) -> T:
    return fallback if value is OMIT else value


def along(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if i == axis % len(shape) else n for i, n in enumerate(shape))


def window(g: Draw, rank: int, dilate: bool = True) -> tuple[Shape, dict[str, Any]]:
    """Sliding-window attributes, and an input size that they fit."""
    kernel = (
        g.ns(rank, 1, 3 if rank < 3 else 2) if g.k % 3 else (g.n(2, 3 if rank < 3 else 2),) * rank
    )
    dilation = g.pick(OMIT, g.ns(rank, 1, 2)) if dilate else OMIT
    size = tuple(
        (k - 1) * d + g.n(2, 6 - rank)
        for k, d in zip(kernel, default(dilation, (1,) * rank), strict=False)
    )
    return size, {
        "kernel": kernel,
        "stride": g.maybe(g.ns(rank, 1, 2)),
        "dilate": dilation,
        "pad": g.maybe(tuple(g.n(0, k // 2) for k in kernel)),
    }
