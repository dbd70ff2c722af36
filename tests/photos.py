"""Made-up images, and the files that hold them."""

import io

import numpy as np
from PIL import Image


def photo(width, height, seed=0):
    """Patches of colour under a fine grain, which each way of resizing treats differently."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
    smooth = np.asarray(patches.resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray((smooth + random.normal(0, 8, smooth.shape)).clip(0, 255).astype("u1"))


def saved(image, kind="PNG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        stream := io.BytesIO(), kind, **options
    )
    return stream.getvalue()


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()
