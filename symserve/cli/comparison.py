"""Compare what a model computes with what MXNet computed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import onnx

from symserve.arrays import Array, read_arrays
from symserve.errors import InputError
from symserve.metadata import Place
from symserve.runtime.session import Session

TOLERANCE, COARSE_TOLERANCE = 1e-4, 1e-2
_LONGEST_TIE = 8
_COARSE_TYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8)


@dataclass(frozen=True)
class Recording:
    path: Path
    inputs: dict[str, Array]
    outputs: list[Array]
    #: MXNet's names for the outputs, and the inner layers in graph order, if they were recorded.
    names: list[str]
    layers: dict[str, Array]

    @classmethod
    def read(cls, path: Path) -> Self:
        arrays = read_arrays(path)
        inputs, outputs, layers = (
            {key.removeprefix(kind): array for key, array in arrays.items() if key.startswith(kind)}
            for kind in ("in:", "out:", "layer:")
        )
        indices = list(map(str, range(len(outputs))))
        numeric = all(a.dtype.kind in "biuf" for a in (*outputs.values(), *layers.values()))
        if not outputs or outputs.keys() != set(indices) or not numeric:
            raise InputError(
                f"{path}: expected numeric arrays named in:<input>, out:0, out:1 and so on"
            )
        names = list(map(str, np.ravel(arrays.get("names", []))))
        return cls(path, inputs, [outputs[index] for index in indices], names, layers)

    def feed(self, session: Session) -> dict[str, Array]:
        """Without labels and other inputs that the conversion has dropped."""
        return {name: array for name, array in self.inputs.items() if name in session.inputs}


@dataclass(frozen=True)
class Difference:
    name: str
    #: Text, where the two cannot even be subtracted.
    error: float | str
    allowed: float = 0

    @classmethod
    def between(cls, name: str, actual: Array, expected: Array, tolerance: float) -> Self:
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            got, wanted = (f"{a.dtype} {list(a.shape)}" for a in (actual, expected))
            return cls(name, f"{got}, expected {wanted}")
        same = (actual == expected) | ((actual != actual) & (expected != expected))
        errors = np.abs(actual[~same].astype(float) - expected[~same])
        error = float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))
        if expected.dtype.kind != "f":
            return cls(name, max(error, float(not same.all())))
        # A mask such as -1e18 or the lowest float is no measure of the values beside it.
        sizes = np.abs(expected.astype(float))
        return cls(
            name,
            error,
            tolerance
            * float(sizes[sizes < 1e8].max(initial=0) or sizes[np.isfinite(sizes)].max(initial=0)),
        )

    @property
    def matches(self) -> bool:
        return not isinstance(self.error, str) and self.error <= self.allowed

    def row(self) -> tuple[str, ...]:
        error = self.error if isinstance(self.error, str) else f"{self.error:.2e}"
        return self.name, error, f"{self.allowed:.2e}", "ok" if self.matches else "DIFFERS"

    def summary(self) -> str:
        return (
            self.error
            if isinstance(self.error, str)
            else "off by {1}, where {2} is allowed".format(*self.row())
        )


def default_tolerance(graph: onnx.GraphProto) -> float:
    types = {tensor.data_type for tensor in graph.initializer}
    types.update(
        v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)
    )
    return COARSE_TOLERANCE if types.intersection(_COARSE_TYPES) else TOLERANCE


def compare_outputs(
    session: Session, graph: onnx.GraphProto, recording: Recording, tolerance: float
) -> list[Difference]:
    expected = recording.outputs
    # A training graph has outputs that its conversion leaves out.
    named = recording.layers | dict(zip(recording.names, expected, strict=False))
    if len(set(recording.names)) == len(expected) and named.keys() >= session.outputs.keys():
        expected = [named[name] for name in session.outputs]
    if len(expected) != len(session.outputs):
        raise InputError(
            f"{recording.path} holds {len(expected)} outputs, "
            f"but the model has {list(session.outputs)}"
        )
    results = session.run(recording.feed(session))
    differences = _differences(results, expected, tolerance)
    has_ranking = any(node.op_type in ("NonMaxSuppression", "TopK") for node in graph.node)
    if has_ranking and not all(d.matches for d in differences):
        reordered = _differences(
            _with_ties_reordered(results, expected, tolerance), expected, tolerance
        )
        if all(d.matches for d in reordered):
            return reordered
    return differences


def _differences(
    results: dict[str, Array], expected: list[Array], tolerance: float
) -> list[Difference]:
    pairs = zip(results.items(), expected, strict=True)
    return [Difference.between(name, actual, wanted, tolerance) for (name, actual), wanted in pairs]


def _with_ties_reordered(
    results: dict[str, Array], expected: list[Array], tolerance: float
) -> dict[str, Array]:
    """Rounding decides the order of detections whose scores all but tie. Neighbours may swap."""
    shapes = [array.shape for array in expected]
    if shapes != [a.shape for a in results.values()] or any(
        len(s) < 2 or s[:2] != shapes[0][:2] for s in shapes
    ):
        return results
    got, wanted = (
        np.concatenate([a.reshape(*a.shape[:2], -1) for a in side], 2).astype(float)
        for side in (results.values(), expected)
    )
    order = np.tile(np.arange(got.shape[1]), (len(got), 1))
    for image, row in np.argwhere(~np.isclose(got, wanted, tolerance, tolerance).all(2)):
        near = order[image, row : row + _LONGEST_TIE]
        best = np.abs(got[image, near] - wanted[image, row]).max(1).argmin()
        near[[0, best]] = near[[best, 0]]
    return {name: array[np.arange(len(got))[:, None], order] for name, array in results.items()}


def compare_layers(session: Session, recording: Recording, tolerance: float) -> list[Difference]:
    """In graph order. A layer that was folded into the next one shows there."""
    if not recording.layers:
        return []
    model = session.graph()
    if session.path:
        onnx.load_external_data_for_model(model, str(session.path.parent))
    made = {name for node in model.graph.node for name in node.output}
    # Another exporter's file has no list of layers, but may have kept their names.
    known = session.metadata.layers or {name: Place(name) for name in made}
    places = {
        name: place
        for name in recording.layers
        if (place := known.get(name)) and place.value in made
    }
    taps = {place.value for place in places.values()} - session.outputs.keys()
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, taps))
    results = Session(model).run(recording.feed(session))

    def compare(name: str, place: Place) -> Difference:
        value, expected = results[place.value], recording.layers[name]
        value = value.transpose(place.axes) if place.axes else value
        return Difference.between(name, value.astype(expected.dtype), expected, tolerance)

    return [compare(name, place) for name, place in places.items()]
