"""How an image becomes a model's input. It is stored in the ONNX file, or configured."""

import math
from collections.abc import Mapping
from typing import Literal

import msgspec

from symserve.errors import ModelError

Interpolation = Literal[
    "bilinear", "bicubic", "area", "nearest", "pillow-bilinear", "pillow-bicubic"
]
ChannelOrder = Literal["RGB", "BGR"]
#: Height and width.
Size = tuple[int, int]

MAX_SIDE = 4096


class Preprocessing(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Resize, crop, order the channels, then `(pixel * scale - mean) / std`, from 0 to 255."""

    #: A number is the shorter side, and keeps the proportions. Height and width stretch the image.
    #: "none" leaves it as it is. By default it is stretched to the input's size.
    resize: int | Size | Literal["none"] | None = None
    #: The longer side at most, where `resize` gives the shorter.
    longest: int | None = None
    #: The middle of the resized image: a square, or height and width.
    crop: int | Size | None = None
    #: OpenCV's, which MXNet uses, or Pillow's, which smooth as they shrink.
    interpolation: Interpolation = "bilinear"
    channels: ChannelOrder = "RGB"
    scale: float = 1.0
    #: One number, or one for each channel, in the order of `channels`.
    mean: float | tuple[float, ...] = 0.0
    std: float | tuple[float, ...] = 1.0
    #: Whether the model's scores need a softmax to become the probabilities of labels.
    softmax: bool = False

    def __post_init__(self) -> None:
        for name in ("resize", "longest", "crop"):
            sides = getattr(self, name)
            if sides not in (None, "none") and not all(0 < n <= MAX_SIDE for n in each(sides)):
                raise ValueError(f"{name} must be from 1 to {MAX_SIDE}")
        for name in ("scale", "mean", "std"):
            numbers = each(getattr(self, name))
            if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
                raise ValueError(f"{name} takes one finite number, or one for each of 3 channels")
        if 0 in (self.scale, *each(self.std)):
            raise ValueError("neither scale nor std can be 0")
        if self.longest and not (isinstance(self.resize, int) and self.resize <= self.longest):
            raise ValueError("longest needs resize to be one number, and no larger")
        if self.crop and self.resize is None:
            raise ValueError("crop needs resize, as in resize 256 and crop 224")

    def __str__(self) -> str:
        stated = (
            f"{field.name} {','.join(map(_spell, each(value)))}".removesuffix(" True")
            for field in msgspec.structs.fields(self)
            if (value := getattr(self, field.name)) != field.default or field.name == "channels"
        )
        return ", ".join(stated)


def amended(base: Preprocessing | None, changes: Mapping[str, object]) -> Preprocessing | None:
    if not changes:
        return base
    try:
        fields = msgspec.structs.asdict(base) if base else {}
        return msgspec.convert({**fields, **changes}, Preprocessing)
    except msgspec.ValidationError as error:
        raise ModelError(f"preprocessing: {error}") from None


def each(value: float | tuple[float, ...]) -> tuple[float, ...]:
    return value if isinstance(value, tuple) else (value,)


def _spell(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
