"""Operators that change a tensor's shape and keep the order of its elements."""

from collections import deque
from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import Literal

from symserve.converter.attributes import INT64, Ints
from symserve.converter.builder import Builder
from symserve.converter.registry import lowering, numbered
from symserve.converter.sizes import Dim, Shape, product
from symserve.converter.symbol import Node
from symserve.converter.value import Value
from symserve.errors import ConversionError


class Code(Enum):
    """What an entry of a target shape may ask for, other than a size or -1."""

    COPY = auto()
    COPY_REST = auto()
    DROP = auto()
    MERGE = auto()
    SPLIT = auto()


_CLASSIC_CODES = {0: Code.COPY, -2: Code.COPY_REST, -3: Code.MERGE, -4: Code.SPLIT}
_NUMPY_CODES = {-2: Code.COPY, -3: Code.DROP, -4: Code.COPY_REST, -5: Code.MERGE, -6: Code.SPLIT}


@lowering("Reshape", "reshape")
def reshape(
    g: Builder,
    data: Value,
    *,
    shape: Ints | None = (),
    reverse: bool = False,
    target_shape: Ints | None = (),
    keep_highest: bool = False,
) -> Value:
    if shape:
        return _reshape_by_codes(data, shape, _CLASSIC_CODES, reverse)
    if not target_shape:
        raise ConversionError("it has neither shape nor target_shape")
    kept = data.shape[:1] if keep_highest else ()
    return data.reshape(*kept, *(size or -1 for size in target_shape[len(kept) :]))


@lowering("_np_reshape", "_npx_reshape", "_npi_reshape")
def numpy_reshape(
    g: Builder, data: Value, *, newshape: Ints, reverse: bool = False, order: Literal["C"] = "C"
) -> Value:
    return _reshape_by_codes(data, newshape, _NUMPY_CODES, reverse)


@lowering("_contrib_dynamic_reshape")
def dynamic_reshape(g: Builder, data: Value, shape: Value) -> Value:
    if shape.constant is None:
        raise ConversionError("its shape must not depend on the model's inputs")
    return reshape(g, data, shape=tuple(map(int, shape.constant)))


@lowering("Flatten", "flatten", "_npx_batch_flatten")
def flatten(g: Builder, data: Value) -> Value:
    return data.reshape(data.shape[0], product(data.shape[1:]))


@lowering("reshape_like", "_npx_reshape_like")
def reshape_like(
    g: Builder,
    lhs: Value,
    rhs: Value,
    *,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
) -> Value:
    shape = list(lhs.shape)
    shape[lhs_begin:lhs_end] = rhs.shape[rhs_begin:rhs_end]
    return lhs.reshape(*shape)


@lowering("expand_dims", "_npi_expand_dims")
def expand_dims(g: Builder, data: Value, *, axis: int) -> Value:
    return g.Unsqueeze(data, [data.axis(axis, new=1)])


@lowering("squeeze")
def squeeze(g: Builder, data: Value, *, axis: Ints | None = None) -> Value:
    squeezed = numpy_squeeze(g, data, axis=axis)
    return squeezed if squeezed.rank else squeezed[None]


@lowering("_np_squeeze", "_npi_squeeze")
def numpy_squeeze(g: Builder, data: Value, *, axis: Ints | None = None) -> Value:
    if axis is not None:
        return drop_axes(data, {data.axis(each) for each in axis})
    units = [
        index
        for index, size in enumerate(data.shape)
        if not g.axes.at_least(size, 2) and g.axes.fixed(size, "squeeze without an axis") == 1
    ]
    return drop_axes(data, units)


@lowering(
    *(f"_{prefix}_atleast_{rank}d" for prefix in ("np", "npi") for rank in (1, 2, 3)),
    ignore={"num_args"},
    outputs=lambda node: numbered(len(node.inputs)),
)
def at_least_nd(g: Builder, *arrays: Value, node: Node) -> list[Value]:
    return [with_rank(array, int(node.op[-2])) for array in arrays]


@lowering("shape_array", "_npx_shape_array")
def shape_array(g: Builder, data: Value) -> Value:
    return g.tensor(data.shape, INT64)


@lowering("size_array")
def size_array(g: Builder, data: Value) -> Value:
    return g.tensor([data.size], INT64)


def with_rank(data: Value, rank: int) -> Value:
    """NumPy's atleast_1d, atleast_2d and atleast_3d. A third axis is added last, others first."""
    while data.rank < rank:
        data = data[..., None] if data.rank == 2 else data[None]
    return data


def drop_axes(data: Value, axes: Collection[int]) -> Value:
    """Remove axes, each of which must have size 1."""
    data = data.expect([1 if axis in axes else None for axis in range(data.rank)], "its input")
    shape = [size for axis, size in enumerate(data.shape) if axis not in axes]
    return data.g.Squeeze(data, sorted(axes), shape=shape) if axes else data


def _reshape_by_codes(data: Value, target: Ints, codes: Mapping[int, Code], reverse: bool) -> Value:
    order = slice(None, None, -1 if reverse else 1)
    return data.reshape(*_decode(data.g, data.shape[order], target[order], codes)[order])


def _decode(g: Builder, shape: Shape, target: Ints, codes: Mapping[int, Code]) -> list[Dim]:
    """Read the target from the left, while each entry uses up axes of the source."""
    source, entries = deque(shape), iter(target)
    result: list[Dim] = []
    for entry in entries:
        match codes.get(entry):
            case Code.COPY:
                result.append(source.popleft())
            case Code.COPY_REST:
                result += source
                source.clear()
            case Code.DROP:
                g.axes.equate(source.popleft(), 1, "a dropped axis and 1")
            case Code.MERGE:
                result.append(source.popleft() * source.popleft())
            case Code.SPLIT:
                result += _split(g, source.popleft(), next(entries, 0), next(entries, 0))
            case None:
                result.append(entry)
                if source:
                    source.popleft()
    return result


def _split(g: Builder, size: Dim, outer: int, inner: int) -> Shape:
    if outer == -1 and inner > 0:
        return g.axes.divide(size, inner), inner
    if inner == -1 and outer > 0:
        return outer, g.axes.divide(size, outer)
    if min(outer, inner) < 1:
        raise ConversionError(f"an axis cannot be split into {outer} and {inner}")
    g.axes.equate(size, outer * inner, "a split axis and its parts")
    return outer, inner
