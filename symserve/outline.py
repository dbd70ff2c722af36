"""Read an ONNX file around its weights.

Parsing it whole would hold every weight twice, and the GIL for as long as that takes.
"""

import io
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from symserve.errors import ModelError

#: Far more than a shape or another setting takes, in any encoding.
_LARGE_BYTES = 1 << 16
_DATA_FIELDS = (TensorProto.RAW_DATA_FIELD_NUMBER, TensorProto.FLOAT_DATA_FIELD_NUMBER)
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Span(NamedTuple):
    start: int
    end: int


def read_outline(path: Path) -> ModelProto:
    """The model, in which each large weight has its name, type and shape, but no values."""
    return outline_and_gaps(path)[0]


def outline_and_gaps(path: Path) -> tuple[ModelProto, dict[str, Span]]:
    """With the place in the file of each weight whose values were left out."""
    model, gaps = ModelProto(), {}
    with path.open("rb") as file:
        try:
            for span in weight_spans(file, model):
                skipped = _DATA_FIELDS if span.end - span.start > _LARGE_BYTES else ()
                weight = model.graph.initializer.add()
                if list(merge_all_but(skipped, file, span, weight)):
                    gaps[weight.name] = span
        except (DecodeError, LookupError):
            raise ModelError(f"{path} is not a complete ONNX file") from None
    return model, gaps


def weight_spans(file: io.BufferedIOBase, model: ModelProto) -> Iterator[Span]:
    """Parse the file into `model`, but for the graph's initializers, whose places are yielded."""
    whole = Span(0, file.seek(0, io.SEEK_END))
    for graph in merge_all_but([ModelProto.GRAPH_FIELD_NUMBER], file, whole, model):
        yield from merge_all_but([GraphProto.INITIALIZER_FIELD_NUMBER], file, graph, model.graph)


def merge_all_but(
    numbers: Collection[int],
    file: io.BufferedIOBase,
    span: Span,
    message: ModelProto | GraphProto | TensorProto,
) -> Iterator[Span]:
    """Parse a span of the file into `message`, but for some fields, whose contents are yielded."""
    position = span.start
    while position < span.end:
        file.seek(position)
        tag = _varint(file)
        size = _varint(file) if tag & 7 in (_VARINT, _SIZED) else _FIXED_BYTES[tag & 7]
        content = Span(file.tell(), file.tell() + (0 if tag & 7 == _VARINT else size))
        if content.end > span.end:
            raise DecodeError("a field ends after the message that holds it")
        if tag >> 3 in numbers and tag & 7 == _SIZED:
            yield content
        else:
            file.seek(position)
            message.MergeFromString(file.read(content.end - position))
        position = content.end


def _varint(file: io.BufferedIOBase) -> int:
    number = 0
    for shift in range(0, 70, 7):
        number |= ((byte := file.read(1)[0]) & 0x7F) << shift
        if byte < 0x80:
            return number
    raise DecodeError("a number is too long")
