"""A second copy of a loaded model, from which any value can be fetched."""

import io
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx
import onnxruntime
from onnx import NodeProto, helper

from symserve.arrays import Array
from symserve.errors import ModelError
from symserve.metadata import Place
from symserve.ops.providers import open_session
from symserve.runtime.monitoring.reductions import OLDEST_OPSET
from symserve.runtime.monitoring.weights import read_apart
from symserve.runtime.session import Session, file_stamp

FLOATS = {"float16", "float", "double"}
_NUMBERS = {"bool", *FLOATS, *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class Tap:
    """A session that returns the given values."""

    def __init__(
        self,
        engine: onnxruntime.InferenceSession,
        weights: Mapping[str, Array],
        values: Sequence[str],
    ) -> None:
        self.engine, self._weights, self._values = engine, weights, values

    def run(
        self, feed: Mapping[str, Array], options: onnxruntime.RunOptions | None = None
    ) -> dict[str, Array]:
        results = self.engine.run(self._values, {**self._weights, **feed}, options)
        return dict(zip(self._values, results, strict=True))


class Twin:
    """Its weights are fed as inputs, so onnxruntime makes no copy of them, in any of its taps.

    Weights in external files are mapped from there, as they are for the original.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._model, self.weights = _read(session)
        graph = self._model.graph
        self.producers = {name: node for node in graph.node for name in node.output if name}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in operands(node):
                self.readers[name].append(node)
        self.constants = [tensor.name for tensor in graph.initializer]
        # onnxruntime knows the results of operators that onnx's own inference does not.
        ends = self.tap([*self.producers, *self.constants, *session.inputs]).engine.get_outputs()
        #: The element type of each value that is a tensor of numbers.
        self.kinds: dict[str, str] = {
            end.name: kind
            for end in ends
            if (kind := end.type.removeprefix("tensor(").removesuffix(")")) in _NUMBERS
        }

    def layers(self) -> dict[str, Place | None]:
        """In order: MXNet's if the model was converted, or else whatever its inputs reach."""
        if stated := self._session.metadata.layers:
            return {
                name: place if place and place.value in self.kinds else None
                for name, place in stated.items()
            }
        reached, pending = set[str](), list(self._session.inputs)
        while pending:
            made = {name for node in self.readers[pending.pop()] for name in node.output if name}
            pending += made - reached
            reached |= made
        return {n: Place(n) for n in self.producers if n in reached and n in self.kinds}

    def tap(self, values: Collection[str], additions: Mapping[str, list[NodeProto]] = {}) -> Tap:
        """`additions` are nodes to run on a value as soon as it is made, so that it can go."""
        model, wanted = onnx.ModelProto(), list(dict.fromkeys(values))
        model.CopyFrom(self._model)
        del model.graph.node[:]
        for node in self._model.graph.node:
            added = (each for name in node.output for each in additions.get(name, ()))
            model.graph.node.extend([node, *added])
        for name in additions.keys() - self.producers.keys():
            model.graph.node.extend(additions[name])
        present = {value.name for value in model.graph.output}
        inputs = {value.name: value for value in model.graph.input}
        model.graph.output.extend(
            inputs.get(name) or helper.make_empty_tensor_value_info(name)
            for name in wanted
            if name not in present
        )
        engine, _ = open_session(
            model.SerializeToString(),
            self._session.device,
            1,
            optimize=False,
            adjust=self._adjust,
        )
        return Tap(engine, self.weights, wanted)

    def _adjust(self, options: onnxruntime.SessionOptions) -> None:
        # Free each tensor after its last use, and hold nothing between runs.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # that of the nodes
        options.add_session_config_entry("session.disable_prepacking", "1")
        if path := self._session.path:
            options.add_session_config_entry(_WEIGHTS_FOLDER, str(path.parent))


def operands(node: NodeProto) -> Iterator[str]:
    """With those that the bodies of a loop or a branch take from outside, among other names."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.HasField("g"):
            for inner in attribute.g.node:
                yield from operands(inner)


def in_layout(array: Array, axes: Sequence[int] | None) -> Array:
    """For a user's function, which must not be able to change the array."""
    view = array.transpose(axes) if axes else array.view()
    view.flags.writeable = False
    return view


def _read(session: Session) -> tuple[onnx.ModelProto, dict[str, Array]]:
    if session.path:
        _check_unchanged(session)
        with session.path.open("rb") as file:
            model, weights = read_apart(file)
        _check_unchanged(session)
    else:
        model, weights = read_apart(io.BytesIO(session.graph().SerializeToString()))
    opsets = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if not opsets:
        model.opset_import.append(helper.make_opsetid("", OLDEST_OPSET))
    elif max(opsets) < OLDEST_OPSET:
        model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    return model, weights


def _check_unchanged(session: Session) -> None:
    if not (session.path and session.path.is_file() and file_stamp(session.path) == session.stamp):
        raise ModelError(f"{session.path} has changed since it was loaded")
