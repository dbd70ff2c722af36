"""Operators that join tensors, and that split them."""

from collections.abc import Sequence
from itertools import pairwise

from symserve.converter.attributes import Ints, parse_attribute
from symserve.converter.builder import Builder
from symserve.converter.lowering.reshaping import drop_axes, with_rank
from symserve.converter.registry import lowering, numbered
from symserve.converter.sizes import Dim
from symserve.converter.symbol import Node
from symserve.converter.value import Value
from symserve.errors import ConversionError

_MAX_PARTS = 1 << 16


@lowering(
    *("Concat", "concat", "_sparse_concat", "_rnn_param_concat", "_npi_rnn_param_concat"),
    ignore={"num_args"},
)
def concat(g: Builder, *data: Value, dim: int | None = 1) -> Value:
    if dim is None:
        return g.concat([part.reshape(-1) for part in data], 0)
    return g.concat(data, dim)


@lowering("_npi_concatenate", outputs=["out"], ignore={"num_args"})
def concatenate(
    g: Builder, *data: Value, node: Node, axis: int | None = 0, dim: int | None = None
) -> Value:
    """Releases differ in what they call the axis."""
    return concat(g, *data, dim=dim if "dim" in node.attrs else axis)


@lowering("stack", "_npi_stack", ignore={"num_args"})
def stack(g: Builder, *data: Value, axis: int = 0) -> Value:
    return g.stack(data, data[0].axis(axis, new=1))


@lowering("_npi_vstack", ignore={"num_args"})
def vstack(g: Builder, *data: Value) -> Value:
    return g.concat([with_rank(part, 2) for part in data], 0)


@lowering("_npi_hstack", outputs=["out"], ignore={"num_args", "dim"})
def hstack(g: Builder, *data: Value) -> Value:
    return g.concat([with_rank(part, 1) for part in data], int(data[0].rank > 1))


@lowering("_npi_dstack", outputs=["out"], ignore={"num_args", "dim"})
def dstack(g: Builder, *data: Value) -> Value:
    return g.concat([with_rank(part, 3) for part in data], 2)


@lowering("_npi_column_stack", ignore={"num_args"})
def column_stack(g: Builder, *data: Value) -> Value:
    return g.concat([part.reshape(-1, 1) if part.rank < 2 else part for part in data], 1)


def _part_count(node: Node) -> int:
    """How many outputs a split has. Its names are asked for before it is lowered."""
    try:
        count = parse_attribute(node.attrs.get("num_outputs", node.attrs.get("sections", "0")), int)
        count = count or len(parse_attribute(node.attrs.get("indices", "()"), Ints))
    except ValueError:
        count = 0
    if not 1 <= count <= _MAX_PARTS:
        raise ConversionError(f"{node.name!r} must split into between 1 and {_MAX_PARTS} parts")
    return int(count)


@lowering(
    *("SliceChannel", "split", "_npx_slice_channel"),
    ignore={"num_outputs"},
    outputs=lambda node: [f"output{index}" for index in range(_part_count(node))],
)
def slice_channel(
    g: Builder, data: Value, *, node: Node, axis: int = 1, squeeze_axis: bool = False
) -> list[Value]:
    count, size = _part_count(node), data.shape[data.axis(axis)]
    if squeeze_axis:
        size = g.axes.equate(size, count, "a squeezed axis and num_outputs")
    return _split(data, axis, [g.axes.divide(size, count)] * count, squeeze_axis)


@lowering(
    *("_split_v2", "_npi_split", "_npi_array_split", "_npi_hsplit", "_npi_dsplit"),
    outputs=lambda node: numbered(_part_count(node)),
)
def split_at(
    g: Builder,
    data: Value,
    *,
    node: Node,
    indices: Ints = (),
    axis: int = 1,
    squeeze_axis: bool = False,
    sections: int = 0,
) -> list[Value]:
    axis = {"_npi_hsplit": int(data.rank > 1), "_npi_dsplit": 2}.get(node.op, axis)
    size = data.shape[data.axis(axis)]
    if sections and squeeze_axis:
        size = g.axes.equate(size, sections, "a squeezed axis and sections")
    if sections:  # the first parts take what is left over
        lengths = [(size + later) // sections for later in reversed(range(_part_count(node)))]
        return _split(data, axis, lengths, squeeze_axis)
    bounds: list[Dim] = [*indices, size]
    lengths = [stop - start for start, stop in pairwise(bounds)]
    if indices[0] != 0 or any(isinstance(length, int) and length < 0 for length in lengths):
        raise ConversionError(
            f"indices={indices} do not ascend from 0 within an axis of size {size}"
        )
    return _split(data, axis, lengths, squeeze_axis)


def _split(data: Value, axis: int, lengths: Sequence[Dim], squeeze: bool) -> list[Value]:
    axis, parts = data.axis(axis), [data]
    if len(lengths) > 1:
        shapes = [data.shape_with(axis, length) for length in lengths]
        parts = data.g.multi("Split", len(lengths), data, lengths, axis=axis, shapes=shapes)
    return [drop_axes(part, [axis]) for part in parts] if squeeze else parts
