"""Decode and resize images. Pillow and OpenCV are imported when the first image comes."""

import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from symserve.arrays import Array
from symserve.errors import InputError, TooLargeError
from symserve.limits import Limits
from symserve.preprocessing import Interpolation, Size

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = Limits().image_pixels
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")

#: Each group is named after Pillow's plugin for the format.
_MAGIC = re.compile(
    rb"(?P<Jpeg>\xff\xd8\xff)|(?P<Png>\x89PNG)|(?P<WebP>RIFF....WEBP)|(?P<Bmp>BM....\0\0\0\0)",
    re.DOTALL,
)
#: A JPEG may go over all its pixels any number of times, at a few bytes a scan. Ten is usual.
_MAX_SCANNED_PIXELS, _START_OF_SCAN = 1 << 34, b"\xff\xda"
_MAX_READS, _MAX_EXIF_SEGMENTS = 500_000, 64
_LARGE_PIXELS, _LARGE_IMAGE_TURN = 8_000_000, threading.Lock()
_DAMAGE = (EOFError, LookupError, OSError, SyntaxError, TypeError, ValueError, struct.error)
_ORIENTATION_TAG = 0x0112
#: By EXIF's orientation, the transposition that sets the image upright.
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_OPENCV_NAMES = {"bilinear": "LINEAR", "bicubic": "CUBIC", "area": "AREA", "nearest": "NEAREST"}


def is_image(data: bytes) -> bool:
    return _MAGIC.match(data) is not None


def is_image_file(path: Path) -> bool:
    with path.open("rb") as file:
        return is_image(file.read(16)) or path.suffix.lower() in SUFFIXES


@contextmanager
def decoded(data: bytes, channels: int, max_pixels: int) -> Iterator["Image"]:
    """Upright, in 8-bit RGB or grey. Alpha is dropped, as MXNet drops it.

    An image takes about 11 bytes a pixel until it is resized, so large ones take turns.
    """
    with _refusing_damage():
        image = _open(data, max_pixels)
    with _LARGE_IMAGE_TURN if image.width * image.height > _LARGE_PIXELS else nullcontext():
        with _refusing_damage():
            image.load()
        yield _plain(image, channels)


def resize(image: "Image", size: Size, interpolation: Interpolation) -> Array:
    """Height, width and channels."""
    if size == (image.height, image.width):
        pixels = np.asarray(image)
    elif interpolation in _OPENCV_NAMES:
        cv2 = _opencv()
        cv2.ipp.setUseIPP(False)  # set by thread; its bicubic rounds otherwise than MXNet's
        method = getattr(cv2, f"INTER_{_OPENCV_NAMES[interpolation]}")
        pixels = cv2.resize(np.asarray(image), size[::-1], interpolation=method)
    else:
        from PIL.Image import Resampling

        method = Resampling[interpolation.removeprefix("pillow-").upper()]
        pixels = np.asarray(image.resize(size[::-1], method))
    return pixels.reshape(*size, -1)


class _FewReads(BytesIO):
    """Pillow takes a file's segments one by one in Python, and keeps the unknown ones."""

    _left = _MAX_READS

    def read(self, size: int | None = -1, /) -> bytes:
        self._left -= 1
        if self._left < 0:
            raise TooLargeError("the image is cut into too many pieces")
        return super().read(size)


def _open(data: bytes, max_pixels: int) -> "Image":
    if (magic := _MAGIC.match(data)) is None:
        raise InputError("the image is not a JPEG, PNG, WebP or BMP file")
    kind = magic.lastgroup
    if kind == "Jpeg" and data.count(b"Exif\0\0") > _MAX_EXIF_SEGMENTS:
        raise TooLargeError("the image's EXIF data is cut into too many pieces")
    # Not `Image.open`, which would apply a global pixel limit of its own.
    plugin = import_module(f"PIL.{kind}ImagePlugin")
    image: Image = getattr(plugin, f"{kind}ImageFile")(_FewReads(data))
    pixels = image.width * image.height
    if pixels > max_pixels:
        raise TooLargeError(
            f"the image has {image.width}x{image.height} pixels, past the limit of {max_pixels:,}"
        )
    if kind == "Jpeg" and pixels * data.count(_START_OF_SCAN) > _MAX_SCANNED_PIXELS:
        raise TooLargeError("the JPEG has too many scans")
    return image


@contextmanager
def _refusing_damage() -> Iterator[None]:
    from PIL.Image import DecompressionBombError

    try:
        yield
    except DecompressionBombError:
        raise TooLargeError("the image has too many pixels") from None
    except _DAMAGE as error:
        raise InputError(f"the image is damaged: {error!s:.100}") from None


def _plain(image: "Image", channels: int) -> "Image":
    from PIL import Image

    turn = _turn(image)
    image.info.pop("transparency", None)
    if image.mode == "I;16":  # Pillow would clip it to 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode != (mode := "RGB" if channels == 3 else "L"):
        image = image.convert(mode)
    return image.transpose(Image.Transpose[turn]) if turn else image


def _turn(image: "Image") -> str | None:
    try:
        return _UPRIGHT.get(image.getexif().get(_ORIENTATION_TAG, 1))
    except _DAMAGE:  # viewers show such an image as it is stored
        return None


@cache
def _opencv() -> Any:
    import cv2

    cv2.setNumThreads(1)  # its pool is sized by the host's cores, whatever the container's quota
    return cv2
