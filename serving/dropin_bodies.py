"""The bodies that clients of Multi Model Server and SageMaker send: forms, JSON, CSV and NPY."""

import codecs
import io
import math
import tokenize
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from symserve.arrays import Array
from symserve.errors import InputError, MediaTypeError, TooLargeError
from symserve.pixels import is_image
from symserve.runtime.tensors import TensorSpec
from symserve.serving.datatypes import from_json
from symserve.serving.json_limits import check_depth, structure

#: Parsing takes up to 20 times this in memory. SageMaker itself allows 6 MB.
MAX_CSV_BYTES = 16 << 20
MAX_FIELDS = 128
#: The name of a body that is no form.
BODY = "body"

_NPY_HEADERS = {
    b"\x93NUMPY\x01\x00": np.lib.format.read_array_header_1_0,
    b"\x93NUMPY\x02\x00": np.lib.format.read_array_header_2_0,
}
#: A header is one line of text, after the version and a length that may hold any byte.
_NPY_PREAMBLE_BYTES, _NPY_HEADER_BYTES = 12, 10_000
_NPY_ERRORS = (
    *(ArithmeticError, LookupError, MemoryError, RecursionError, SyntaxError, TypeError),
    *(ValueError, tokenize.TokenError),
)
_MOST_AXES = 32
_parsed_type = lru_cache(16)(parse_options_header)
_BLANKS = bytes(code for code in range(128) if chr(code).isspace())


class Part(NamedTuple):
    media_type: str
    data: bytes

    @property
    def is_image(self) -> bool:
        # The bytes come first: curl sends a file as a form's type, or with none.
        return is_image(self.data) or "image" in self.media_type


def read_parts(body: bytes, content_type: bytes) -> dict[str, Part]:
    """A form's fields by name, or else the whole body."""
    media_type, options = _parsed_type(content_type.decode("latin-1"))
    if media_type != "multipart/form-data":
        return {BODY: Part(media_type, body)}
    fields: list[tuple[MultipartSegment, list[bytes | bytearray]]] = []
    try:
        with PushMultipartParser(options.get("boundary", ""), max_segment_count=MAX_FIELDS) as form:
            for event in form.parse(body):
                if isinstance(event, MultipartSegment):
                    fields.append((event, []))
                elif event:
                    fields[-1][1].append(event)
    except MultipartError as error:
        raise InputError(f"the form is damaged: {error}") from None
    parts = {f.name or "": Part(f.content_type or "", b"".join(chunks)) for f, chunks in fields}
    if len(parts) < len(fields):
        raise InputError("the form repeats a field; send one image or tensor for each input")
    return parts


def read_tensors(part: Part, specs: Mapping[str, TensorSpec], depth: int) -> dict[str, Array]:
    """For the only input, or from a JSON object, by name. Their shapes are still to be checked."""
    data = part.data.removeprefix(codecs.BOM_UTF8)
    if not data.strip(_BLANKS):
        raise InputError("the request holds no data")
    if data.startswith(b"\x93NUMPY") or part.media_type == "application/x-npy":
        spec = _only(specs)
        return {spec.name: spec.cast(_from_npy(data))}
    if part.media_type == "text/csv":
        spec = _only(specs)
        return {spec.name: spec.cast(_as_examples(_from_csv(data, spec), spec))}
    if part.media_type != "application/json" and data.lstrip()[:1] not in b"[{":
        raise MediaTypeError("send an image, or application/json, application/x-npy or text/csv")
    return _from_json(data.strip(), specs, depth)


def _only(specs: Mapping[str, TensorSpec]) -> TensorSpec:
    if len(specs) != 1:
        raise InputError(f"send a JSON object or a form, with a field for each of {list(specs)}")
    return next(iter(specs.values()))


def _from_json(text: bytes, specs: Mapping[str, TensorSpec], depth: int) -> dict[str, Array]:
    if not text.startswith(b"{"):
        spec = _only(specs)
        return {spec.name: _from_lists(text, spec, depth)}
    try:
        lists = msgspec.structs.astuple(msgspec.json.decode(text, type=_object_of(*specs)))
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        check_depth(text, depth)
        expected = f"a nested list, or an object with one for each of {list(specs)}"
        raise InputError(f"send {expected}: {error!s:.200}") from None
    return {
        name: _from_lists(bytes(raw), spec, depth)
        for (name, spec), raw in zip(specs.items(), lists, strict=True)
    }


@lru_cache(256)
def _object_of(*names: str) -> type[msgspec.Struct]:
    """Unlike a dict, it stops at the first unknown key, of which there may be millions."""
    keys = {f"input{index}": name for index, name in enumerate(names)}
    fields = [(field, msgspec.Raw) for field in keys]
    return msgspec.defstruct("Inputs", fields, rename=keys, forbid_unknown_fields=True)


def _from_lists(text: bytes, spec: TensorSpec, depth: int) -> Array:
    """The shape is that of the first list at each depth. `from_json` holds the others to it."""
    marks = structure(text)
    check_depth(marks.translate(None, b","), depth)
    rank = len(marks) - len(marks.lstrip(b"["))
    if not 0 < rank <= _MOST_AXES or b"]" * rank not in marks:
        raise InputError(f"input {spec.name!r} must be evenly nested lists that make {spec}")
    shape = [marks.index(b"]") - rank + 1]
    for inner in range(1, rank):
        end = marks.index(b"]" * (inner + 1))
        shape.insert(0, marks.count(b"[" * inner, rank - inner, end))
    return from_json(text, spec, shape, marks)


def _from_npy(data: bytes) -> Array:
    """Not `numpy.load`, which allocates whatever the header claims."""
    if data[:8] not in _NPY_HEADERS:
        raise InputError("the data is not in version 1 or 2 of the NPY format")
    try:
        header = data[: data.index(b"\n", _NPY_PREAMBLE_BYTES, _NPY_HEADER_BYTES) + 1]
        shape, fortran_order, dtype, offset = _npy_header(header)
        values = np.frombuffer(data, dtype, offset=offset)
        values = values.reshape(shape, order="F" if fortran_order else "C")
        return values if values.flags.aligned and not fortran_order else values.copy()
    except _NPY_ERRORS as error:
        raise InputError(f"the NPY data is unusable: {error!s:.200}") from None


@lru_cache(64)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """NumPy compiles it as Python, which takes longer than a small model does."""
    stream = io.BytesIO(header)
    shape, fortran_order, dtype = _NPY_HEADERS[stream.read(8)](stream)
    if min(shape, default=1) < 1:
        raise ValueError("it holds no values")
    return shape, fortran_order, dtype, stream.tell()


def _from_csv(data: bytes, spec: TensorSpec) -> Array:
    if len(data) > MAX_CSV_BYTES:
        raise TooLargeError(f"CSV is limited to {MAX_CSV_BYTES >> 20} MiB; send NPY")
    # A float would round a large integer.
    exact = spec.dtype.kind in "iu" and b"." not in data
    if (exact or spec.kind == "f") and b"[" not in data and b'"' not in data:
        # Most tables are JSON but for the brackets, and that is parsed several times faster.
        rows = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
        with suppress(InputError):
            return _from_lists(
                b"".join([b"[[", rows.rstrip().replace(b"\n", b"],["), b"]]"]), spec, 2
            )
    lines = filter(str.strip, io.TextIOWrapper(io.BytesIO(data), "ascii"))
    try:
        dtype = spec.dtype if exact else np.dtype(float)
        return np.loadtxt(lines, dtype, comments=None, delimiter=",", quotechar='"', ndmin=2)
    except ValueError as error:
        cause = str(error).partition("; use `usecols`")[0]
        raise InputError(f"CSV is numbers and commas, with no header: {cause:.200}") from None


def _as_examples(table: Array, spec: TensorSpec) -> Array:
    """A line is one example, flattened. Where its size is fixed, it may span lines or share one."""
    if spec.shape is None:
        return table
    columns, free = table.shape[1], [dim for dim in spec.shape[1:] if not isinstance(dim, int)]
    example = [dim if isinstance(dim, int) else -1 for dim in spec.shape[1:]]
    size = abs(math.prod(example))
    if len(free) > 1:
        raise InputError(f"CSV cannot give the sizes of {spec.name!r}, {spec}; send JSON or NPY")
    if size and free and columns % size == 0:
        return table.reshape(len(table), *example)
    if size and not free and table.size % size == 0 and (size % columns == 0 or len(table) == 1):
        return table.reshape(-1, *example)
    raise InputError(f"{len(table)} lines of {columns} values do not make {spec.name!r}, {spec}")
