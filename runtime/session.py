"""One loaded model."""

import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime
from numpy.typing import ArrayLike

from symserve.arrays import Array
from symserve.device import Device
from symserve.errors import InputError, ModelError
from symserve.metadata import Metadata
from symserve.ops.engine import ENGINE_ERRORS, engine_message
from symserve.ops.providers import open_session
from symserve.runtime.cpus import usable_cpus
from symserve.runtime.tensors import TensorSpec

if TYPE_CHECKING:
    import onnx

#: Warm-up runs on made-up inputs, on which a loop may never end.
WARM_UP_SECONDS = 30
WARM_UP_MAX_ELEMENTS = 1 << 27

_DTYPES = {
    f"tensor({name})": np.dtype({"float": "f4", "double": "f8", "string": "O"}.get(name, name))
    for name in (
        *("bool", "string", "float16", "float", "double"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}


class Session:
    """An ONNX model, loaded and warmed up. `run` may be called from several threads at once.

    model: a path or a `ModelProto`.
    device: `cpu`, `cuda`, `cuda:1`, or `auto`. Asking for an unusable GPU is an error.
    threads: for one run. By default, as many as the CPU affinity and the container's quota allow.
    optimize: whether onnxruntime rewrites the graph for this machine as it loads it.
    accelerate: whether our CPU provider takes the standard operators that it runs faster.
    """

    def __init__(
        self,
        model: "str | PathLike[str] | onnx.ModelProto",
        device: str | Device = "cpu",
        threads: int | None = None,
        *,
        optimize: bool = True,
        accelerate: bool = True,
    ) -> None:
        if threads is not None and threads < 1:
            raise ModelError(f"threads must be at least 1, not {threads}")
        self.threads = threads or usable_cpus()
        self.path = Path(model) if isinstance(model, str | PathLike) else None
        self._source = str(self.path) if isinstance(model, str | PathLike) else _serialize(model)
        #: Called after each `run`, with its inputs and its outputs.
        self.observers: list[Callable[[Mapping[str, Array], Mapping[str, Array]], None]] = []
        try:
            self._load(Device.parse(str(device)), optimize, accelerate)
        except ModelError as error:
            raise ModelError(f"{self.path or 'the model'}: {error}") from None
        #: Input shapes on which the model has run; if none was found, why the first try failed.
        self.example_shapes, self.warm_up_error = self._warm_up()

    def run(
        self, inputs: Mapping[str, ArrayLike], outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """The outputs by name: those asked for, or all in the graph's order."""
        self.check_names(inputs, outputs or ())
        feed = {}
        for name, spec in self.inputs.items():
            try:
                feed[name] = spec.cast(np.asarray(inputs[name]))
            except ValueError as error:
                raise InputError(f"input {name!r} is not a regular array: {error}") from None
            spec.check_shape(feed[name].shape)
        self.check_sizes({name: array.shape for name, array in feed.items()})
        names = list(outputs or self.outputs)
        results = dict(zip(names, self.execute(feed, names), strict=True))
        for observer in self.observers:
            observer(feed, results)
        return results

    def execute(self, feed: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        """`run`, for inputs that have been checked."""
        try:
            return self._engine.run_unchecked(outputs, feed)
        except ENGINE_ERRORS as error:
            known = " and ".join(f"{n} {list(s)}" for n, s in (self.example_shapes or {}).items())
            hint = f" (it does run on shapes such as {known})" if known else ""
            raise InputError(
                f"the model failed on this input: {engine_message(error)}{hint}"
            ) from None

    def check_names(self, inputs: Collection[str], outputs: Collection[str] = ()) -> None:
        for kind, given, known in (
            ("input", inputs, self.inputs),
            ("output", outputs, self.outputs),
        ):
            for name in given:
                if name not in known:
                    raise InputError(f"there is no {kind} {name!r:.80}; expected {_listing(known)}")
        for name, spec in self.inputs.items():
            if name not in inputs:
                raise InputError(f"input {name!r} is missing; expected {spec}")

    def check_sizes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """What the inputs' own specifications do not tell."""
        for name, shape in shapes.items():
            if 0 in shape and self.is_recurrent:
                raise InputError(f"input {name!r} is empty, which a recurrent model cannot take")
        for label, (name, axis), (other, other_axis) in self._shared_axes:
            if (size := shapes[name][axis]) != (found := shapes[other][other_axis]):
                raise InputError(f"{label} is {size} in input {name!r}, but {found} in {other!r}")

    def graph(self) -> "onnx.ModelProto":
        """A fresh copy of the model, without the weights that are stored outside its file."""
        import onnx

        if isinstance(self._source, bytes):
            return onnx.load_model_from_string(self._source)
        return onnx.load(self._source, format="protobuf", load_external_data=False)

    def outline(self) -> "onnx.ModelProto":
        """The same, for a reader that does not need the values of large weights."""
        from symserve.outline import read_outline

        return read_outline(self.path) if self.path else self.graph()

    def shapes_with(self, *sizes: int) -> dict[str, tuple[int, ...]]:
        """The input shapes, with 1 on a free first axis and `sizes` in turn on the others."""
        return {
            name: tuple(
                dim if isinstance(dim, int) else sizes[axis % len(sizes)] if axis else 1
                for axis, dim in enumerate((None,) if spec.shape is None else spec.shape)
            )
            for name, spec in self.inputs.items()
        }

    def made_up_inputs(
        self, shapes: Mapping[str, Sequence[int]], fill: int = 1
    ) -> dict[str, Array]:
        return {
            name: np.full(shapes[name], str(fill) if spec.dtype == object else fill, spec.dtype)
            for name, spec in self.inputs.items()
        }

    def _load(self, device: Device, optimize: bool, accelerate: bool) -> None:
        if self.path and not self.path.is_file():
            raise ModelError("there is no such file")
        self.stamp = self.path and file_stamp(self.path)
        self._engine, self.device = open_session(
            self._source, device, self.threads, optimize=optimize, accelerate=accelerate
        )
        #: Why `auto` chose that device, and the groups of nodes that our providers run.
        self.device_choice, self.claims = self._engine.choice, self._engine.claims
        self.providers: list[str] = self._engine.get_providers()
        facts = self._engine.get_modelmeta()
        self.metadata = Metadata.read(facts.custom_metadata_map)
        ends = self._engine.get_inputs(), self._engine.get_outputs()
        rankless = self._rankless() if any(not end.shape for side in ends for end in side) else ()
        self.inputs, self.outputs = (_specs(side, rankless) for side in ends)
        #: Sequences and maps, and types that NumPy lacks. They are never returned.
        self.other_outputs = [end.name for end in ends[1] if end.name not in self.outputs]
        for end in ends[0] if self.outputs else ends[1]:
            if end.type not in _DTYPES:
                raise ModelError(f"{end.name!r} is a {end.type}, which is not supported")
        # Other exporters give one name to axes that need not be equal.
        self._shared_axes = _shared_axes(self.inputs) if facts.producer_name == "symserve" else []

    @cached_property
    def is_recurrent(self) -> bool:
        """onnxruntime's recurrent kernels end the process when a batch is empty."""
        model = self.outline()
        nodes = [node for body in (model.graph, *model.functions) for node in body.node]
        for node in nodes:
            nodes += (inner for attribute in node.attribute for inner in attribute.g.node)
        return any(node.op_type.endswith(("GRU", "LSTM", "RNN")) for node in nodes)

    def _rankless(self) -> set[str]:
        """onnxruntime describes these as it does scalars."""
        graph = self.outline().graph
        return {
            v.name
            for v in (*graph.input, *graph.output)
            if not v.type.tensor_type.HasField("shape")
        }

    def _warm_up(self) -> tuple[dict[str, tuple[int, ...]] | None, str | None]:
        options = onnxruntime.RunOptions()
        deadline = threading.Timer(WARM_UP_SECONDS, setattr, (options, "terminate", True))
        deadline.start()
        failures = []
        try:
            for shapes in self._warm_up_shapes():
                for fill in (1, 0):  # a divisor needs the one, an index may need the other
                    try:
                        self._engine.run(None, self.made_up_inputs(shapes, fill), options)
                        return shapes, None
                    except ENGINE_ERRORS as error:
                        failures.append(engine_message(error))
        finally:
            deadline.cancel()
        return None, failures[0] if failures and not options.terminate else None

    def _warm_up_shapes(self) -> Iterator[dict[str, tuple[int, ...]]]:
        tried = []
        stated = self.metadata.example_shapes
        for shapes in (stated, *map(self.shapes_with, (32, 224, 1))):
            fits = sum(map(math.prod, shapes.values())) <= WARM_UP_MAX_ELEMENTS
            if fits and shapes.keys() == self.inputs.keys() and shapes not in tried:
                tried.append(shapes)
                yield shapes


def file_stamp(path: Path) -> tuple[int, int, int]:
    """Differs once the file has been replaced or written to."""
    facts = path.stat()
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


def _serialize(model: "onnx.ModelProto") -> bytes:
    from google.protobuf.message import EncodeError

    try:
        return model.SerializeToString()  # type: ignore[no-any-return]
    except EncodeError:
        raise ModelError(
            "a model over 2 GB must be saved with external data, and loaded by path"
        ) from None


def _specs(ends: Sequence[Any], rankless: Collection[str]) -> dict[str, TensorSpec]:
    return {
        end.name: TensorSpec(
            end.name, _DTYPES[end.type], None if end.name in rankless else tuple(end.shape)
        )
        for end in ends
        if end.type in _DTYPES
    }


def _shared_axes(
    inputs: Mapping[str, TensorSpec],
) -> list[tuple[str, tuple[str, int], tuple[str, int]]]:
    first: dict[str, tuple[str, int]] = {}
    return [
        (label, first[label], (name, axis))
        for name, spec in inputs.items()
        for axis, label in enumerate(spec.shape or ())
        if isinstance(label, str) and first.setdefault(label, (name, axis)) != (name, axis)
    ]


def _listing(specs: Mapping[str, TensorSpec]) -> str:
    return ", ".join(f"{name!r} ({spec})" for name, spec in specs.items()) or "none"
