"""Record what a model's ends mean: how an image becomes its input, its labels, and its boxes."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from symserve.converter.options import Options
from symserve.converter.passes.editor import Dims, dims
from symserve.converter.symbol import Edge
from symserve.errors import ModelError
from symserve.images import ImageInput, Inputs
from symserve.labels import check_labels, read_labels
from symserve.metadata import Detector, Metadata
from symserve.preprocessing import amended

_PASSING_ON = {"BlockGrad", "MakeLoss", "make_loss", "stop_gradient", "_copy", "identity"}
_GLUONCV_DETECTOR = re.compile(r"(ssd|yolov3|fasterrcnn|maskrcnn|centernet)\d+_")


class _Input(NamedTuple):
    dtype: np.dtype[Any]
    shape: Dims | None


def inputs_of(model: ir.Model) -> Inputs:
    return {
        value.name or "": _Input((value.dtype or ir.DataType.STRING).numpy(), dims(value))
        for value in model.graph.inputs
    }


def detector_of(heads: Sequence[Edge], graph: ir.Graph) -> Detector | None:
    """Shapes alone would not tell the order of the columns, nor the unit of the corners."""
    node = heads[0].node
    while node.op in _PASSING_ON:
        node = node.inputs[0].node
    if len(heads) == 1 and node.op.endswith("MultiBoxDetection"):
        return "ssd"
    columns = [tuple(dims(value) or ())[2:] for value in graph.outputs[:3]]
    named = all(_GLUONCV_DETECTOR.match(head.node.name) for head in heads)
    return "gluoncv" if named and columns in ([(1,), (1,), (4,)], [(), (), (4,)]) else None


def describe(model: ir.Model, options: Options) -> list[str]:
    """Lay the user's preprocessing and labels over those that came with the model."""
    before, notes = Metadata.read(model.metadata_props), []
    preprocessing = amended(before.preprocessing, options.preprocessing)
    if preprocessing:
        try:
            ImageInput(inputs_of(model), preprocessing)
            notes.append(f"images: {preprocessing}")
        except ModelError as error:
            if options.preprocessing:
                raise
            notes.append(f"the preprocessing that came with it is left out: {error}")
            preprocessing = None
    labels = before.labels if options.labels is None else _labels(options.labels)
    try:
        check_labels(labels, [dims(value) for value in model.graph.outputs])
    except ModelError as error:
        if options.labels is not None:
            raise
        notes += [f"{error}, so they are not used"] * bool(labels)
    if (after := replace(before, preprocessing=preprocessing, labels=labels)) != before:
        model.metadata_props.update(after.properties())
    return notes


def _labels(given: str | PathLike[str] | Sequence[str]) -> tuple[str, ...]:
    if isinstance(given, str | PathLike):
        return read_labels(Path(given))
    return tuple(map(str, given))
