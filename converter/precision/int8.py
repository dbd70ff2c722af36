"""Quantize to int8, in ONNX's standard QDQ form, with onnxruntime's quantizer."""

import copy
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import onnx
from msgspec.structs import replace
from onnxruntime import quantization
from onnxruntime.quantization import QDQQuantizer, QuantType

from symserve.converter.samples import Feed
from symserve.device import Device
from symserve.metadata import KEY, Metadata, Place
from symserve.ops.providers import open_session
from symserve.ops.standard import names

_DENSE = names("Gemm MatMul")
#: Quantized only among convolutions, where that saves leaving int8 and coming back.
_FOLLOWING = names("Add AveragePool Clip Concat GlobalAveragePool MaxPool Relu")
_QUANTIZED = sorted({"Conv", *_DENSE, *_FOLLOWING})
_LARGEST = 1e38


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, samples: Sequence[Feed]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> Feed | None:
        return next(self._samples, None)


class Int8:
    def __init__(self, model: onnx.ModelProto, samples: Sequence[Feed]) -> None:
        self._model = model
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, file := Path(folder, "model.onnx"))
            tapped = str(Path(folder, "tapped.onnx"))
            calibrator = quantization.MinMaxCalibrater(file, _QUANTIZED, tapped)
            calibrator.augment_graph()
            calibrator.infer_session, _ = open_session(  # its own would lack custom operators
                tapped, Device("cpu"), threads=0, optimize=False, selectors=False
            )
            calibrator.collect_data(_Reader(samples))
            self._ranges = calibrator.compute_data()
        # A mask holds infinities, or numbers so far apart that no scale spans them.
        self._ranges.data = {
            name: seen
            for name, seen in self._ranges.items()
            if all(abs(bound) < _LARGEST for bound in seen.range_value)
        }

    def apply(self, nodes: Collection[str]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        if not (chosen := _quantizable(model.graph, nodes, self._ranges.data)):
            return model
        quantizer = QDQQuantizer(
            model,
            per_channel=True,
            # Without VNNI, x86 adds pairs of products in 16 bits. Weights of 7 bits cannot
            # saturate that, so the file gives the same results on any processor.
            reduce_range=True,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=copy.deepcopy(self._ranges),  # the quantizer adjusts them
            nodes_to_quantize=chosen,
            nodes_to_exclude=[],
            op_types_to_quantize=_QUANTIZED,
            extra_options={"OpTypesToExcludeOutputQuantization": sorted(_DENSE)},
        )
        result: onnx.ModelProto = quantizer.quantize_model()
        quantizer.model.topological_sort()
        result.producer_name, result.producer_version = (
            self._model.producer_name,
            self._model.producer_version,
        )
        _follow_layers(result)
        return result


def _quantizable(
    graph: onnx.GraphProto, allowed: Collection[str], calibrated: Collection[str]
) -> list[str]:
    weights = {t.name: t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    axes: dict[str, int] = {}
    chosen, quantized = [], set[str]()
    for node in graph.node:
        if node.name not in allowed or node.domain:
            continue
        if node.op_type in _FOLLOWING:
            suits = bool(quantized.intersection(node.input))
        else:  # a weight that two layers share has one set of scales
            axis = _channel_axis(node, weights)
            suits = axis is not None and axes.setdefault(node.input[1], axis) == axis
        results = [] if node.op_type in _DENSE else node.output[:1]
        if suits and all(n in calibrated or n in weights for n in (node.input[0], *results)):
            chosen.append(node.name)
            quantized.update(results)
    return chosen


def _channel_axis(node: onnx.NodeProto, weights: Mapping[str, onnx.TensorProto]) -> int | None:
    """Where a layer's weight has its output channels, if the quantizer can scale it by them."""
    if node.op_type not in ("Conv", *_DENSE) or node.input[1] not in weights:
        return None
    shape = weights[node.input[1]].dims
    if node.op_type == "Conv":
        return 0
    axis = 0 if any(each.name == "transB" and each.i for each in node.attribute) else 1
    biases = (weights[name].dims for name in node.input[2:] if name in weights)
    return axis if len(shape) == 2 and all(bias == [shape[axis]] for bias in biases) else None


def _follow_layers(model: onnx.ModelProto) -> None:
    """A quantized layer's value is the one that comes out of its DequantizeLinear."""
    made = {name for node in model.graph.node for name in node.output}

    def moved(place: Place) -> Place | None:
        candidates = (f"{place.value}_DequantizeLinear_Output", place.value)
        return next((replace(place, value=name) for name in candidates if name in made), None)

    for entry in model.metadata_props:
        if entry.key == KEY:
            metadata = Metadata.read({KEY: entry.value})
            layers = {name: place and moved(place) for name, place in metadata.layers.items()}
            entry.value = replace(metadata, layers=layers).properties()[KEY]
