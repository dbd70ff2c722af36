"""A tensor of the ONNX graph under construction, with NumPy's operators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from symserve.converter.sizes import (
    Dim,
    Shape,
    Size,
    ceil_div,
    maximum,
    minimum,
    product,
    spell_shape,
)
from symserve.errors import ConversionError

if TYPE_CHECKING:
    from symserve.converter.builder import Builder

#: What may stand for a tensor. Python numbers and sizes take the type that their place needs.
Operand: TypeAlias = "Value | NDArray[Any] | np.generic | float | Size | Sequence[float | Size]"
Index: TypeAlias = "Dim | slice | EllipsisType | None"

_END = np.iinfo(np.int64).max


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    g: Builder
    onnx: ir.Value
    dtype: np.dtype[Any]
    shape: Shape
    #: The contents, if they do not depend on the model's inputs.
    constant: NDArray[Any] | None = None

    __array_ufunc__ = None  # so that `array * value` comes to __rmul__

    def __repr__(self) -> str:
        return f"{self.dtype}{spell_shape(self.shape)}"

    def __bool__(self) -> NoReturn:
        raise TypeError("a tensor has no truth value while the graph is built")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def axis(self, axis: int, *, new: int = 0) -> int:
        """The axis counted from the front, in a tensor with `new` more axes than this one."""
        if not -(self.rank + new) <= axis < self.rank + new:
            raise ConversionError(f"axis {axis} is out of range for {self}")
        return axis % (self.rank + new)

    def shape_with(self, axis: int, *sizes: Dim) -> Shape:
        """The shape with any number of sizes in the place of one axis."""
        axis = self.axis(axis)
        return (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def expect(self, shape: Sequence[Dim | None], what: str) -> Value:
        """Demand a shape, as MXNet's own shape inference would. None accepts any size."""
        wanted = [own if dim is None else dim for own, dim in zip(self.shape, shape, strict=False)]
        try:
            if len(shape) != self.rank:
                raise ConversionError(f"it needs {len(shape)} axes")
            return replace(self, shape=tuple(map(self.g.axes.equate, self.shape, wanted)))
        except ConversionError as error:
            expected = f"({', '.join('any' if dim is None else str(dim) for dim in shape)})"
            raise ConversionError(
                f"{what} has shape {spell_shape(self.shape)}, expected {expected}: {error}"
            ) from None

    def astype(self, dtype: DTypeLike) -> Value:
        if self.dtype == dtype:
            return self
        return self.g.Cast(self, to=int(ir.DataType.from_numpy(np.dtype(dtype))))

    def transpose(self, *order: int) -> Value:
        order = tuple(map(self.axis, order))
        if sorted(order) != list(range(self.rank)):
            raise ConversionError(f"{order} is no permutation of the axes of {self}")
        return self if list(order) == sorted(order) else self.g.Transpose(self, perm=order)

    def moveaxis(self, source: int, destination: int) -> Value:
        order = list(range(self.rank))
        order.insert(self.axis(destination), order.pop(self.axis(source)))
        return self.transpose(*order)

    def reshape(self, *shape: Dim) -> Value:
        """As in NumPy: one size may be -1, and 0 means empty."""
        known = product(dim for dim in shape if dim != -1)
        if shape.count(-1) > 1 or any(isinstance(d, int) and d < -1 for d in shape):
            raise ConversionError(f"{spell_shape(shape)} is not a shape")
        inferred = -1 in shape
        shape = tuple(self.size // known if dim == -1 else dim for dim in shape)
        if not inferred or isinstance(product(shape) - self.size, int):
            what = f"the elements of {spell_shape(self.shape)} and of {spell_shape(shape)}"
            self.g.axes.equate(self.size, product(shape), what)
        if shape == self.shape:
            return self
        # A constant in ONNX's own codes (0 copies, -1 infers) needs no shape arithmetic.
        codes = [
            dim if isinstance(dim, int) else 0 if self.shape[i : i + 1] == (dim,) else -1
            for i, dim in enumerate(shape)
        ]
        never_empty = 0 not in shape and all(map(self.g.axes.on_inputs, shape))
        exact = inferred or product(shape) == self.size
        if never_empty and codes.count(-1) <= exact:
            return self.g.Reshape(self, codes, shape=shape)
        return self.g.Reshape(self, shape, allowzero=1, shape=shape)

    def broadcast_to(self, *shape: Dim) -> Value:
        own = (1,) * (len(shape) - self.rank) + self.shape
        if len(own) != len(shape):
            raise ConversionError(f"{self} does not broadcast to {spell_shape(shape)}")
        for a, b in zip(own, shape, strict=True):
            if a != 1 and (isinstance(a, int) or b == 1):
                self.g.axes.equate(a, b, f"the sizes of {self} and of {spell_shape(shape)}")
            elif isinstance(b, int) or not self.g.axes.on_inputs(a):
                self.g.axes.broadcast(a, b)
        if shape == self.shape:
            return self
        if emptied := [i for i, size in enumerate(shape) if size == 0 and own[i] != 0]:
            # onnxruntime's optimizer takes an Expand from 1 to 0 to do nothing, and drops it.
            return self.reshape(*own).narrow(emptied[0], 0, 0).broadcast_to(*shape)
        growth = [1 if a == b else b for a, b in zip(own, shape, strict=True)]
        return self.g.Expand(self, growth, shape=shape)

    def narrow(self, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Value:
        """A slice of one axis. Bounds along a free axis must be within it."""
        axis = self.axis(axis)
        return self[(*[slice(None)] * axis, slice(start, stop, step))]

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Value:
        """NumPy's basic indexing. Bounds along a free axis must be within it."""
        items = list(key) if isinstance(key, tuple) else [key]
        rest = self.rank - sum(item is not None and item is not ... for item in items)
        if rest < 0:
            raise ConversionError(f"{self} has too few axes")
        at = items.index(...) if ... in items else len(items)
        items[at : at + 1] = [slice(None)] * rest
        indices = [item for item in items if isinstance(item, int | Size | slice)]
        result = self._slice(
            [i if isinstance(i, slice) else slice(i, None if i == -1 else i + 1) for i in indices]
        )
        if dropped := [axis for axis, i in enumerate(indices) if not isinstance(i, slice)]:
            result = self.g.Squeeze(result, dropped)
        kept = [item for item in items if item is None or isinstance(item, slice)]
        added = [axis for axis, item in enumerate(kept) if item is None]
        return self.g.Unsqueeze(result, added) if added else result

    def clamped(self, spans: Sequence[slice]) -> Value:
        """Slices of the leading axes, whose bounds may lie beyond even a free axis."""
        if len(spans) > self.rank:
            raise ConversionError(f"{self} has too few axes")
        result = self._slice(spans, clamp=True)
        for axis, (span, size) in enumerate(zip(spans, self.shape, strict=False)):
            backward = (span.step or 1) < 0 and (span.start, span.stop) != (None, None)
            if backward and isinstance(size, Size):  # ONNX may yield an element where none is due
                result = self.g.Slice(result, [0], [result.shape[axis]], [axis], shape=result.shape)
        return result

    def _slice(self, spans: Sequence[slice], *, clamp: bool = False) -> Value:
        shape, cuts = list(self.shape), []
        for axis, (span, size) in enumerate(zip(spans, self.shape, strict=False)):
            step = span.step or 1
            shape[axis] = _span_length(self.g, span, size, clamp)
            if shape[axis] == 0 and size != 0:  # ONNX moves a backward start into the axis
                cuts.append((0, 0, axis, 1))
            elif shape[axis] != size or (step != 1 and size not in (0, 1)):
                first, last = (0, _END) if step > 0 else (-1, -_END)
                start = first if span.start is None else span.start
                cuts.append((start, last if span.stop is None else span.stop, axis, step))
        return self.g.Slice(self, *zip(*cuts, strict=True), shape=shape) if cuts else self

    def __matmul__(self, other: Value) -> Value:
        inner = other.shape[-2 if other.rank > 1 else 0]
        self.g.axes.equate(self.shape[-1], inner, f"the inner sizes of {self} and {other}")
        batch = self.g.broadcast_shape(self.shape[:-2], other.shape[:-2])
        columns = other.shape[-1:] if other.rank > 1 else ()
        return self.g.MatMul(self, other, shape=(*batch, *self.shape[-2:-1], *columns))

    def __add__(self, other: Operand) -> Value:
        return self.g.Add(self, other)

    def __radd__(self, other: Operand) -> Value:
        return self.g.Add(other, self)

    def __sub__(self, other: Operand) -> Value:
        return self.g.Sub(self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.g.Sub(other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.g.Mul(self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self.g.Mul(other, self)

    def __truediv__(self, other: Operand) -> Value:
        """ONNX's Div, which like C truncates the quotient of integers."""
        return self.g.Div(self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.g.Div(other, self)

    def __neg__(self) -> Value:
        return self.g.Neg(self)

    def __lt__(self, other: Operand) -> Value:
        return self.g.Less(self, other)

    def __le__(self, other: Operand) -> Value:
        return self.g.LessOrEqual(self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.g.Greater(self, other)

    def __ge__(self, other: Operand) -> Value:
        return self.g.GreaterOrEqual(self, other)

    def __and__(self, other: Operand) -> Value:
        return self.g.And(self, other)

    def __or__(self, other: Operand) -> Value:
        return self.g.Or(self, other)

    def __invert__(self) -> Value:
        return self.g.Not(self)


def _span_length(g: Builder, span: slice, size: Dim, clamp: bool) -> Dim:
    if not any(isinstance(part, Size) for part in (size, span.start, span.stop)):
        return len(range(g.axes.fixed(size))[span])
    step = span.step or 1
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def position(bound: Dim | None, default: Dim) -> Dim:
        if bound is None or isinstance(bound, Size):
            return default if bound is None else bound
        place = bound + size if bound < 0 else bound
        if not clamp or (g.axes.at_least(place, lowest) and g.axes.at_least(highest, place)):
            return place
        return maximum(place, lowest) if bound < 0 else minimum(place, highest)

    if step > 0:
        extent = position(span.stop, highest) - position(span.start, lowest)
    else:
        extent = position(span.start, highest) - position(span.stop, lowest)
    may_cross = clamp and None not in (span.start, span.stop) and not g.axes.at_least(extent, 0)
    if may_cross or isinstance(extent, int):
        extent = maximum(extent, 0)
    return ceil_div(extent, abs(step))
