"""Read a model with its large weights apart, as arrays.

Parsing the file whole would hold every weight twice, and the GIL for as long as that takes.
"""

import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto, helper

from symserve.arrays import Array

#: A smaller constant may be a shape or another setting, which has to stay in the graph.
_LARGE_BYTES = 4096
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class _Span(NamedTuple):
    start: int
    end: int


def read_apart(file: io.BufferedIOBase) -> tuple[ModelProto, dict[str, Array]]:
    """The model, in which each large weight has become an input, and the values of those."""
    model, weights = ModelProto(), {}
    whole = _Span(0, file.seek(0, io.SEEK_END))
    for graph in _merge_all_but(ModelProto.GRAPH_FIELD_NUMBER, file, whole, model):
        for span in _merge_all_but(GraphProto.INITIALIZER_FIELD_NUMBER, file, graph, model.graph):
            tensor = TensorProto()
            data = list(_merge_all_but(TensorProto.RAW_DATA_FIELD_NUMBER, file, span, tensor))
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            for start, end in data[-1:]:
                file.seek(start)
                if end - start >= _LARGE_BYTES and dtype.isbuiltin == 1:
                    content = np.empty(end - start, np.uint8)
                    file.readinto(content.data)
                    weights[tensor.name] = content.view(dtype).reshape(tensor.dims)
                else:
                    tensor.raw_data = file.read(end - start)
            if tensor.name not in weights:
                model.graph.initializer.append(tensor)
    listed = {value.name for value in model.graph.input}
    model.graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in weights.items()
        if name not in listed
    )
    return model, weights


def _merge_all_but(
    number: int,
    file: io.BufferedIOBase,
    span: _Span,
    message: onnx.ModelProto | GraphProto | TensorProto,
) -> Iterator[_Span]:
    """Parse a span of the file into `message`, but for one field, whose contents are yielded."""
    position = span.start
    while position < span.end:
        file.seek(position)
        tag = _varint(file)
        size = _varint(file) if tag & 7 in (_VARINT, _SIZED) else _FIXED_BYTES[tag & 7]
        content = _Span(file.tell(), file.tell() + (0 if tag & 7 == _VARINT else size))
        if tag >> 3 == number:
            yield content
        else:
            file.seek(position)
            message.MergeFromString(file.read(content.end - position))
        position = content.end


def _varint(file: io.BufferedIOBase) -> int:
    number = shift = 0
    while (byte := file.read(1)[0]) & 0x80:
        number |= (byte & 0x7F) << shift
        shift += 7
    return number | byte << shift
