"""Operators that put a border around a tensor."""

from typing import Literal

from symserve.converter.attributes import Ints
from symserve.converter.builder import Builder
from symserve.converter.registry import lowering
from symserve.converter.sizes import maximum
from symserve.converter.value import Value
from symserve.errors import ConversionError


@lowering("Pad", "pad", "_npx_pad")
def pad(
    g: Builder,
    data: Value,
    *,
    mode: Literal["constant", "edge", "reflect"],
    pad_width: Ints,
    constant_value: float = 0,
) -> Value:
    widths = _pairs(data, pad_width)
    shape = tuple(size + sum(width) for size, width in zip(data.shape, widths, strict=True))
    if shape == data.shape:
        return data
    for size, width in zip(data.shape, widths, strict=True):
        if mode == "reflect" and isinstance(size, int) and max(width) >= size:
            raise ConversionError(f"an axis of size {size} is too short to reflect {max(width)}")
    fill = constant_value if mode == "constant" and constant_value else None
    return g.Pad(data, pad_width[::2] + pad_width[1::2], fill, mode=mode, shape=shape)


@lowering("_npi_pad")
def numpy_pad(
    g: Builder,
    data: Value,
    *,
    pad_width: tuple[int | Ints, ...],
    mode: Literal["constant", "edge", "reflect", "symmetric", "maximum", "minimum"] = "constant",
    constant_value: float = 0,
    constant_values: float = 0,  # MXNet 2's name for it
    reflect_type: Literal["even"] = "even",
) -> Value:
    flat = tuple(n for item in pad_width for n in (item if isinstance(item, tuple) else [item]))
    if mode in ("constant", "edge"):
        fill = constant_value or constant_values
        return pad(g, data, mode=mode, pad_width=flat, constant_value=fill)
    for axis, (before, after) in enumerate(_pairs(data, flat)):
        if not before + after:
            continue
        if mode in ("reflect", "symmetric"):
            data = _mirrored(data, axis, before, after, repeat_edge=mode == "symmetric")
        else:
            extreme = (g.ReduceMax if mode == "maximum" else g.ReduceMin)(data, [axis])
            ends = [extreme.broadcast_to(*data.shape_with(axis, n)) for n in (before, after)]
            data = g.concat([ends[0], data, ends[1]], axis)
    return data


def _pairs(data: Value, flat: Ints) -> list[tuple[int, int]]:
    if len(flat) != 2 * data.rank or min(flat, default=0) < 0:
        raise ConversionError(f"pad_width needs two widths, 0 or more, for each axis of {data}")
    return list(zip(flat[::2], flat[1::2], strict=True))


def _mirrored(data: Value, axis: int, before: int, after: int, *, repeat_edge: bool) -> Value:
    """Walk to and fro along the axis, which unlike ONNX's Pad suits a border of any width."""
    g, size = data.g, data.shape[axis]
    period = 2 * size if repeat_edge else maximum(2 * size - 2, 1)
    phase = g.Mod(g.arange(before + size + after) - before, period)
    return g.Gather(data, g.Min(phase, period - int(repeat_edge) - phase), axis=axis)
