"""The inputs on which a rewritten model is calibrated and judged."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from symserve.arrays import UNNAMED, Array, read_arrays
from symserve.converter.description import inputs_of
from symserve.converter.passes.editor import Dims, dims
from symserve.errors import ConversionError, SymserveError
from symserve.images import ImageInput, image_axes
from symserve.metadata import Metadata
from symserve.pixels import SUFFIXES
from symserve.preprocessing import Preprocessing

Feed = Mapping[str, Array]
T = TypeVar("T")

#: More are thinned out evenly: they would only cost time.
MAX_SAMPLES = 1024
_ENOUGH_TO_HOLD_OUT = 8
_MADE_UP_SAMPLES = 8
#: For an axis that the model leaves free, when nothing else gives its size.
_IMAGE_SIZE, _OTHER_SIZE = 224, 32


def read_samples(model: ir.Model, path: Path | None) -> tuple[list[Feed], str]:
    """One feed for each run, and what to call them."""
    inputs = {value.name or "": value for value in model.graph.inputs}
    if path is None:
        return made_up_samples(model, _MADE_UP_SAMPLES), "random inputs"
    if path.is_dir():
        return _images(path, model)
    arrays = read_arrays(path)
    arrays |= {name.removeprefix("in:"): array for name, array in arrays.items()}
    if len(inputs) == 1 and UNNAMED in arrays:
        arrays.setdefault(next(iter(inputs)), arrays[UNNAMED])
    for name in inputs.keys() - arrays.keys():
        raise ConversionError(f"{path} has no array named {name!r}")
    columns = [_runs(arrays[name], value, path) for name, value in inputs.items()]
    if len(set(map(len, columns))) > 1 or not len(columns[0]):
        raise ConversionError(f"{path} must hold as many samples for each input, and at least one")
    return [
        dict(zip(inputs, row, strict=True)) for row in zip(*map(_thinned, columns), strict=True)
    ], "samples"


def split(samples: Sequence[Feed]) -> tuple[Sequence[Feed], Sequence[Feed]]:
    """Three quarters to calibrate on and one to judge by, or all for both if there are too few."""
    if len(samples) < _ENOUGH_TO_HOLD_OUT:
        return samples, samples
    shuffled = [samples[i] for i in np.random.default_rng(0).permutation(len(samples))]
    return shuffled[len(samples) // 4 :], shuffled[: len(samples) // 4]


def _thinned(items: Sequence[T]) -> list[T]:
    return list(items[:: -(-len(items) // MAX_SAMPLES)])


def _dtype(value: ir.Value) -> np.dtype[np.generic]:
    return (value.dtype or ir.DataType.FLOAT).numpy()


def _runs(array: Array, value: ir.Value, path: Path) -> list[Array]:
    """The first axis counts samples: it is the input's batch axis, or one in front of the input."""
    shape = (None,) * array.ndim if value.shape is None else dims(value) or ()
    rows = shape[0] if shape and isinstance(shape[0], int) else 1
    runs = (
        array
        if array.ndim != len(shape)
        else array[: len(array) // rows * rows].reshape(-1, rows, *array.shape[1:])
    )
    sizes = zip(shape, runs.shape[1:], strict=False)
    if runs.ndim != len(shape) + 1 or any(
        isinstance(dim, int) and dim != size for dim, size in sizes
    ):
        raise ConversionError(
            f"{path}: {value.name!r} has shape {list(array.shape)}, "
            f"but the model takes {list(shape)}"
        )
    if runs.dtype.kind not in "biuf" or not np.isfinite(runs).all():
        raise ConversionError(f"{path}: {value.name!r} holds something other than finite numbers")
    with np.errstate(all="ignore"):
        typed = runs.astype(_dtype(value), copy=False)
    if not (np.isfinite(typed) if typed.dtype.kind == "f" else typed == runs).all():
        raise ConversionError(f"{path}: {value.name!r} holds values that do not fit {typed.dtype}")
    return list(typed)


def _sized(shape: Dims, free: int) -> list[int]:
    return [dim if isinstance(dim, int) else free if axis else 1 for axis, dim in enumerate(shape)]


def made_up_samples(model: ir.Model, count: int) -> list[Feed]:
    inputs = {value.name or "": value for value in model.graph.inputs}
    metadata, random = Metadata.read(model.metadata_props), np.random.default_rng(0)

    def draw(name: str, value: ir.Value, pixels: bool) -> Array:
        shape = metadata.example_shapes.get(name) or _sized(dims(value) or (), _OTHER_SIZE)
        # From 0 to 2, which also suits indices and lengths that are held as floats.
        highest = 255 if pixels and len(shape) >= 4 and _dtype(value).kind == "f" else 2
        numbers = random.uniform(0, highest, shape) if len(shape) > 1 else np.ones(shape)
        return numbers.astype(_dtype(value))

    # Every other sample has its images as raw pixels, on which float16 may overflow.
    return [{name: draw(name, v, i % 2 == 1) for name, v in inputs.items()} for i in range(count)]


def _images(folder: Path, model: ir.Model) -> tuple[list[Feed], str]:
    inputs, preprocessing = inputs_of(model), Metadata.read(model.metadata_props).preprocessing
    if preprocessing is None:
        height, width = image_axes(inputs)[2]
        preprocessing = Preprocessing(resize=(height or _IMAGE_SIZE, width or _IMAGE_SIZE))
    image_input = ImageInput(inputs, preprocessing)
    files = sorted(p for p in folder.rglob("[!.]*") if p.suffix.lower() in SUFFIXES)
    if not files:
        raise ConversionError(f"{folder} holds no images ({', '.join(SUFFIXES)})")

    def load(file: Path) -> Array:
        try:
            return image_input.read(file.read_bytes())[0]
        except SymserveError as error:
            raise ConversionError(f"{file}: {error}") from None

    feeds: list[Feed] = [{image_input.name: load(file)} for file in _thinned(files)]
    return feeds, f"images ({preprocessing})"
