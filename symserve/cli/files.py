"""Write results so that a failure costs nothing."""

import os
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from symserve.arrays import Array
from symserve.errors import SymserveError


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
