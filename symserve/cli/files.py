"""Read the arrays that users supply, and write results so that a failure costs nothing."""

import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from symserve.errors import InputError, SymserveError
from symserve.runtime.tensors import Array

#: The key of an array that came without a name, as `numpy.savez` would call it.
UNNAMED = "arr_0"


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
        KeyError,
        MemoryError,
        RuntimeError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: {cause}") from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # Not numpy.savez, whose own keywords could collide with an output's name.
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. It, and any file written beside it, takes its place if all goes well."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise SymserveError(f"cannot write {path}: it is not a regular file")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".symserve-") as folder:
            draft = Path(folder, path.name)
            yield draft
            for written in sorted(draft.parent.iterdir(), key=draft.__eq__):
                with written.open("rb+") as file:
                    os.fsync(file.fileno())
                written.replace(path.with_name(written.name))
    except OSError as error:
        raise SymserveError(f"cannot write {path}: {error.strerror}") from None


def _from_json(document: Any) -> dict[str, Array]:
    match document:
        case {"inputs": [{"name": _}, *_] as tensors}:
            return {
                t["name"]: _array(t["data"], t["datatype"]).reshape(t["shape"]) for t in tensors
            }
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
