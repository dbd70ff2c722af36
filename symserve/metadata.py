"""What a converted model carries besides its graph: the converter's word to the runtime."""

from collections.abc import Mapping
from typing import Literal, Self

import msgspec

from symserve.errors import ModelError
from symserve.preprocessing import Preprocessing

KEY = "symserve"
FORMAT_VERSION = 1

#: How a detector returns its boxes. "ssd": rows of class, score and corners from 0 to 1.
#: "gluoncv": classes, scores and corners in the input's pixels, as three outputs.
Detector = Literal["ssd", "gluoncv"]


class Place(msgspec.Struct, frozen=True, array_like=True):
    """Where the value of a source layer is in the graph."""

    value: str
    #: The transposition of that value which gives the layer's own layout, if it has another.
    axes: tuple[int, ...] | None = None


class Metadata(msgspec.Struct, frozen=True):
    """Stored as JSON under one key of the ONNX file's `metadata_props`."""

    format_version: int = FORMAT_VERSION
    #: Input shapes that the graph accepts, which its free axes alone do not tell.
    example_shapes: dict[str, tuple[int, ...]] = {}
    #: Class names, in the order of the scores.
    labels: tuple[str, ...] = ()
    #: MXNet's layers in order. None for one that was folded into another, or into a constant.
    layers: dict[str, Place | None] = {}
    #: By a node's first layer: MXNet's name for each of its operands, and the layer, input or
    #: weight that this is, as in {"conv0_output": {"conv0_data": "data"}}.
    operands: dict[str, dict[str, str]] = {}
    #: For an input that the model takes in another layout, the transposition that gives MXNet's.
    input_axes: dict[str, tuple[int, ...]] = {}
    #: By tensor and statistic, the mean and the standard deviation over ordinary samples.
    baseline: dict[str, dict[str, tuple[float, float]]] = {}
    #: None if nobody has said how an image becomes the input. It is never guessed.
    preprocessing: Preprocessing | None = None
    detector: Detector | None = None

    def properties(self) -> dict[str, str]:
        return {KEY: msgspec.json.encode(self).decode()}

    @classmethod
    def read(cls, properties: Mapping[str, str]) -> Self:
        """A model from another exporter has none, and gets the defaults."""
        try:
            metadata = msgspec.json.decode(properties.get(KEY, "{}"), type=cls)
        except msgspec.DecodeError as error:
            raise ModelError(f"its {KEY!r} metadata is damaged: {error}") from None
        if metadata.format_version > FORMAT_VERSION:
            raise ModelError(
                f"it has format {metadata.format_version}, and this Symserve reads up to "
                f"{FORMAT_VERSION}; upgrade Symserve"
            )
        return metadata
