"""Operators on a batch of padded sequences, each with a length of its own."""

from typing import Literal

from symserve.converter.attributes import INT64
from symserve.converter.builder import Builder
from symserve.converter.lowering.constants import coordinates
from symserve.converter.lowering.reshaping import drop_axes
from symserve.converter.registry import lowering
from symserve.converter.value import Value
from symserve.errors import ConversionError


@lowering("SequenceMask", "_npx_sequence_mask")
def sequence_mask(
    g: Builder,
    data: Value,
    sequence_length: Value | None = None,
    *,
    use_sequence_length: bool = False,
    value: float = 0,
    axis: Literal[0, 1] = 0,
) -> Value:
    if not use_sequence_length:
        return data
    lengths = _along_batch(_lengths(data, sequence_length, axis), data, axis)
    return g.Where(coordinates(g, data.shape, axis) < lengths, data, value)


@lowering("SequenceLast", "_npx_sequence_last")
def sequence_last(
    g: Builder,
    data: Value,
    sequence_length: Value | None = None,
    *,
    use_sequence_length: bool = False,
    axis: Literal[0, 1] = 0,
) -> Value:
    if not use_sequence_length:
        return data[:, -1] if axis else data[-1]
    last = _along_batch(_lengths(data, sequence_length, axis) - 1, data, axis)
    steps = last.broadcast_to(*data.shape_with(axis, 1))
    return drop_axes(g.GatherElements(data, steps, axis=axis, shape=steps.shape), [axis])


@lowering("SequenceReverse", "_npx_sequence_reverse")
def sequence_reverse(
    g: Builder,
    data: Value,
    sequence_length: Value | None = None,
    *,
    use_sequence_length: bool = False,
    axis: Literal[0] = 0,
) -> Value:
    if not use_sequence_length:
        return data[::-1]
    # To reverse one step changes as little as to reverse none, and every engine supports it.
    lengths = g.Clip(_lengths(data, sequence_length, axis), 1)
    return g.ReverseSequence(data, lengths, time_axis=0, batch_axis=1, shape=data.shape)


def _lengths(data: Value, lengths: Value | None, time_axis: int) -> Value:
    if lengths is None:
        raise ConversionError("use_sequence_length needs a second input, sequence_length")
    return lengths.expect([data.shape[1 - time_axis]], "sequence_length").astype(INT64)


def _along_batch(vector: Value, data: Value, time_axis: int) -> Value:
    return data.g.Unsqueeze(vector, [axis for axis in range(data.rank) if axis != 1 - time_axis])
