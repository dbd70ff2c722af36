"""Checkpoint files -> Symbol graph -> ONNX -> passes."""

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
from symserve.converter.checkpoint import read_checkpoint
from symserve.converter.inputs import ShapeSpec
from symserve.converter.kernels import IR_VERSION
from symserve.converter.passes import optimize
from symserve.converter.plan import Options, Plan
from symserve.errors import ConversionError
from symserve.metadata import Metadata


def convert(
    path: str | PathLike[str],
    params: str | PathLike[str] | None = None,
    shapes: Mapping[str, ShapeSpec] | None = None,
    dtypes: Mapping[str, DTypeLike] | None = None,
    outputs: Sequence[str] | None = None,
    *,
    static: bool = False,
) -> onnx.ModelProto:
    """Convert an MXNet model to standard ONNX, or raise `ConversionError`.

    path: a symbol file, a checkpoint prefix, a folder, or a .mar, .model or .tar.gz archive.
    params: the weights, if not the newest epoch beside the symbol file.
    shapes: by input, such as `("N", 3, 224, 224)`. A name is a free axis. Inferred if omitted.
    dtypes: by input; float32 if omitted.
    outputs: the layers to return, in place of the graph's own outputs.
    static: keep a leading size of 1, which otherwise becomes a free batch axis.
    """
    layers = [outputs] if isinstance(outputs, str) else outputs or ()
    options = Options(shapes or {}, dtypes or {}, layers, static)
    return ir.to_proto(build(Path(path), None if params is None else Path(params), options).model)


class Conversion(NamedTuple):
    model: ir.Model
    #: The choices that were made for the user.
    notes: list[str]


def build(
    path: Path,
    params: Path | None,
    options: Options,
    progress: Callable[[str], None] = lambda _: None,
) -> Conversion:
    with errors_naming(path):
        progress("reading")
        plan = Plan(read_checkpoint(path, params), options)
        progress(f"lowering {len(plan.nodes):,} nodes")
        conversion = Conversion(_model_of(plan), plan.notes())
        del plan  # lets the passes free each weight that they replace
        progress("optimizing")
        optimize(conversion.model)
    return conversion


def _model_of(plan: Plan) -> ir.Model:
    lowered = plan.lower()
    metadata = Metadata(example_shapes=lowered.example_shapes, labels=plan.checkpoint.labels)
    return ir.Model(
        lowered.graph,
        ir_version=IR_VERSION,
        producer_name="symserve",
        producer_version=symserve.__version__,
        metadata_props=metadata.properties(),
    )


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Start every refusal with the model that it is about."""
    try:
        yield
    except ConversionError as error:
        raise ConversionError(f"{path}: {str(error).removeprefix(f'{path.name}: ')}") from error
    except OSError as error:
        raise ConversionError(f"{error.filename or path}: {error.strerror}") from error
