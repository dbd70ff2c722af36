"""Write a model to disk without holding a second copy of its weights."""

from pathlib import Path

import onnx
import onnx_ir as ir

#: Protobuf cannot read a larger message.
MAX_FILE_BYTES = 2**31 - 1
_GRAPH_TAG = bytes([onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2])


def fits_one_file(model: ir.Model) -> bool:
    weights = (value.const_value for value in model.graph.initializers.values())
    return (
        sum(weight.nbytes for weight in weights if weight) + 1000 * len(model.graph)
        <= MAX_FILE_BYTES
    )


def write_model(model: ir.Model, path: Path) -> None:
    """Empties the model of its weights as it goes. Past 2 GB they go to `<path>.data`."""
    weights = model.graph.initializers
    if not fits_one_file(model):
        ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
        return
    # Protobuf joins repeated fields, so the graph can be serialized one weight at a time.
    parts = []
    for name in list(weights):
        value, part = weights.pop(name), onnx.GraphProto()
        assert value.const_value is not None
        ir.serde.serialize_tensor_into(part.initializer.add(), value.const_value)
        part.initializer[0].name = name
        value.const_value = None
        parts.append(part.SerializeToString())
    outline = ir.to_proto(model)
    parts.insert(0, outline.graph.SerializeToString())
    outline.ClearField("graph")
    with path.open("wb") as file:
        file.writelines(
            [outline.SerializeToString(), _GRAPH_TAG, _varint(sum(map(len, parts))), *parts]
        )


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])
