"""Bring an ONNX file from any exporter into the form that the passes expect."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import version_converter
from onnx_ir.passes import common

from symserve.converter.agreement import Agreement, Runner
from symserve.converter.kernels import IR_VERSION, OPSET
from symserve.converter.layers import following_layers
from symserve.converter.passes import CONSTANTS, NO_OPS, optimize
from symserve.converter.passes.editor import attribute, dims, set_attribute
from symserve.converter.passes.permutation import apply, reverse
from symserve.converter.reader import load_weights, read_model
from symserve.converter.samples import made_up_samples
from symserve.errors import ConversionError

#: Each round can resolve one more shape that is computed from the result of a computed Reshape.
_MAX_ROUNDS = 50
_MAX_ERROR = 0.02
#: Before it, ONNX infers a pooling window too many under `ceil_mode`, which no engine computes.
_INFERENCE_OPSET = 22
#: Far more than a shape, or another setting that an upgrade may have to read.
_SETTING_BYTES = 1 << 16
_USING_MAPS = ("CastMap", "DictVectorizer", "ZipMap")


def infer_shapes(model: ir.Model) -> None:
    opset = model.opset_imports.setdefault("", OPSET)
    model.opset_imports[""] = _INFERENCE_OPSET if opset == OPSET else opset
    with suppress(ir.passes.PassError, ir.serde.SerdeError):  # the second, for a map
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    model.opset_imports[""] = opset


def import_onnx(path: Path) -> ir.Model:
    """At a current opset, with constants as initializers, and with all the shapes that follow."""
    model = read_model(path)
    if any(node.op_type in _USING_MAPS for node in model.graph):
        raise ConversionError(
            "a model with maps cannot be optimized (scikit-learn models: export with zipmap=False)"
        )
    try:
        load_weights(model)
        common.InlinePass()(model)
        # Old exporters list every weight as an input, which forbids folding it.
        common.RemoveInitializersFromInputsPass()(model)
        model.ir_version = max(model.ir_version, IR_VERSION)
        if model.opset_imports.setdefault("", OPSET) < OPSET:
            model = _upgraded(model)
        common.TopologicalSortPass()(model)
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        common.NameFixPass()(model)
    except (
        RuntimeError,
        ValueError,
        version_converter.ConvertError,
        onnx.checker.ValidationError,
    ) as error:
        cause = str(error).rpartition("` failed: ")[2]  # without the place in ONNX's source
        raise ConversionError(f"it cannot be brought to opset {OPSET}: {cause}") from None
    return model


def _upgraded(model: ir.Model) -> ir.Model:
    _respell_tensorflow_resizing(model.graph)
    # ONNX's converter copies the model many times over, so the weights pass through it as inputs.
    weights = {}
    for name, value in list(model.graph.initializers.items()):
        if (tensor := value.const_value) is not None and tensor.nbytes > _SETTING_BYTES:
            weights[name], value.const_value = tensor, None
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            model.graph.inputs.append(model.graph.initializers.pop(name))
    result = ir.from_proto(version_converter.convert_version(ir.to_proto(model), OPSET))
    for value in [value for value in result.graph.inputs if value.name in weights]:
        result.graph.inputs.remove(value)
        value.const_value = weights[value.name or ""]
        result.graph.register_initializer(value)
    # The converter puts its own guesses in place of the shapes that callers rely on.
    stated = {value.name: value.shape for value in (*model.graph.inputs, *model.graph.outputs)}
    for value in (*result.graph.inputs, *result.graph.outputs):
        value.shape = stated[value.name]
    return result


def _respell_tensorflow_resizing(graph: ir.Graph) -> None:
    """Opset 13 dropped this mode of tf2onnx's. floor(x + 0.5) is x rounded, with ties going up."""
    for node in graph.all_nodes():
        if (
            attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn"
            and attribute(node, "mode", "nearest") == "nearest"
            and attribute(node, "nearest_mode") == "floor"
        ):
            set_attribute(node, "coordinate_transformation_mode", "half_pixel")
            set_attribute(node, "nearest_mode", "round_prefer_ceil")


def check_against_original(model: ir.Model, path: Path) -> list[str]:
    """Another exporter's file has been through ONNX's version converter as well as our passes."""
    unchecked = ["not compared with the original, for want of an input that gives a fixed result"]
    samples, original = made_up_samples(model, 1), Runner(path)
    # Inputs and outputs that became channels-last are turned back for the comparison.
    inputs, outputs = (
        [v.meta.get("transposed") for v in ends]
        for ends in (model.graph.inputs, model.graph.outputs)
    )
    before = {
        name: array.transpose(reverse(order)) if order else array
        for (name, array), order in zip(samples[0].items(), inputs, strict=True)
    }
    try:
        first, second = original.run([before, before])
    except ConversionError:
        return unchecked
    if Agreement.between([first], [second]).largest_error:
        return unchecked
    del original
    expected = [
        array.transpose(order) if order else array
        for array, order in zip(first, outputs, strict=True)
    ]
    agreement = Agreement.between(Runner(model).run(samples), [expected])
    if agreement.relative_error > _MAX_ERROR:
        raise ConversionError(f"optimizing changed its results on a random input ({agreement})")
    return [f"matches the original on a random input, to within {agreement.largest_error:.1e}"]


@contextmanager
def stated_shapes_set_aside(model: ir.Model) -> Iterator[None]:
    """Exporters leave stale shapes, and give one name to axes that need not be equal."""
    graph, names = model.graph, (f"axis{number}" for number in count())
    stated = [dims(value) for value in (*graph.inputs, *graph.outputs)]
    for value in graph.inputs:
        if (shape := dims(value)) is not None:
            value.shape = ir.Shape(
                d if isinstance(d, int) and d > 0 else next(names) for d in shape
            )
    yield
    _forget_shapes(graph)
    for value, shape in zip((*graph.inputs, *graph.outputs), stated, strict=True):
        order = value.meta.get("transposed")
        value.shape = None if shape is None else ir.Shape(apply(order, shape) if order else shape)


def work_out_shapes(model: ir.Model) -> list[str]:
    """Infer every shape afresh, and say what that allowed to be folded."""
    nodes = len(model.graph)
    for _ in range(_MAX_ROUNDS):
        _forget_shapes(model.graph)
        infer_shapes(model)
        with following_layers(model):
            if not optimize(model, passes=(CONSTANTS, NO_OPS)):
                break
    folded = nodes - len(model.graph)
    return [f"constants and shape arithmetic folded: {folded:,}"] * (folded > 0)


def _forget_shapes(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    for body in graph.subgraphs():
        for value in body.inputs:  # a loop tells by the rank how to pass its counter
            value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
