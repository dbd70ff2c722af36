"""The bodies that clients of Multi Model Server and SageMaker send: forms, JSON, CSV and NPY."""

import codecs
import io
import math
import tokenize
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import simdjson
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from symserve.arrays import Array
from symserve.errors import InputError, MediaTypeError, TooLargeError
from symserve.pixels import is_image
from symserve.runtime.tensors import TensorSpec
from symserve.serving.datatypes import from_json
from symserve.serving.json_limits import check_depth

#: Parsing takes up to 20 times this in memory. SageMaker itself allows 6 MB.
MAX_CSV_BYTES = 16 << 20
MAX_FIELDS = 128
#: The name of a body that is no form.
BODY = "body"

_NPY_HEADERS = {
    b"\x93NUMPY\x01\x00": np.lib.format.read_array_header_1_0,
    b"\x93NUMPY\x02\x00": np.lib.format.read_array_header_2_0,
}
_NPY_ERRORS = (
    *(ArithmeticError, LookupError, MemoryError, RecursionError, SyntaxError, TypeError),
    *(ValueError, tokenize.TokenError),
)
_MOST_AXES = 32


class Part(NamedTuple):
    media_type: str
    data: bytes

    @property
    def is_image(self) -> bool:
        # The bytes come first: curl sends a file as a form's type, or with none.
        return is_image(self.data) or "image" in self.media_type


def read_parts(body: bytes, content_type: bytes) -> dict[str, Part]:
    """A form's fields by name, or else the whole body."""
    media_type, options = parse_options_header(content_type.decode("latin-1"))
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
    if not data or data.isspace():
        raise InputError("the request holds no data")
    if data.startswith(b"\x93NUMPY") or part.media_type == "application/x-npy":
        spec = _only(specs)
        return {spec.name: np.require(spec.cast(_from_npy(data)), requirements=["C", "A"])}
    if part.media_type == "text/csv":
        spec = _only(specs)
        return {spec.name: spec.cast(_as_examples(_from_csv(data, spec), spec))}
    if part.media_type != "application/json" and data.lstrip()[:1] not in b"[{":
        raise MediaTypeError("send an image, or application/json, application/x-npy or text/csv")
    check_depth(data, depth)
    return _from_json(data, specs)


def _only(specs: Mapping[str, TensorSpec]) -> TensorSpec:
    if len(specs) != 1:
        raise InputError(f"send a JSON object or a form, with a field for each of {list(specs)}")
    return next(iter(specs.values()))


def _from_json(text: bytes, specs: Mapping[str, TensorSpec]) -> dict[str, Array]:
    try:
        document = simdjson.Parser().parse(text)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"the data is not JSON: {error}") from None
    if not isinstance(document, simdjson.Object):
        spec, shape = _only(specs), _nesting(document)
        del document  # and the parser's memory with it
        return {spec.name: from_json(text.strip(), spec, shape)}
    if len(document) != len(specs) or set(document.keys()) != specs.keys():
        raise InputError(f"send a nested list, or an object with one for each of {list(specs)}")
    shapes = {name: _nesting(document[name]) for name in specs}
    return {
        name: from_json(document[name].mini, spec, shapes[name])  # type: ignore[union-attr,arg-type]
        for name, spec in specs.items()
    }


def _nesting(value: object) -> list[int]:
    shape: list[int] = []
    while isinstance(value, simdjson.Array) and len(shape) < _MOST_AXES:
        shape.append(len(value))
        value = value[0] if shape[-1] else None
    if not shape or not shape[-1]:
        raise InputError("a tensor is a nested list that holds at least one value")
    return shape


def _from_npy(data: bytes) -> Array:
    """Not `numpy.load`, which allocates whatever the header claims."""
    if (read_header := _NPY_HEADERS.get(data[:8])) is None:
        raise InputError("the data is not in version 1 or 2 of the NPY format")
    try:
        stream = io.BytesIO(data)
        stream.seek(8)
        shape, fortran_order, dtype = read_header(stream)
        values = np.frombuffer(data, dtype, offset=stream.tell())
        if min(shape, default=1) < 1:
            raise ValueError("it holds no values")
        return values.reshape(shape, order="F" if fortran_order else "C")
    except _NPY_ERRORS as error:
        raise InputError(f"the NPY data is unusable: {error!s:.200}") from None


def _from_csv(data: bytes, spec: TensorSpec) -> Array:
    if len(data) > MAX_CSV_BYTES:
        raise TooLargeError(f"CSV is limited to {MAX_CSV_BYTES >> 20} MiB; send NPY")
    # A float would round a large integer.
    exact = spec.dtype.kind in "iu" and b"." not in data
    try:
        lines = [line.decode() for line in data.splitlines() if line.strip()]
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
