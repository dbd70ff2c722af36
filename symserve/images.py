"""From an image file to a model's input: the one way, for calibration, `run` and the server."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from symserve import pixels
from symserve.arrays import Array
from symserve.errors import InputError, ModelError, TooLargeError
from symserve.preprocessing import MAX_SIDE, Preprocessing, Size, each


class Tensor(Protocol):
    """One of a model's inputs."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def shape(self) -> Sequence[int | str | None] | None: ...


Inputs = Mapping[str, Tensor]


class View(NamedTuple):
    """Which part of an image the model saw. Each is a height and a width."""

    original: Size
    resized: Size
    #: Of the crop, within the resized image.
    offset: Size
    seen: Size


class ImageInput:
    """A model's only input, with the preprocessing that fills it. Raises `ModelError`."""

    def __init__(self, inputs: Inputs, preprocessing: Preprocessing) -> None:
        self._channels_first, self._channels, self._size = image_axes(inputs)
        (self.name,) = inputs
        self._dtype, self._steps = inputs[self.name].dtype, preprocessing
        crop = preprocessing.crop
        self._crop = (crop, crop) if isinstance(crop, int) else crop
        self._arithmetic = [
            (operation, np.array(each(numbers), np.float32).reshape(-1, 1, 1))
            for operation, numbers, neutral in (
                (np.multiply, preprocessing.scale, 1),
                (np.subtract, preprocessing.mean, 0),
                (np.divide, preprocessing.std, 1),
            )
            if set(each(numbers)) != {neutral}
        ]
        if any(len(numbers) > self._channels for _, numbers in self._arithmetic):
            raise ModelError(f"input {self.name!r} has one channel, so mean and std are one number")
        if self._arithmetic and self._dtype.kind != "f":
            raise ModelError(
                f"input {self.name!r} is {self._dtype}: it takes no scale, mean or std"
            )
        self._check_sizes()

    def read(self, data: bytes, max_pixels: int = pixels.MAX_PIXELS) -> tuple[Array, View]:
        """A batch of one."""
        with pixels.decoded(data, self._channels == 1, max_pixels) as picture:
            view = self._view(picture.size)
            return self._tensor(
                picture.resized(view.resized, self._steps.interpolation), view
            ), view

    def _tensor(self, resized: Array, view: View) -> Array:
        (top, left), (height, width) = view.offset, view.seen
        planes = resized[top : top + height, left : left + width].transpose(2, 0, 1)
        if self._steps.channels == "BGR":
            planes = planes[::-1]
        planes = np.broadcast_to(planes, (self._channels, height, width))
        planes = planes.astype(np.float32, order="C")
        for operation, numbers in self._arithmetic:
            operation(planes, numbers, out=planes)
        arranged = planes if self._channels_first else planes.transpose(1, 2, 0)
        return np.ascontiguousarray(arranged[None], self._dtype)

    def _check_sizes(self) -> None:
        resize = self._steps.resize
        if resize is None and None in self._size:
            raise ModelError(
                f"input {self.name!r} has a free size, so its preprocessing needs resize: a height "
                "and width such as 224,224, a shorter side such as 256, or none"
            )
        if isinstance(resize, int) and not self._crop and any(self._size):
            raise ModelError(
                f"input {self.name!r} has a fixed size, so resize by the shorter side needs crop"
            )
        if made := self._crop or (resize if isinstance(resize, tuple) else None):
            if not self._fits(made):
                raise ModelError(f"{self._misfit()}, but the preprocessing makes {_spell(made)}")
            room = each(resize) if isinstance(resize, int | tuple) else made
            if made[0] > room[0] or made[1] > room[-1]:
                raise ModelError("crop is larger than resize")

    def _view(self, original: Size) -> View:
        resized = self._resized(original)
        seen = self._crop or resized
        if resized[0] * resized[1] > MAX_SIDE**2:
            raise TooLargeError(
                f"the image would reach the model as {_spell(resized)}, "
                f"past the limit of {MAX_SIDE**2:,} pixels"
            )
        if not self._fits(seen):
            raise InputError(f"{self._misfit()}, but the image has {_spell(seen)}")
        offset = (resized[0] - seen[0]) // 2, (resized[1] - seen[1]) // 2
        if min(offset) < 0:
            raise InputError(f"the image, at {_spell(resized)}, is smaller than the crop")
        return View(original, resized, offset, seen)

    def _resized(self, original: Size) -> Size:
        match self._steps.resize:
            case int(side):
                of, longest = min(original), self._steps.longest
                if longest and max(original) * side > longest * of:
                    side, of = longest, max(original)
                return max(1, original[0] * side // of), max(1, original[1] * side // of)
            case (height, width):
                return height, width
            case "none":
                return original
        return self._size[0] or original[0], self._size[1] or original[1]

    def _fits(self, size: Size) -> bool:
        return self._size[0] in (None, size[0]) and self._size[1] in (None, size[1])

    def _misfit(self) -> str:
        return f"input {self.name!r} takes {_spell(self._size)}"


def image_axes(inputs: Inputs) -> tuple[bool, int, tuple[int | None, int | None]]:
    """Whether the channels come first, their number, and the height and width where fixed."""
    if len(inputs) == 1:
        (tensor,) = inputs.values()
        shape = [dim if isinstance(dim, int) and dim > 0 else None for dim in tensor.shape or ()]
        match shape if np.can_cast(np.uint8, tensor.dtype) and tensor.dtype.kind != "O" else ():
            case [None | 1, 1 | 3 as channels, height, width]:
                return True, int(channels), (height, width)
            case [None | 1, height, width, 1 | 3 as channels]:
                return False, int(channels), (height, width)
    raise ModelError(
        "images suit a model with one input, of shape [N, C, H, W] or [N, H, W, C], "
        "that takes a batch of 1, with 1 or 3 channels, and numbers up to 255"
    )


def _spell(size: Sequence[int | None]) -> str:
    return f"height {size[0] or 'any'} and width {size[1] or 'any'}"
