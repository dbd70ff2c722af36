"""Read the arrays of a `.params` file, as any release of MXNet wrote it."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from onnx_ir import DataType

from symserve.arrays import Array
from symserve.errors import ConversionError

#: MXNet's type flags, as they stand in params files and in `__dtype__` attributes.
DTYPES: tuple[np.dtype[Any], ...] = (
    *map(np.dtype, ("f4", "f8", "f2", "u1", "i4", "i1", "i8", "?", "i2", "u2", "u4", "u8")),
    DataType.BFLOAT16.numpy(),
)
MAX_RANK = 32
#: The most that a sparse or compressed array may take once it is unpacked.
MAX_UNPACKED_BYTES = 16 << 30

_LIST_MAGIC = 0x112
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = range(3)
_INDEX_ARRAYS = {_DENSE: 0, _ROW_SPARSE: 1, _CSR: 2}


def read_params(file: IO[bytes], size: int) -> dict[str, Array]:
    """The arrays by variable name, without the `arg:` and `aux:` prefixes. All are dense."""
    zipped = file.read(2) == b"PK"
    file.seek(0)
    arrays: dict[str, Array] = {}
    for key, array in _read_zip(file) if zipped else _ListReader(file, size).arrays():
        name = key[4:] if key.startswith(("arg:", "aux:")) else key
        if name in arrays and not np.array_equal(arrays[name], array, equal_nan=True):
            raise ConversionError(f"it holds two different arrays named {name!r}")
        arrays[name] = array
    return arrays


class _ListReader:
    """MXNet 1's format. No size in it is trusted before the bytes are known to be there."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._left = file, size

    def arrays(self) -> Iterator[tuple[str, Array]]:
        if self._left < 8 or self._numbers("Q") != (_LIST_MAGIC,):
            raise ConversionError("not an MXNet params file" if self._left else "it is empty")
        _reserved, count = self._numbers("QQ")
        arrays = [self._array() for _ in range(count)]
        if self._numbers("Q") != (count,):
            raise ConversionError(f"its {count} arrays do not each have a name")
        for array in arrays:
            name = self._bytes(*self._numbers("Q")).decode(errors="replace")
            if array is not None:
                yield name, array

    def _array(self) -> Array | None:
        (magic,) = self._numbers("I")
        (storage,) = self._numbers("i") if magic in (_V2, _V3) else (_DENSE,)
        if storage not in _INDEX_ARRAYS:
            raise ConversionError(f"an array has the unknown storage type {storage}")
        stored_shape = self._shape() if storage != _DENSE else None
        # The oldest arrays have no magic number, and start with their rank.
        shape = self._shape() if magic in (_V1, _V2, _V3) else self._sizes(magic, "I")
        if shape is None or (shape == () and magic != _V3):
            return None  # declared, but never given a value
        _device_kind, _device_id = self._numbers("ii")
        dtype = self._dtype()
        if storage == _DENSE:
            return self._values(dtype, shape)
        layouts = [(self._dtype(), self._shape()) for _ in range(_INDEX_ARRAYS[storage])]
        values = self._values(dtype, stored_shape)
        return _densify(shape, values, *(self._values(*layout) for layout in layouts))

    def _shape(self) -> tuple[int, ...] | None:
        (rank,) = self._numbers("i")
        shape = None if rank == -1 else self._sizes(rank, "q")
        return None if shape and -1 in shape else shape

    def _sizes(self, rank: int, code: str) -> tuple[int, ...]:
        if not 0 <= rank <= MAX_RANK:
            raise ConversionError(f"it is damaged: an array claims {rank} axes")
        return self._numbers(f"{rank}{code}")

    def _dtype(self) -> np.dtype[Any]:
        (flag,) = self._numbers("i")
        if not 0 <= flag < len(DTYPES):
            raise ConversionError(f"it is damaged: an array has the unknown type flag {flag}")
        return DTYPES[flag]

    def _values(self, dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> Array:
        if shape is None or not all(0 <= size <= MAX_UNPACKED_BYTES for size in shape):
            raise ConversionError(f"it is damaged: an array claims the shape {shape}")
        data = self._bytes(math.prod(shape) * dtype.itemsize)
        try:
            return np.frombuffer(data, dtype).reshape(shape)
        except ValueError:  # empty, but with sizes whose product overflows
            raise ConversionError(f"it is damaged: an array claims the shape {shape}") from None

    def _numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self._bytes(struct.calcsize(f"<{layout}")))

    def _bytes(self, count: int) -> bytes:
        if count > self._left or len(data := self._file.read(count)) < count:
            raise ConversionError(
                f"it is truncated or damaged: {count} more bytes are declared, {self._left} remain"
            )
        self._left -= count
        return data


def _read_zip(file: IO[bytes]) -> Iterator[tuple[str, Array]]:
    """MXNet 2's format: an .npz, in which a sparse array is a folder of its parts."""
    try:
        with np.lib.npyio.NpzFile(file) as archive:
            assert archive.zip is not None
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_UNPACKED_BYTES:
                raise ConversionError(f"it unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB")
            parts = dict(archive)
        for name in [key.removesuffix("/format") for key in parts if key.endswith("/format")]:
            indices = ("indptr", "indices") if f"{name}/indptr" in parts else ("indices",)
            _, shape, *rest = (
                parts.pop(f"{name}/{p}") for p in ("format", "shape", "data", *indices)
            )
            parts[name] = _densify(tuple(shape.tolist()), *rest)
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        KeyError,
        MemoryError,
        OSError,
        RuntimeError,
        ValueError,
    ) as error:
        raise ConversionError(f"it is truncated or damaged: {error}") from None
    for name, array in parts.items():
        if not isinstance(array, np.ndarray) or array.dtype not in DTYPES:
            raise ConversionError(f"not an MXNet params file: {name!r} is no numeric array")
        yield name, array


def _densify(shape: tuple[int, ...], values: Array, *indices: Array) -> Array:
    """Expand a row-sparse array (row numbers), or a CSR one (row starts, column numbers)."""
    if math.prod(shape) * values.itemsize > MAX_UNPACKED_BYTES:
        raise ConversionError(f"a sparse array of shape {shape} is too large to make dense")
    try:
        dense = np.zeros(shape, values.dtype)
        if values.size and len(indices) == 1:
            dense[indices[0]] = values
        elif values.size:
            starts, columns = indices
            dense[np.searchsorted(starts, np.arange(len(values)), "right") - 1, columns] = values
    except (IndexError, ValueError) as error:
        raise ConversionError(f"it is damaged: a sparse array is inconsistent: {error}") from None
    return dense
