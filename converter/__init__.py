"""Checkpoint files -> Symbol graph -> ONNX -> passes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

import symserve
import symserve.converter.lowering
from symserve.converter.checkpoint import Checkpoint, read_checkpoint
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
    with errors_naming(Path(path)):
        checkpoint = read_checkpoint(Path(path), None if params is None else Path(params))
        model = lower(checkpoint, Options(shapes or {}, dtypes or {}, layers, static))
        del checkpoint  # lets the passes free each weight that they replace
        optimize(model)
    return ir.to_proto(model)


def lower(checkpoint: Checkpoint, options: Options) -> ir.Model:
    lowered = Plan(checkpoint, options).lower()
    metadata = Metadata(example_shapes=lowered.example_shapes, labels=checkpoint.labels)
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
