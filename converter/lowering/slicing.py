"""Operators that cut a block out of a tensor."""

from collections.abc import Sequence

from symserve.converter.attributes import Ints
from symserve.converter.builder import Builder
from symserve.converter.registry import lowering
from symserve.converter.sizes import Dim
from symserve.converter.value import Value
from symserve.errors import ConversionError

Bounds = tuple[int | None, ...]


@lowering("slice", "crop", "_npi_slice", "_npx_slice", "_sparse_slice")
def slice_(g: Builder, data: Value, *, begin: Bounds, end: Bounds, step: Bounds = ()) -> Value:
    return data.clamped(spans(begin, end, step))


@lowering("slice_axis")
def slice_axis(g: Builder, data: Value, *, axis: int, begin: int, end: int | None) -> Value:
    size = data.shape[data.axis(axis)]
    if isinstance(size, int) and size and (begin < -size or (end or 0) > size):
        raise ConversionError(f"{begin}:{end} is out of range for axis {axis} of {data}")
    result = data.narrow(axis, begin, end)
    if size != 0 and result.shape[axis] == 0:
        raise ConversionError(f"{begin}:{end} selects nothing from axis {axis} of {data}")
    return result


@lowering("slice_like", "_npx_slice_like")
def slice_like(g: Builder, data: Value, like: Value, *, axes: Ints | None = ()) -> Value:
    if not axes:
        like.expect([None] * data.rank, "shape_like")
    # A negative axis counts from the end of `data` in both tensors.
    chosen = set(map(data.axis, axes or range(data.rank)))
    sizes = [like.shape[axis] if axis in chosen else size for axis, size in enumerate(data.shape)]
    return block(data, [0] * data.rank, sizes)


@lowering("Crop", ignore={"num_args"})
def crop(
    g: Builder,
    data: Value,
    like: Value | None = None,
    *,
    offset: tuple[int, int] = (0, 0),
    h_w: tuple[int, int] = (0, 0),
    center_crop: bool = False,
) -> Value:
    batch, channels, height, width = data.expect([None] * 4, "data").shape
    rows, columns = h_w if like is None else like.expect([None] * 4, "crop_like").shape[2:]
    if like is None and min(h_w) < 1:
        raise ConversionError("it needs h_w or a second input")
    corner = ((height - rows) // 2, (width - columns) // 2) if center_crop else offset
    return block(data, (0, 0, *corner), (batch, channels, rows, columns))


def block(data: Value, corner: Sequence[Dim], sizes: Sequence[Dim]) -> Value:
    """The part that starts at `corner`, which must lie within the tensor."""
    cuts = []
    for start, size, whole in zip(corner, sizes, data.shape, strict=True):
        if any(isinstance(margin, int) and margin < 0 for margin in (start, whole - start - size)):
            raise ConversionError(f"{size} elements from {start} on exceed an axis of {data}")
        cuts.append(slice(start, start + size))
    return data[tuple(cuts)]


def spans(begin: Bounds, end: Bounds, step: Bounds) -> list[slice]:
    if 0 in step:
        raise ConversionError("a step is 0")
    # Some bindings save a step that was not given as (None,).
    steps = step if any(step) else (None,) * len(begin)
    return [slice(*span) for span in zip(begin, end, steps, strict=True)]
