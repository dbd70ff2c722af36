"""Tensor contents on the wire: the Open Inference Protocol's JSON form and Triton's binary one."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson
import simdjson
from simdjson import Array as JsonArray
from simdjson import Object as JsonObject

from symserve.arrays import Array
from symserve.errors import InputError
from symserve.runtime.tensors import TensorSpec
from symserve.serving.json_limits import PIECE_BYTES, structure

DATATYPES: dict[np.dtype[Any], str] = {
    np.dtype(bool): "BOOL",
    np.dtype(object): "BYTES",
    **{np.dtype(f"float{bits}"): f"FP{bits}" for bits in (16, 32, 64)},
    **{np.dtype(f"{u}int{b}"): f"{u}int{b}".upper() for u in ("", "u") for b in (8, 16, 32, 64)},
}

#: What a Python string and onnxruntime's copy of it take, before their characters.
TEXT_BYTES = 96

_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_BUFFERS: dict[str, tuple[Any, np.dtype[Any]]] = {
    "f": ("d", np.dtype("float64")),
    "i": ("i", np.dtype("int64")),
    "u": ("u", np.dtype("uint64")),
}
#: Past this, a number written with a point or an exponent may have been rounded in parsing.
_EXACT_IN_FLOAT = 2**53
_PARSER, _LONGEST_FOR_SHARED_PARSER = simdjson.Parser(), 1 << 20
# As numbers, which bytes are searched for much faster than other bytes.
_BRACKET, _END, _LETTER_N = b"[]n"
_NUMPY = orjson.OPT_SERIALIZE_NUMPY
_PIECE_ELEMENTS = 1 << 15
_LENGTH = struct.Struct("<I")


def from_json(text: bytes, spec: TensorSpec, shape: Sequence[int], marks: bytes = b"") -> Array:
    """`text` is an array that is flat, or nested exactly as `shape` says.

    `marks` is its `structure`, where the caller already has that.
    """
    if len(text) <= PIECE_BYTES and text.rfind(_BRACKET) == 0:
        array = _values(text, spec)
    elif text[0] != _BRACKET:
        raise InputError(f"input {spec.name!r} needs a list as its data, or a binary_data_size")
    else:
        if nested := text.find(_BRACKET, 1) > 0:
            _check_nesting(marks or structure(text), spec, shape)
        pieces = [text] if spec.dtype == object else _pieces(text, nested)
        array = np.concatenate([_values(piece, spec) for piece in pieces])
    try:
        return array.reshape(shape)
    except ValueError:
        raise _wrong_length(spec, shape, f"{array.size} values", math.prod(shape)) from None


def to_json(array: Array) -> bytes:
    if array.size > _PIECE_ELEMENTS and len(array) > 1:  # orjson holds the GIL while it works
        pieces = np.array_split(array, min(len(array), array.size // _PIECE_ELEMENTS + 1))
        return b"[%b]" % b",".join([to_json(piece)[1:-1] for piece in pieces])
    numeric = array.dtype.kind != "O"
    text = orjson.dumps(array if numeric and array.ndim else array.tolist(), option=_NUMPY)
    if not (numeric and _LETTER_N in text):  # orjson writes NaN and infinity as null
        return text
    items = array.astype(object)
    items[np.isnan(array)] = "NaN"
    items[array == math.inf] = "Infinity"
    items[array == -math.inf] = "-Infinity"
    return orjson.dumps(items.tolist())


def from_binary(data: memoryview, spec: TensorSpec, shape: Sequence[int]) -> Array:
    count = math.prod(shape)
    if spec.kind == "O":
        texts = _unpack_texts(data, spec, count)
        if len(texts) != count:
            raise _wrong_length(spec, shape, f"{len(texts)} values", count)
        return np.array(texts, object).reshape(shape)
    if len(data) != count * spec.dtype.itemsize:
        raise _wrong_length(spec, shape, f"{len(data)} bytes", count * spec.dtype.itemsize)
    if spec.kind == "b":
        return spec.cast(np.ndarray(shape, np.uint8, data))
    return np.ndarray(shape, spec.dtype, data)


def to_binary(array: Array) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    return b"".join(_LENGTH.pack(len(item)) + item for item in map(str.encode, array.flat))


def _values(text: bytes, spec: TensorSpec) -> Array:
    try:
        # A parser serves one document at a time, and keeps the memory of its largest.
        parser = _PARSER if len(text) <= _LONGEST_FOR_SHARED_PARSER else simdjson.Parser()
        try:
            data: Any = parser.parse(text)
        except RuntimeError:
            data = simdjson.Parser().parse(text)
    except (RuntimeError, ValueError) as error:
        bare = b"NaN" in text or b"Infinity" in text
        cause = 'write "NaN", "Infinity" and "-Infinity" in quotes' if bare else error
        raise InputError(f"the data of input {spec.name!r} is not JSON: {cause}") from None
    try:  # numbers go straight into a buffer, without becoming Python objects
        code, dtype = _BUFFERS[spec.kind]
        array = np.frombuffer(data.as_buffer(of_type=code), dtype)
    except (KeyError, TypeError, ValueError):
        items = (_element(item, spec) for item in _flattened(data))
        array = np.fromiter(items, float if spec.kind == "f" else spec.dtype)
    return spec.cast(array)


def _pieces(text: bytes, nested: bool) -> Iterator[bytes]:
    """A long array of numbers as several short ones.

    simdjson holds the GIL, and needs some ten times the text's memory, while it parses.
    """
    start, depth = 0, 0
    while (end := text.find(b",", start + PIECE_BYTES)) > 0:
        piece, opening = memoryview(text)[start:end], b"[" * depth
        if nested:
            codes = np.frombuffer(piece, np.uint8)
            depth += int(np.count_nonzero(codes == _BRACKET) - np.count_nonzero(codes == _END))
        else:
            depth = 1
        yield b"".join([opening, piece, b"]" * depth])
        start = end + 1
    yield b"[" * depth + text[start:]


def _check_nesting(found: bytes, spec: TensorSpec, shape: Sequence[int]) -> None:
    expected = b""
    if found.find(_BRACKET, 1) < 0:
        return  # the brackets are within its strings
    for size in reversed(shape[: shape.index(0) + 1] if 0 in shape else shape):
        if size * (len(expected) + 1) > len(found):
            break
        expected = b"[%b]" % ((expected + b",") * size)[:-1]
    else:
        if found == expected:
            return
    raise InputError(f"the data of input {spec.name!r} is neither flat nor nested as {list(shape)}")


def _flattened(data: JsonArray) -> Iterator[object]:
    for item in data:
        if isinstance(item, JsonArray):
            yield from _flattened(item)
        else:
            yield item


def _element(item: object, spec: TensorSpec) -> object:
    """One value, where the data is not all numbers of the tensor's own kind."""
    kind = spec.kind
    if isinstance(item, str) and (kind == "O" or (kind == "f" and item in _NON_FINITE)):
        return item if kind == "O" else _NON_FINITE[item]
    if kind == "b" and isinstance(item, int) and item in (0, 1):
        return item
    if type(item) is int or type(item) is float:
        if kind == "f":
            return item
        whole = type(item) is int or (item == int(item) and abs(item) < _EXACT_IN_FLOAT)
        if kind in "iu" and whole and np.iinfo(spec.dtype).min <= item <= np.iinfo(spec.dtype).max:
            return int(item)
    if isinstance(item, JsonObject):
        raise InputError(f"input {spec.name!r} holds an object where a value belongs")
    raise spec.misfit(item)


def _unpack_texts(data: memoryview, spec: TensorSpec, count: int) -> list[str]:
    texts: list[str] = []
    end = 0
    try:
        while end < len(data):
            if len(texts) > count:
                raise InputError(f"input {spec.name!r} has more values than its shape holds")
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            texts.append(str(data[start:end], "utf-8"))
    except struct.error:
        end = -1
    except UnicodeDecodeError:
        raise InputError(
            f"input {spec.name!r} holds bytes that are not UTF-8, as ONNX text must be"
        ) from None
    if end != len(data):
        raise InputError(
            f"the lengths within input {spec.name!r} do not add up to its {len(data)} bytes"
        )
    return texts


def _wrong_length(spec: TensorSpec, shape: Sequence[int], found: str, needed: int) -> InputError:
    return InputError(f"input {spec.name!r} has {found}; expected {needed} for shape {list(shape)}")
