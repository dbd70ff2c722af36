"""Write a model to disk without holding a second copy of its weights."""

from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

#: Protobuf cannot read a larger message.
MAX_FILE_BYTES = 2**31 - 1
#: A tensor stands for its bytes, which are made only as they are written.
Part: TypeAlias = "bytes | ir.Tensor[Any]"


def fits_one_file(model: ir.Model) -> bool:
    weights = (value.const_value for value in model.graph.initializers.values())
    return (
        sum(weight.nbytes for weight in weights if weight) + 1000 * len(model.graph)
        <= MAX_FILE_BYTES
    )


def write_model(model: ir.Model, path: Path) -> None:
    """Past 2 GB, the weights go to `<path>.data`."""
    if not fits_one_file(model):
        ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
        return
    weights = dict(model.graph.initializers)
    model.graph.initializers.clear()
    outline = ir.to_proto(model)
    model.graph.initializers.update(weights)
    # Protobuf joins repeated fields, so the graph can be written one weight at a time.
    parts: list[Part] = [outline.graph.SerializeToString()]
    for name, value in weights.items():
        assert value.const_value is not None
        parts += _initializer(name, value.const_value)
    outline.ClearField("graph")
    with path.open("wb") as file:
        file.write(outline.SerializeToString())
        for part in _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, parts):
            file.write(part if isinstance(part, bytes) else part.tobytes())


def _initializer(name: str, tensor: ir.TensorProtocol) -> list[Part]:
    data: list[Part] = []
    if isinstance(tensor, ir.Tensor) and tensor.dtype != ir.DataType.STRING:
        proto = onnx.TensorProto(dims=tensor.shape.numpy(), data_type=tensor.dtype)
        data = _field(proto.RAW_DATA_FIELD_NUMBER, [tensor])
    else:
        proto = ir.serde.serialize_tensor(tensor)
    proto.name = name
    return _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, [proto.SerializeToString(), *data])


def _field(number: int, parts: list[Part]) -> list[Part]:
    size = sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)
    return [_varint(number << 3 | 2) + _varint(size), *parts]


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])
