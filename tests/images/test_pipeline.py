"""From an image file to a tensor."""

import struct
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps

from symserve.errors import InputError, ModelError, TooLargeError
from symserve.images import ImageInput
from symserve.pixels import decoded
from symserve.preprocessing import amended
from symserve.runtime.tensors import TensorSpec
from tests.photos import photo, saved

RGB = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3) * 3
GREY = RGB[..., 0]
ANY_SIZE = ("N", "H", "W", 3)


def image_input(shape=ANY_SIZE, dtype="float32", **steps):
    return ImageInput({"x": TensorSpec("x", np.dtype(dtype), shape)}, amended(None, steps))


def as_it_is(data):
    return image_input(resize="none").read(data)[0][0]


def png(width, height, depth, colour_type, rows):
    def chunk(kind, data):
        body = kind + data
        return struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))

    head = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def deep_png(pixels, colour_type):
    values = (pixels.astype(int) * 256 + 77).astype(">u2")
    return png(6, 4, 16, colour_type, [row.tobytes() for row in values])


def palette_png():
    image = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6))
    image.putpalette(RGB.tobytes())
    return saved(image, transparency=bytes(range(24)))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(RGB), RGB),
        (saved(RGB, "BMP"), RGB),
        (saved(RGB, "WEBP", lossless=True), RGB),
        (saved(np.dstack([RGB, GREY])), RGB),
        (palette_png(), RGB),
        (deep_png(RGB, 2), RGB),
        (deep_png(np.dstack([RGB, GREY]), 6), RGB),
        (saved(GREY), np.dstack([GREY] * 3)),
        (saved(np.dstack([GREY, 255 - GREY])), np.dstack([GREY] * 3)),
        (deep_png(GREY, 0), np.dstack([GREY] * 3)),
        (deep_png(np.dstack([GREY, GREY // 2]), 4), np.dstack([GREY] * 3)),
        (saved(GREY > 99), np.dstack([(GREY > 99) * 255] * 3)),
    ],
    ids=lambda _: "",
)
def test_every_kind_of_pixel(data, expected, monkeypatch):
    monkeypatch.setattr("symserve.pixels._STRIP_PIXELS", 18)
    np.testing.assert_array_equal(as_it_is(data), expected)


def test_cmyk():
    data = saved(Image.new("CMYK", (8, 8), (255, 0, 127, 51)), "JPEG", quality=100)
    np.testing.assert_allclose(as_it_is(data)[4, 4], [0, 204, 102], atol=2)


@pytest.mark.parametrize(
    ("orientation", "upright"),
    # EXIF says on which sides of the picture the stored first row and first column lie.
    {
        1: RGB,
        2: RGB[:, ::-1],
        3: RGB[::-1, ::-1],
        4: RGB[::-1],
        5: RGB.swapaxes(0, 1),
        6: RGB.swapaxes(0, 1)[:, ::-1],
        7: RGB.swapaxes(0, 1)[::-1, ::-1],
        8: RGB.swapaxes(0, 1)[::-1],
        9: RGB,
    }.items(),
)
def test_orientation(orientation, upright):
    np.testing.assert_array_equal(as_it_is(saved(RGB, orientation=orientation)), upright)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("method", ["nearest", "area", "bilinear", "bicubic", "pillow-bilinear"])
def test_a_huge_image_is_turned_to_the_same_effect(orientation, method, monkeypatch):
    monkeypatch.setattr("symserve.pixels._MOST_TURNED_PIXELS", 0)
    data = saved(photo(61, 47), orientation=orientation)
    upright = saved(ImageOps.exif_transpose(Image.open(BytesIO(data))))
    read = image_input(resize=20, interpolation=method).read
    np.testing.assert_allclose(read(data)[0], read(upright)[0], atol=1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_the_pixels_are_held_only_once(kind):
    data = saved(Image.new("RGB", (1000, 1000)), kind)
    read = image_input(resize=8).read
    read(data)
    tracemalloc.start()
    try:
        read(data)
        assert tracemalloc.get_traced_memory()[1] < 4.5e6
    finally:
        tracemalloc.stop()


def test_a_large_image_waits_for_another_and_a_small_one_does_not():
    large, read = saved(Image.new("1", (4000, 4000))), image_input((1, 1, 2, 2), mean=0).read
    with ThreadPoolExecutor(2) as threads:
        with decoded(large, True, 1 << 30):
            waiting = threads.submit(read, large)
            threads.submit(read, saved(RGB)).result(60)
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
        assert not waiting.result(60)[0].any()


def test_damaged_exif_costs_only_the_orientation():
    np.testing.assert_array_equal(as_it_is(saved(RGB, exif=b"Exif\0\0nonsense")), RGB)


def test_the_order_of_the_steps():
    steps = {"channels": "BGR", "scale": 0.5, "mean": [1, 2, 3], "std": [2, 4, 8]}
    tensor, view = image_input((1, 3, 2, 4), resize=4, crop=[2, 4], **steps).read(saved(RGB))
    expected = (RGB[1:3, 1:5, ::-1] * 0.5 - [1, 2, 3]) / [2, 4, 8]
    np.testing.assert_array_equal(tensor, expected.transpose(2, 0, 1)[None])
    assert (tensor.dtype, tensor.flags.c_contiguous, view.offset) == ("float32", True, (1, 1))


def test_one_channel_of_bytes():
    data = saved(Image.new("RGB", (9, 9), (200, 100, 50)))
    tensor, _ = image_input(("N", 1, 2, 5), "uint8", channels="RGB").read(data)
    assert (tensor.dtype, tensor.shape) == ("uint8", (1, 1, 2, 5))
    assert (tensor == round(0.299 * 200 + 0.587 * 100 + 0.114 * 50)).all()


@pytest.mark.parametrize(
    ("interpolation", "expected"),
    [
        ("nearest", 0),  # the first pixel
        ("bilinear", 80),  # the middle two
        ("bicubic", 76),  # weights of -3/32, 19/32, 19/32 and -3/32
        ("area", 90),
        ("pillow-bilinear", 88),  # weights of 5, 7, 7 and 5
    ],
)
def test_interpolation(interpolation, expected):
    data = saved(np.uint8([[0, 40, 120, 200]]))
    assert image_input((1, 1, 1, 1), interpolation=interpolation).read(data)[0] == expected


@pytest.mark.parametrize(
    ("steps", "size", "expected"),
    [
        ({"resize": 30}, (100, 40), (30, 75)),
        ({"resize": 30}, (40, 101), (75, 30)),
        ({"resize": 30, "longest": 50}, (100, 40), (20, 50)),
        ({"resize": 30, "longest": 50}, (1000, 1), (1, 50)),
        ({"resize": [7, 9]}, (100, 40), (7, 9)),
    ],
)
def test_sizes(steps, size, expected):
    assert image_input(**steps).read(saved(photo(*size)))[0].shape[1:3] == expected


@pytest.mark.parametrize(
    ("shape", "steps", "message"),
    [
        (ANY_SIZE, {"mean": 1}, "needs resize"),
        ((1, 3, 8, 8), {"resize": 8}, "needs crop"),
        ((1, 3, 8, 8), {"resize": [8, 9]}, "makes height 8 and width 9"),
        ((1, 3, 8, 8), {"resize": 7, "crop": 8}, "larger than resize"),
        ((1, 3, 8, 8), {"crop": 8}, "crop needs resize"),
        ((1, 1, 8, 8), {"mean": [1, 2, 3]}, "one channel"),
        ((1, 3, 8, 8), {"std": [1, 0, 1]}, "can be 0"),
        ((1, 3, 8, 8), {"mean": [1, 2]}, "each of 3 channels"),
        ((1, 3, 8, 8), {"mean": 1, "dtype": "uint8"}, "takes no scale"),
        ((1, 3, 8, 8), {"mean": 0, "dtype": "int8"}, "up to 255"),
        ((1, 3, 8, 8), {"meen": 1}, "unknown field `meen`"),
        ((1, 64), {"mean": 1}, "images suit"),
        ((2, 3, 8, 8), {"mean": 1}, "batch of 1"),
    ],
)
def test_preprocessing_that_cannot_work(shape, steps, message):
    with pytest.raises(ModelError, match=message):
        image_input(shape, **steps)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP"])
def test_half_a_file_is_refused(kind):
    data = saved(photo(64, 64), kind)
    with pytest.raises(InputError, match="damaged"):
        as_it_is(data[: len(data) // 2])


def test_limits_apply_before_the_pixels_are_made():
    with pytest.raises(TooLargeError, match="60000x60000"):
        as_it_is(png(60_000, 60_000, 8, 2, []))
    with pytest.raises(TooLargeError, match="a side"):
        as_it_is(png(1, 60_000_000, 8, 2, []))
    with pytest.raises(TooLargeError, match="limit of 23"):
        image_input(resize="none").read(saved(RGB), 23)
    with pytest.raises(TooLargeError, match="would reach the model"):
        image_input(resize=256, crop=224).read(saved(photo(30_000, 1)))
    jpeg = saved(Image.new("L", (2000, 2000)), "JPEG", progressive=True)
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    with pytest.raises(TooLargeError, match="scans"):
        as_it_is(jpeg[:-2] + last_scan * 5000 + jpeg[-2:])


def test_a_file_of_countless_pieces_is_refused():
    jpeg = saved(RGB, "JPEG")
    for segment, count in ((b"\xff\xe1\0\x09Exif\0\0x", 100), (b"\xff\xe5\0\2", 300_000)):
        with pytest.raises(TooLargeError, match="too many pieces"):
            as_it_is(jpeg[:2] + segment * count + jpeg[2:])
