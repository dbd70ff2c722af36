"""What an inference request says besides its numbers, and whether that suits the model.

A client sends the same envelope again and again. So the arrays of numbers are cut out of the JSON
first, and what remains is parsed and checked only once.
"""

import math
import re
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple

import msgspec

from symserve.errors import InputError
from symserve.runtime.session import Session
from symserve.runtime.tensors import TensorSpec
from symserve.serving.datatypes import DATATYPES
from symserve.serving.json_limits import check_depth

#: The body bounds any other tensor, but an empty one could make the model allocate at will.
MAX_EMPTY_EXTENT = 1 << 24

#: Far more inputs and outputs than any model has, and far fewer than would strain memory.
_MOST_OBJECTS = 1 << 16

_MOST_REMEMBERED, _LONGEST_REMEMBERED = 256, 4096

_DATA = re.compile(rb'"data"\s*:\s*\[')
_QUOTE, _COMMA, _END_OF_ARRAY, _END_OF_OBJECT = b'",]}'
_CUTS = range(64)
_CUT = b'{"symserve:cut":%d}'
_Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]


class _Parameters(msgspec.Struct, frozen=True):
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: _Size = 0
    # It would change the answer, and so cannot be ignored like other parameters.
    shared_memory_region: str | None = None

    def __post_init__(self) -> None:
        if self.shared_memory_region:
            raise ValueError("shared memory is not supported")


_NO_PARAMETERS = _Parameters()


class _Input(msgspec.Struct):
    name: str
    shape: msgspec.Raw  # parsed only if it is short
    datatype: str
    data: msgspec.Raw = msgspec.Raw(b"null")
    parameters: _Parameters | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    #: It is kept while the request waits, and the budget does not count it.
    id: Annotated[str, msgspec.Meta(max_length=4096)] | None = None
    parameters: _Parameters | None = None


_DECODER = msgspec.json.Decoder(_Request)
_SHAPE = msgspec.json.Decoder(Annotated[tuple[_Size, ...], msgspec.Meta(max_length=32)])


class Source(NamedTuple):
    """Where an input's contents are."""

    spec: TensorSpec
    shape: tuple[int, ...]
    #: The number of an array that was cut out, JSON that was not, or a span of the binary part.
    place: int | bytes | slice


class Envelope(NamedTuple):
    #: In the graph's order.
    sources: list[Source]
    binary_length: int
    outputs: tuple[str, ...]
    #: For each output, whether it is wanted in binary.
    binary: tuple[bool, ...]
    #: The texts that `Codec.encode` has made for replies to this envelope, to use again.
    frames: dict[Any, bytes]
    #: For each output, how many top classes are wanted in its place. Empty if none are.
    classes: tuple[int, ...] = ()
    id: str | None = None


class Envelopes:
    """Reads those of one model, and remembers them. Several threads may use it."""

    def __init__(self, session: Session, depth: int) -> None:
        self._read = partial(read_envelope, session=session, depth=depth)
        self._recall = lru_cache(_MOST_REMEMBERED)(self._read)
        #: The latest with one array at most: its text before and after that, or else all of it.
        self._latest: tuple[bytes, bytes, Envelope] | None = None

    def read(self, text: bytes) -> tuple[Envelope, list[bytes]]:
        """The envelope, and the arrays that were cut out of it."""
        if latest := self._latest:
            before, after, envelope = latest
            if not after:
                if text == before:
                    return envelope, []
            elif text.startswith(before) and text.endswith(after):
                array = text[len(before) - 1 : 1 - len(after)]
                if array and _QUOTE not in array:  # or further keys would stand there
                    return envelope, [array]
        rest, arrays = cut_arrays(text)
        if len(rest) > _LONGEST_REMEMBERED:
            return self._read(rest, len(arrays)), arrays
        envelope = self._recall(rest, len(arrays))
        if not arrays:
            self._latest = text, b"", envelope
        elif len(arrays) == 1 and len(sides := rest.split(_CUT % 0)) == 2:
            for source in envelope.sources:
                if source.place == 0:  # only an input's array is parsed, and so proven to be one
                    self._latest = sides[0] + b"[", b"]" + sides[1], envelope
        return envelope, arrays


def cut_arrays(text: bytes) -> tuple[bytes, list[bytes]]:
    """The JSON with a marker for each `data` array that holds no string, and those arrays.

    This only has to guess well: the JSON and the inputs' arrays are then parsed in full.
    """
    arrays: list[bytes] = []
    kept, done, position = b"", 0, 0
    for _ in _CUTS:
        if position < 0 or not (found := _DATA.search(text, position)):
            break
        start = found.end() - 1
        position = text.find(_QUOTE, start)
        end = text.find(_END_OF_OBJECT, start, position if position > 0 else None)
        if end < 0:  # another key follows, or a string within the array
            end = text.rfind(_COMMA, start, position)
            if text[end + 1 : position].strip():
                continue
        if end > 0 and (array := text[start:end].rstrip())[-1] == _END_OF_ARRAY:
            kept += text[done:start] + _CUT % len(arrays)
            arrays.append(array)
            done = end
    return kept + text[done:], arrays


def read_envelope(text: bytes, cuts: int, session: Session, depth: int) -> Envelope:
    check_depth(text, depth, _MOST_OBJECTS)
    request = _parse(text)
    markers = {_CUT % index: index for index in range(cuts)}
    sources: dict[str, Source] = {}
    session.check_names([tensor.name for tensor in request.inputs])
    end = 0
    for tensor in request.inputs:
        if tensor.name in sources:
            raise InputError(f"input {tensor.name!r} is given twice")
        spec, data = session.inputs[tensor.name], bytes(tensor.data)
        shape = _checked_shape(tensor, spec)
        place: int | bytes | slice = markers.get(data, data)
        if (size := (tensor.parameters or _NO_PARAMETERS).binary_data_size) is not None:
            if data != b"null":
                raise InputError(f"input {spec.name!r} has both data and a binary_data_size")
            place, end = slice(end, end + size), end + size
        sources[spec.name] = Source(spec, shape, place)
    session.check_sizes({name: source.shape for name, source in sources.items()})

    asked = request.outputs or list(map(_Output, session.outputs))
    forms = {output.name: output.parameters or _NO_PARAMETERS for output in asked}
    session.check_names(sources, forms)
    if len(forms) < len(asked):
        raise InputError("an output is asked for twice")
    default = (request.parameters or _NO_PARAMETERS).binary_data_output
    binary = tuple([default if f.binary_data is None else f.binary_data for f in forms.values()])
    for name, form in forms.items():
        if form.classification and session.outputs[name].dtype.kind not in "fiu":
            raise InputError(f"output {name!r} holds no scores to classify by")
    classes = tuple([form.classification for form in forms.values()])
    ordered = [sources[name] for name in session.inputs]
    return Envelope(
        ordered, end, tuple(forms), binary, {}, classes if any(classes) else (), request.id
    )


def _parse(text: bytes) -> _Request:
    try:
        return _DECODER.decode(text.decode("utf-8-sig"))
    except msgspec.ValidationError as error:
        raise InputError(f"the body is not an inference request: {error}") from None
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        # Its position would be one in the envelope, and not in the body.
        raise InputError(f"the body is not JSON: {str(error).partition(' (byte')[0]}") from None


def _checked_shape(tensor: _Input, spec: TensorSpec) -> tuple[int, ...]:
    if tensor.datatype != DATATYPES[spec.dtype]:
        raise InputError(
            f"input {spec.name!r} has datatype {tensor.datatype!r:.20}; "
            f"expected {DATATYPES[spec.dtype]}"
        )
    try:
        shape: tuple[int, ...] = _SHAPE.decode(memoryview(tensor.shape)[:4096])
    except msgspec.DecodeError as error:
        raise InputError(f"the shape of input {spec.name!r} is not valid: {error}") from None
    spec.check_shape(shape)
    if 0 in shape and math.prod(filter(None, shape)) > MAX_EMPTY_EXTENT:
        raise InputError(f"input {spec.name!r} is empty, but its other axes are too large")
    return shape
