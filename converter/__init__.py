"""Checkpoint files -> Symbol graph -> ONNX -> passes -> lower precision."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

import symserve
import symserve.converter.lowering
from symserve.converter import passes
from symserve.converter.checkpoint import read_checkpoint
from symserve.converter.description import describe, detector_of
from symserve.converter.inputs import ShapeSpec
from symserve.converter.kernels import IR_VERSION
from symserve.converter.layers import following_layers
from symserve.converter.operands import operands_of
from symserve.converter.options import Options, Precision
from symserve.converter.passes import Layout
from symserve.converter.plan import Lowered, Plan
from symserve.errors import ConversionError, SymserveError
from symserve.metadata import Metadata

Progress = Callable[[str], None]


def convert(
    path: str | PathLike[str],
    params: str | PathLike[str] | None = None,
    shapes: Mapping[str, ShapeSpec] | None = None,
    dtypes: Mapping[str, DTypeLike] | None = None,
    outputs: Sequence[str] | None = None,
    *,
    static: bool = False,
    optimize: bool = True,
    tune: bool = True,
    layout: Layout = "auto",
    precision: Precision = "float32",
    calibration: str | PathLike[str] | None = None,
    max_error: float | None = None,
    preprocessing: Mapping[str, object] | None = None,
    labels: str | PathLike[str] | Sequence[str] | None = None,
) -> onnx.ModelProto:
    """Convert an MXNet model to standard ONNX, or optimize an ONNX file. Raises `ConversionError`.

    path: a symbol file, a checkpoint prefix, a folder, a .mar, .model or .tar.gz, or an .onnx.
    params: the weights, if not the newest epoch beside the symbol file.
    shapes: by input, such as `("N", 3, 224, 224)`. A name is a free axis. Inferred if omitted.
    dtypes: by input; float32 if omitted.
    outputs: the layers to return, in place of the graph's own outputs.
    static: keep a leading size of 1, which otherwise becomes a free batch axis.
    optimize: whether to run the passes.
    tune: whether to rewrite layers that are slow on onnxruntime's CPU kernels.
    layout: "NHWC" for channels-last inputs and outputs; "off" leaves transposes where they are.
    precision: "float16", or "int8", which needs `calibration`.
    calibration: sample inputs, as .npz, .npy or a folder of images.
    max_error: the relative error that a lower precision may cause.
    preprocessing: how an image becomes the input, such as `{"resize": 256, "crop": 224}`. The keys
        are the fields of `symserve.preprocessing.Preprocessing`.
    labels: the class names, or a text file with one a line.
    """
    options = Options(
        None if params is None else Path(params),
        shapes or {},
        dtypes or {},
        [outputs] if isinstance(outputs, str) else outputs or (),
        static,
        optimize,
        tune,
        layout,
        precision,
        None if calibration is None else Path(calibration),
        max_error,
        preprocessing or {},
        labels,
    )
    return ir.to_proto(build(Path(path), options).model)


class Conversion(NamedTuple):
    model: ir.Model
    #: The choices that were made for the user, and what the passes did.
    notes: list[str]


def _quiet(_step: str) -> None:
    pass


def build(path: Path, options: Options, progress: Progress = _quiet) -> Conversion:
    with errors_naming(path):
        progress("reading")
        if path.suffix.lower() == ".onnx":
            return _from_onnx(path, options, progress)
        plan = Plan(read_checkpoint(path, options.params), options)
        progress(f"lowering {len(plan.nodes):,} nodes")
        conversion = assemble(plan, plan.lower())
        del plan  # so that a weight is freed as soon as a pass replaces it
        return finish(conversion, options, progress)


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Start every refusal with the model that it is about."""
    try:
        yield
    except SymserveError as error:
        raise ConversionError(f"{path}: {str(error).removeprefix(f'{path.name}: ')}") from error
    except OSError as error:
        raise ConversionError(f"{error.filename or path}: {error.strerror}") from error


def assemble(plan: Plan, lowered: Lowered) -> Conversion:
    """The lowered graph as a model, with what its checkpoint says of it."""
    checkpoint = plan.checkpoint
    metadata = Metadata(
        example_shapes=lowered.example_shapes,
        labels=checkpoint.labels,
        layers=lowered.places,
        operands=operands_of(plan.nodes),
        preprocessing=checkpoint.preprocessing,
        detector=detector_of(plan.heads, lowered.graph),
    )
    model = ir.Model(
        lowered.graph,
        ir_version=IR_VERSION,
        producer_name="symserve",
        producer_version=symserve.__version__,
        metadata_props=metadata.properties(),
    )
    notes = plan.notes()
    if checkpoint.own_handler:
        notes.append(f"its handler, {checkpoint.own_handler}, is code of its own, and is not run")
    return Conversion(model, notes)


def finish(conversion: Conversion, options: Options, progress: Progress = _quiet) -> Conversion:
    model, notes = conversion
    notes += _optimize(model, options, progress) + describe(model, options)
    return _in_precision(model, notes, options, progress)


def _from_onnx(path: Path, options: Options, progress: Progress) -> Conversion:
    from symserve.converter import onnx_source

    if options.params or options.shapes or options.dtypes or options.outputs or options.static:
        raise ConversionError(
            "--params, --shape, --dtype, --output and --static are for MXNet models"
        )
    model = onnx_source.import_onnx(path)
    with onnx_source.stated_shapes_set_aside(model):
        notes = onnx_source.work_out_shapes(model) + _optimize(model, options, progress)
    notes += describe(model, options) + onnx_source.check_against_original(model, path)
    return _in_precision(model, notes, options, progress)


def _optimize(model: ir.Model, options: Options, progress: Progress) -> list[str]:
    progress("optimizing")
    tuning = passes.tuning(options.precision) if options.tune else ()
    chosen = (*passes.PIPELINE, *tuning) if options.optimize else (passes.DEAD_NODES,)
    with following_layers(model):
        return passes.optimize(model, options.layout, chosen)


def _in_precision(
    model: ir.Model, notes: list[str], options: Options, progress: Progress
) -> Conversion:
    if options.precision == "float32":
        return Conversion(model, notes)
    from symserve.converter.precision import lower_precision

    model, report = lower_precision(model, options, progress)
    return Conversion(model, notes + report)
