"""Decode and resize images. Pillow and OpenCV are imported when the first image comes."""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from io import BytesIO
from pathlib import Path
from threading import Semaphore
from typing import TYPE_CHECKING, Any, NamedTuple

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
_MAX_READS, _MAX_EXIF_SEGMENTS, _LONGEST_SIDE = 500_000, 64, 65_535
#: How many images of up to so many pixels the whole process decodes at once.
_TURNS = [(2_100_000, Semaphore(8)), (13_000_000, Semaphore(2)), (math.inf, Semaphore(1))]
_MOST_TURNED_PIXELS, _STRIP_PIXELS = 8_000_000, 1 << 18
_DAMAGE = (EOFError, LookupError, OSError, SyntaxError, TypeError, ValueError, struct.error)
_ORIENTATION_TAG = 0x0112
#: By EXIF's orientation: whether rows and columns swap, and then the step along each.
_UPRIGHT = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_OPENCV_NAMES = {"bilinear": "LINEAR", "bicubic": "CUBIC", "area": "AREA", "nearest": "NEAREST"}


def is_image(data: bytes) -> bool:
    return _MAGIC.match(data) is not None


def is_image_file(path: Path) -> bool:
    with path.open("rb") as file:
        return is_image(file.read(16)) or path.suffix.lower() in SUFFIXES


class Picture(NamedTuple):
    #: Height, width, and grey, RGB, or RGB and a byte that means nothing.
    stored: Array
    #: EXIF's.
    orientation: int = 1

    @property
    def size(self) -> Size:
        height, width, _ = self.upright().shape
        return height, width

    def upright(self) -> Array:
        swapped, down, across = _UPRIGHT[self.orientation]
        return (self.stored.swapaxes(0, 1) if swapped else self.stored)[::down, ::across]

    def resized(self, size: Size, interpolation: Interpolation) -> Array:
        """Upright: height, width and one or three channels."""
        is_huge = self.stored[..., 0].size > _MOST_TURNED_PIXELS
        if self.orientation == 1 or not is_huge or interpolation in ("nearest", "area"):
            return _resize(self.upright(), size, interpolation)[..., :3]
        # Turning it afterwards saves a copy, and with the other methods changes only the rounding.
        stored_size = (size[1], size[0]) if _UPRIGHT[self.orientation][0] else size
        small = _resize(self.stored, stored_size, interpolation)
        return Picture(small, self.orientation).upright()[..., :3]


@contextmanager
def decoded(data: bytes, grey: bool, max_pixels: int) -> Iterator[Picture]:
    """In 8 bits a channel. Alpha is dropped, as MXNet drops it. It may wait for other images."""
    with _refusing_damage():
        image = _open(data, max_pixels)
    with next(turns for most, turns in _TURNS if image.width * image.height <= most):
        with _refusing_damage():
            stored = _webp(data, grey) if image.format == "WEBP" else _load(image, grey)
        orientation = _orientation(image)
        image.close()
        yield Picture(stored, orientation)


def _resize(pixels: Array, size: Size, interpolation: Interpolation) -> Array:
    if size == pixels.shape[:2]:
        return pixels
    if pixels.shape[2] == 4:  # whole pixels are copied much faster than their bytes
        pixels = np.ascontiguousarray(pixels.view(np.uint32)).view(np.uint8)
    if interpolation in _OPENCV_NAMES:
        cv2 = _opencv()
        cv2.ipp.setUseIPP(False)  # set by thread; its bicubic rounds otherwise than MXNet's
        method = getattr(cv2, f"INTER_{_OPENCV_NAMES[interpolation]}")
        pixels = cv2.resize(pixels, size[::-1], interpolation=method)
    else:
        from PIL.Image import Resampling

        method = Resampling[interpolation.removeprefix("pillow-").upper()]
        pixels = np.asarray(_as_image(np.ascontiguousarray(pixels)).resize(size[::-1], method))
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
    if max(image.size) > _LONGEST_SIDE:  # each row takes memory of its own, however narrow
        raise TooLargeError(f"a side of the image is past the limit of {_LONGEST_SIDE:,} pixels")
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


def _load(image: "Image", grey: bool) -> Array:
    width, height = image.size
    one_channel = grey or image.mode in ("1", "L", "LA", "I;16")
    # Zeros, as a file may leave pixels out.
    pixels = np.zeros((height, width, 1 if one_channel else 4), np.uint8)
    if image.mode in (("L",) if one_channel else ("RGB", "RGBA")):
        image.im = _as_image(pixels).im  # the decoder then writes straight into the array
        image.load()
        return pixels
    image.load()
    image.info.pop("transparency", None)
    rows = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        strip = image.crop((0, top, width, min(top + rows, height)))
        if strip.mode == "I;16":  # Pillow would clip it to 255
            values = np.asarray(strip) >> 8
        else:
            values = np.asarray(strip.convert("L" if one_channel else "RGB"))
        pixels[top : top + rows, :, :3] = np.atleast_3d(values)
    return pixels


def _webp(data: bytes, grey: bool) -> Array:
    """Pillow would hold four copies of the pixels."""
    cv2 = _opencv()
    flags = cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR_RGB
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        raise ValueError("its pixels cannot be decoded")
    return np.atleast_3d(pixels)


def _as_image(pixels: Array) -> "Image":
    """With one or four channels, it shares the array's memory."""
    from PIL.Image import frombuffer

    height, width, channels = pixels.shape
    mode = {1: "L", 3: "RGB", 4: "RGBX"}[channels]
    return frombuffer(mode, (width, height), pixels, "raw", mode, 0, 1)


def _orientation(image: "Image") -> int:
    try:
        stated = image.getexif().get(_ORIENTATION_TAG)
    except _DAMAGE:  # viewers show such an image as it is stored
        return 1
    return stated if stated in _UPRIGHT else 1


@cache
def _opencv() -> Any:
    import cv2

    cv2.setNumThreads(1)  # its pool is sized by the host's cores, whatever the container's quota
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # clients could fill the log
    return cv2
