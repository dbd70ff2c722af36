"""Bring an ONNX file from any exporter into the form that the passes expect."""

from contextlib import suppress
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import version_converter
from onnx_ir.passes import common

from symserve.converter.kernels import IR_VERSION, OPSET
from symserve.converter.passes import CONSTANTS, NO_OPS, optimize
from symserve.converter.passes.editor import dims
from symserve.errors import ConversionError

#: Each round can resolve one more shape that is computed from the result of a computed Reshape.
_MAX_ROUNDS = 50


def load_onnx(path: Path) -> ir.Model:
    try:
        model = ir.load(path, format="protobuf")
    except (DecodeError, ValueError, onnx.checker.ValidationError, ir.serde.SerdeError) as error:
        raise ConversionError(f"not an ONNX model: {error}") from None
    if not model.graph.outputs:
        raise ConversionError("not an ONNX model: it has no outputs")
    return model


def infer_shapes(model: ir.Model) -> None:
    with suppress(ir.passes.PassError):
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def import_onnx(path: Path) -> ir.Model:
    """At a current opset, with constants as initializers, and with all the shapes that follow."""
    model = load_onnx(path)
    try:
        ir.external_data.load_to_model(model)
        common.InlinePass()(model)
        # Old exporters list every weight as an input, which forbids folding it.
        common.RemoveInitializersFromInputsPass()(model)
        model.ir_version = max(model.ir_version, IR_VERSION)
        if model.opset_imports.setdefault("", OPSET) < OPSET:
            model = ir.from_proto(version_converter.convert_version(ir.to_proto(model), OPSET))
        common.TopologicalSortPass()(model)
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        common.NameFixPass()(model)
    except (
        RuntimeError,
        ValueError,
        version_converter.ConvertError,
        onnx.checker.ValidationError,
    ) as error:
        raise ConversionError(f"it cannot be brought to opset {OPSET}: {error}") from None
    return model


class StatedShapes:
    """Exporters leave stale shapes, and give one name to axes that need not be equal.

    So their word is set aside while the model is optimized.
    """

    def __init__(self, model: ir.Model) -> None:
        self._model, self._trusted = model, model.producer_name == "symserve"
        self._ranks = {v.name: len(v.shape) for v in model.graph.outputs if v.shape is not None}
        #: The exporter's name for each free axis of an input, by a name of its own.
        self._names: dict[str | None, str | None] = {}

    def work_out(self) -> list[str]:
        """Infer every shape afresh, and say what that allowed to be folded."""
        if self._trusted:
            return []
        graph, nodes = self._model.graph, len(self._model.graph)
        for value in graph.inputs:
            if (shape := dims(value)) is not None:
                value.shape = ir.Shape(map(self._own_name, shape))
        for _ in range(_MAX_ROUNDS):
            _forget_shapes(graph)
            infer_shapes(self._model)
            if not optimize(self._model, passes=(CONSTANTS, NO_OPS)):
                break
        folded = nodes - len(graph)
        return [f"{folded:,} nodes of constants and shape arithmetic folded"] * (folded > 0)

    def restore(self, model: ir.Model) -> None:
        if self._trusted:
            return
        ends = {value: dims(value) for value in (*model.graph.inputs, *model.graph.outputs)}
        _forget_shapes(model.graph)
        for value, shape in ends.items():
            if shape is not None:
                value.shape = ir.Shape(
                    d if isinstance(d, int) else self._names.get(d) for d in shape
                )
            elif value.name in self._ranks:
                value.shape = ir.Shape([None] * self._ranks[value.name])

    def _own_name(self, dim: int | str | None) -> int | str:
        if isinstance(dim, int) and dim > 0:
            return dim
        name = f"axis{len(self._names)}"
        self._names[name] = None if isinstance(dim, int) else dim
        return name


def _forget_shapes(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None
