"""Read the arrays that users supply in files."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from symserve.errors import InputError

Array = NDArray[Any]

#: The key of an array that came without a name, as `numpy.savez` would call it.
UNNAMED = "arr_0"


class _Tensor(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any]


def read_arrays(path: Path) -> dict[str, Array]:
    """From .npy, .npz, or JSON: a nested list, lists by name, or an inference request."""
    try:
        if path.suffix.lower() == ".json":
            return _from_json(json.loads(path.read_bytes()))
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise ValueError("it is not a .npy, .npz or .json file")
            file.seek(0)
            loaded = np.load(file)
            found = {UNNAMED: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            return {name: np.asarray(array) for name, array in found.items()}
    except (
        EOFError,
        msgspec.ValidationError,
        MemoryError,
        RuntimeError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(f"{path}: {error}") from None


def _from_json(document: Any) -> dict[str, Array]:
    match document:
        case {"inputs": [dict(), *_] as listed}:
            tensors = msgspec.convert(listed, list[_Tensor])
            return {t.name: _array(t.data, t.datatype).reshape(t.shape) for t in tensors}
        case dict():
            return {name: _array(values) for name, values in document.items()}
    return {UNNAMED: _array(document)}


def _array(values: Any, datatype: str | None = None) -> Array:
    array = np.array(values)
    if array.dtype.kind == "U" and datatype != "BYTES":
        items = np.array(values, object)
        if {item for item in items.flat if isinstance(item, str)} <= {
            "NaN",
            "Infinity",
            "-Infinity",
        }:
            return items.astype(float)
    return array
