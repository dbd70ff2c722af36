"""Run a stripped copy of a model to see the shape of every tensor in it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from symserve.arrays import Array
from symserve.device import Device
from symserve.ops.providers import open_session

#: A larger constant is a weight, whose values decide no shape.
_MAX_SETTING_SIZE = 1024
_TAP = "symserve:shape:"


@dataclass(frozen=True)
class Trace:
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, Array]


class Tracer:
    """Takes the model apart, so give it a copy. `values` names the tensors to fetch whole."""

    def __init__(
        self, model: onnx.ModelProto, folder: Path, values: Collection[str], threads: int
    ) -> None:
        graph = model.graph
        self._values = list(values)
        self._names = [name for node in graph.node for name in node.output if name]
        self._known = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        _replace_weights(graph, folder)
        graph.node.extend(helper.make_node("Shape", [name], [_TAP + name]) for name in self._names)
        self._taps = [_TAP + name for name in self._names]
        _keep_only_types(graph)
        typed = {value.name: value for value in graph.value_info}
        graph.output.extend(
            typed.get(name) or helper.make_empty_tensor_value_info(name)
            for name in self._taps + self._values
        )
        if not any(opset.domain in ("", "ai.onnx") for opset in model.opset_import):
            model.opset_import.append(helper.make_opsetid("", 13))
        self._session, _ = open_session(
            model.SerializeToString(), Device("cpu"), threads, optimize=False, selectors=False
        )

    def run(self, feed: Mapping[str, Array]) -> Trace:
        results: Sequence[Array] = self._session.run(self._taps + self._values, feed)
        shapes = {name: tuple(r.tolist()) for name, r in zip(self._names, results, strict=False)}
        values = dict(zip(self._values, results[len(self._taps) :], strict=True))
        return Trace(self._known | {name: a.shape for name, a in feed.items()} | shapes, values)


def _keep_only_types(graph: onnx.GraphProto) -> None:
    """Drop the outputs and all that is stated of values, but for types that cannot be inferred."""
    custom = {name for node in graph.node if node.domain for name in node.output}
    types = [
        helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, None)
        for value in (*graph.value_info, *graph.output)
        if value.name in custom and value.type.tensor_type.elem_type
    ]
    del graph.output[:], graph.value_info[:]
    graph.value_info.extend(types)


def _replace_weights(graph: onnx.GraphProto, folder: Path) -> None:
    """Let nodes make the weights as they are needed, so that no second copy of them is held."""
    replaced = set()
    for tensor in graph.initializer:
        if math.prod(tensor.dims) > _MAX_SETTING_SIZE and tensor.data_type != tensor.STRING:
            replaced.add(tensor.name)
            one = np.ones(1, helper.tensor_dtype_to_np_dtype(tensor.data_type))
            shape = numpy_helper.from_array(np.array(tensor.dims, np.int64), _TAP + tensor.name)
            graph.node.append(
                helper.make_node("Expand", [f"{shape.name}:one", shape.name], [tensor.name])
            )
            graph.node.append(
                helper.make_node(
                    "Constant", [], [f"{shape.name}:one"], value=numpy_helper.from_array(one)
                )
            )
            tensor.CopyFrom(shape)
        elif external_data_helper.uses_external_data(tensor):
            external_data_helper.load_external_data_for_tensor(tensor, str(folder))
            tensor.data_location = tensor.DEFAULT
    inputs = [value for value in graph.input if value.name not in replaced]
    del graph.input[:]
    graph.input.extend(inputs)
