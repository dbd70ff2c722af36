"""The bodies of the Open Inference Protocol (KServe V2), with Triton's binary tensor extension."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import orjson
import simdjson

import symserve
from symserve.errors import InputError
from symserve.runtime.session import Session
from symserve.runtime.tensors import Array, TensorSpec
from symserve.serving import datatypes
from symserve.serving.datatypes import DATATYPES

MODEL_VERSION = "1"
#: The header that tells where the JSON ends and binary tensors begin.
JSON_LENGTH_HEADER = "inference-header-content-length"
MAX_ELEMENTS = 1 << 31

_MAX_KEYS = 32
_MAX_REUSED_PARSER_BYTES = 16 << 20
_Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_ELEMENTS)]


class _Parameters(msgspec.Struct, frozen=True, gc=False):
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    # Extensions that would change the answer, and so cannot be ignored like other parameters.
    classification: int | None = None
    shared_memory_region: str | None = None

    def __post_init__(self) -> None:
        if self.classification or self.shared_memory_region:
            raise ValueError("classification and shared memory are not supported")


_NO_PARAMETERS = _Parameters()


class _Input(msgspec.Struct, gc=False):
    name: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=32)]
    datatype: str
    data: Any = None
    parameters: _Parameters | None = None


class _Output(msgspec.Struct, gc=False):
    name: str
    parameters: _Parameters | None = None


class _Request(msgspec.Struct, gc=False):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: _Parameters | None = None


class Wanted(NamedTuple):
    """What a request says about its reply."""

    outputs: tuple[str, ...]
    binary: tuple[bool, ...]
    id: str | None = None


def server_metadata() -> dict[str, object]:
    return {
        "name": "symserve",
        "version": symserve.__version__,
        "extensions": ["binary_tensor_data"],
    }


class Codec:
    """Reads one model's requests and writes its replies."""

    _parser = simdjson.Parser()

    def __init__(self, name: str, session: Session) -> None:
        self._name, self._session = name, session
        names = tuple(session.outputs)
        self._all_outputs = {form: Wanted(names, (form,) * len(names)) for form in (False, True)}

    def metadata(self) -> dict[str, object]:
        return {
            "name": self._name,
            "versions": [MODEL_VERSION],
            "platform": "onnx_onnxv1",
            "inputs": list(map(_describe, self._session.inputs.values())),
            "outputs": list(map(_describe, self._session.outputs.values())),
        }

    def decode(self, body: bytes, json_length: bytes | None) -> tuple[dict[str, Array], Wanted]:
        """Inputs that have passed every check, in the graph's order."""
        end = len(body) if json_length is None else _checked_length(json_length, len(body))
        if end == 0 and json_length is not None:
            return self._decode_raw(body), self._all_outputs[True]
        request, session = self._parse(body[:end]), self._session
        inputs: dict[str, Array] = {}
        for tensor in request.inputs:
            if (spec := session.inputs.get(tensor.name)) is None:
                session.check_names([tensor.name])
            assert spec is not None
            _check(tensor, spec, repeated=tensor.name in inputs)
            size = tensor.parameters.binary_data_size if tensor.parameters else None
            if size is None:
                inputs[spec.name] = datatypes.from_json(tensor.data, spec, tensor.shape)
            else:
                start, end = end, end + size
                inputs[spec.name] = datatypes.from_binary(
                    _span(body, start, end), spec, tensor.shape
                )
        if end != len(body):
            raise InputError(f"the body has {len(body) - end} bytes that belong to no input")
        if len(session.inputs) != 1 or not inputs:
            session.check_names(inputs)
            session.check_shared_axes(inputs)
            inputs = {name: inputs[name] for name in session.inputs}
        return inputs, self._wanted(request)

    def encode(self, wanted: Wanted, results: Sequence[Array]) -> tuple[bytes, int | None]:
        """The body, and the length of its JSON if binary tensors follow that."""
        outputs: list[dict[str, Any]] = []
        blobs = []
        for name, binary, array in zip(wanted.outputs, wanted.binary, results, strict=True):
            outputs.append({"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape})
            if binary:
                blobs.append(datatypes.to_binary(array))
                outputs[-1]["parameters"] = {"binary_data_size": len(blobs[-1])}
            else:
                outputs[-1]["data"] = datatypes.to_json(array.ravel(), spell_out=False)
        reply = {"model_name": self._name, "model_version": MODEL_VERSION, "outputs": outputs}
        if wanted.id is not None:
            reply["id"] = wanted.id
        text = orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)
        if b"null" in text:  # cheaper than searching every array for NaN beforehand
            for output, array in zip(outputs, results, strict=True):
                if "data" in output:
                    output["data"] = datatypes.to_json(array.ravel())
            text = orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)
        return (b"".join([text, *blobs]), len(text)) if blobs else (text, None)

    def _parse(self, text: bytes) -> _Request:
        """The request, with each input's `data` left as a view into the parser's memory."""
        parser = self._parser if len(text) <= _MAX_REUSED_PARSER_BYTES else simdjson.Parser()
        try:
            document = parser.parse(text)
        except (RuntimeError, ValueError) as error:
            if "re-use" in str(error):  # a traceback still holds a view of an earlier request
                Codec._parser = simdjson.Parser()
                return self._parse(text)
            raise InputError(_not_json(text, error)) from None
        try:
            return msgspec.convert(_unwrap(document), _Request)
        except (msgspec.ValidationError, RecursionError) as error:
            raise InputError(f"the body is not an inference request: {error}") from None

    def _wanted(self, request: _Request) -> Wanted:
        binary = (request.parameters or _NO_PARAMETERS).binary_data_output
        if not request.outputs:
            wanted = self._all_outputs[binary]
            return (
                wanted if request.id is None else Wanted(wanted.outputs, wanted.binary, request.id)
            )
        forms = {o.name: (o.parameters or _NO_PARAMETERS).binary_data for o in request.outputs}
        self._session.check_names(self._session.inputs, forms)
        if len(forms) < len(request.outputs):
            raise InputError("an output is asked for twice")
        chosen = tuple([binary if form is None else form for form in forms.values()])
        return Wanted(tuple(forms), chosen, request.id)

    def _decode_raw(self, body: bytes) -> dict[str, Array]:
        """A body with no JSON: the bytes of the only input, whose shape follows from them."""
        spec = next(iter(self._session.inputs.values()), None)
        dims = spec.shape or () if spec else ()
        free = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int)]
        if spec is None or len(self._session.inputs) > 1 or sum(axis > 0 for axis in free) > 1:
            raise InputError(
                "a raw body needs a model with one input, and one free axis at most after the first"
            )
        shape = [dim if isinstance(dim, int) else 1 for dim in dims]
        if spec.dtype == object:
            body = len(body).to_bytes(4, "little") + body
        elif free:
            shape[free[-1]] = max(1, len(body) // (math.prod(shape) * spec.dtype.itemsize or 1))
        return {spec.name: datatypes.from_binary(memoryview(body), spec, shape)}


def _describe(spec: TensorSpec) -> dict[str, object]:
    shape = [
        dim if isinstance(dim, int) else -1 for dim in ((-1,) if spec.shape is None else spec.shape)
    ]
    return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": shape}


def _unwrap(value: object) -> object:
    """As Python objects, except for the tensor data."""
    if type(value) is not simdjson.Object:
        return value.as_list() if type(value) is simdjson.Array else value
    if len(value) > _MAX_KEYS:  # each look-up is a search
        raise InputError(f"an object in the body has more than {_MAX_KEYS} keys")
    fields: dict[str, object] = {}
    for key in value:
        if key in fields:
            raise InputError(f"an object in the body has the key {key!r:.80} twice")
        item: Any = value[key]
        if type(item) is simdjson.Array and key != "data":
            item = [_unwrap(each) for each in item] if key == "inputs" else item.as_list()
        elif type(item) is simdjson.Object:
            item = item.as_dict()
        fields[key] = item
    return fields


def _check(tensor: _Input, spec: TensorSpec, *, repeated: bool) -> None:
    if repeated:
        raise InputError(f"input {spec.name!r} is given twice")
    if tensor.datatype != DATATYPES[spec.dtype]:
        raise InputError(
            f"input {spec.name!r} has datatype {tensor.datatype!r:.20}; "
            f"expected {DATATYPES[spec.dtype]}"
        )
    spec.check_shape(tensor.shape)
    # The body bounds any other tensor, but an empty one could make the model allocate at will.
    if 0 in tensor.shape and math.prod(filter(None, tensor.shape)) > 1 << 24:
        raise InputError(f"input {spec.name!r} is empty, but its other axes are too large")
    if (
        tensor.data is not None
        and tensor.parameters
        and tensor.parameters.binary_data_size is not None
    ):
        raise InputError(f"input {spec.name!r} has both data and a binary_data_size")


def _checked_length(header: bytes, body_length: int) -> int:
    if not (header.isdigit() and len(header) < 20 and int(header) <= body_length):
        raise InputError(
            f"Inference-Header-Content-Length must be a number from 0 to {body_length}"
        )
    return int(header)


def _span(body: bytes, start: int, end: int) -> memoryview:
    if end > len(body):
        raise InputError(
            f"the binary tensors need {end - len(body)} more bytes than follow the JSON, whose "
            "length is given by Inference-Header-Content-Length"
        )
    return memoryview(body)[start:end]


def _not_json(text: bytes, error: Exception) -> str:
    if b"NaN" in text or b"Infinity" in text:
        return 'the body is not JSON; write "NaN", "Infinity" and "-Infinity" in quotes'
    return f"the body is not JSON: {str(error).partition(': ')[2] or error}"
