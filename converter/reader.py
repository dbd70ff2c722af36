"""Read an ONNX file from any exporter, and each large weight only when it is asked for."""

from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from symserve.errors import ConversionError, ModelError
from symserve.outline import Span, outline_and_gaps


def read_model(path: Path) -> ir.Model:
    try:
        proto, gaps = outline_and_gaps(path)
        for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
            if any(
                t.HasField("map_type") for t in (value.type, value.type.sequence_type.elem_type)
            ):
                value.ClearField("type")  # onnx_ir has no maps
        model = ir.from_proto(proto)
        ir.external_data.set_base_dir(model.graph, path.absolute().parent)
    except ModelError:
        raise ConversionError("not an ONNX model, or not all of one") from None
    except (ValueError, onnx.checker.ValidationError, ir.serde.SerdeError) as error:
        raise ConversionError(f"not an ONNX model: {error}") from None
    if not model.graph.outputs:
        raise ConversionError("not an ONNX model: it has no outputs")
    for name, weight in model.graph.initializers.items():
        if name in gaps and (empty := weight.const_value) is not None:
            read = partial(_read_tensor, path, gaps[name])
            weight.const_value = ir.LazyTensor(
                read, empty.dtype, ir.Shape(empty.shape.numpy()), name=name
            )
    return model


def load_weights(model: ir.Model) -> None:
    """As arrays, so that each is held once, and is freed when a pass replaces it."""
    for name, weight in model.graph.initializers.items():
        if isinstance(lazy := weight.const_value, ir.LazyTensor):
            try:
                weight.const_value = ir.Tensor(lazy.numpy(), lazy.dtype, name=name)
            except (DecodeError, ValueError) as error:
                raise ConversionError(f"the weight {name!r} is damaged: {error}") from None
    ir.external_data.load_to_model(model)


def _read_tensor(path: Path, span: Span) -> ir.TensorProtocol:
    with path.open("rb") as file:
        file.seek(span.start)
        proto = onnx.TensorProto.FromString(file.read(span.end - span.start))
    return ir.serde.deserialize_tensor(proto)
