"""Images in; labels, boxes or tensors out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from symserve.arrays import Array
from symserve.errors import InputError
from symserve.images import ImageInput, View
from symserve.labels import class_count
from symserve.metadata import Metadata
from symserve.runtime.session import Session

TOP = 5

_HOW_TO_CONFIGURE = (
    "this model takes tensors: nothing says how an image becomes its input. Set `preprocessing` "
    "(resize, crop, channels, scale, mean, std) for it in the configuration, or give those as "
    "options to `symserve convert` or `symserve run`"
)


class Boxes(NamedTuple):
    """What a detector found, best first."""

    classes: Array
    scores: Array
    #: Left, top, right and bottom, as fractions of the upright image's width and height.
    corners: Array


class Vision:
    """One model's way with images."""

    def __init__(self, session: Session, metadata: Metadata) -> None:
        self._metadata, steps = metadata, metadata.preprocessing
        self._input = ImageInput(session.inputs, steps) if steps else None

    def read(self, data: bytes, max_pixels: int) -> tuple[dict[str, Array], View]:
        if self._input is None:
            raise InputError(_HOW_TO_CONFIGURE)
        tensor, view = self._input.read(data, max_pixels)
        return {self._input.name: tensor}, view

    def answer(self, results: Mapping[str, Array], view: View) -> list[dict[str, Any]] | None:
        """A detector's boxes or a classifier's best labels. None for any other model."""
        if boxes := self.boxes(results, view):
            in_pixels = boxes.corners * np.tile(view.original[::-1], 2)
            return [
                {"probability": score, "class": self.label(index), "box": box}
                for index, score, box in zip(
                    boxes.classes.tolist(), boxes.scores.tolist(), in_pixels.tolist(), strict=True
                )
            ]
        scores = self.scores(results)
        if scores is None or len(scores) != len(self._metadata.labels):
            return None
        best = np.argsort(-scores, kind="stable")[:TOP].tolist()
        return [{"probability": float(scores[i]), "class": self.label(i)} for i in best]

    def scores(self, results: Mapping[str, Array]) -> Array | None:
        """One for each class, if the model is a classifier."""
        first, *_ = arrays = list(results.values())
        classes = class_count([array.shape for array in arrays])
        if not classes or classes != first.size or first.dtype == object:
            return None
        scores = first.ravel().astype(np.float64)
        if self._metadata.preprocessing and self._metadata.preprocessing.softmax:
            with np.errstate(all="ignore"):
                scores = np.exp(scores - scores.max())
                scores /= scores.sum()
        return scores

    def boxes(self, results: Mapping[str, Array], view: View) -> Boxes | None:
        if self._metadata.detector is None:
            return None
        outputs = [array[0].astype(np.float64) for array in results.values()]
        seen, offset, resized = (
            np.tile(s[::-1], 2) for s in (view.seen, view.offset, view.resized)
        )
        if self._metadata.detector == "ssd":
            classes, scores, corners = outputs[0][:, 0], outputs[0][:, 1], outputs[0][:, 2:] * seen
        else:
            classes, scores, corners = outputs[0].ravel(), outputs[1].ravel(), outputs[2]
        order = np.argsort(-scores, kind="stable")
        order = order[classes[order] >= 0]  # the rest is padding
        return Boxes(classes[order].astype(int), scores[order], (corners[order] + offset) / resized)

    def label(self, index: int) -> str:
        labels = self._metadata.labels
        return labels[index] if index < len(labels) else str(index)
