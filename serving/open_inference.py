"""The bodies of the Open Inference Protocol (KServe V2), with Triton's binary tensor extension."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial

import orjson

import symserve
from symserve.arrays import Array
from symserve.errors import InputError
from symserve.runtime.session import Session
from symserve.runtime.tensors import TensorSpec
from symserve.serving.datatypes import DATATYPES, from_binary, from_json, to_binary, to_json
from symserve.serving.envelope import Envelope, Source, cut_arrays, read_envelope

MODEL_VERSION = "1"
#: The header that tells where the JSON ends and binary tensors begin.
JSON_LENGTH_HEADER = "inference-header-content-length"

_REMEMBERED_ENVELOPES, _LONGEST_REMEMBERED = 256, 4096


def server_metadata() -> dict[str, object]:
    extensions = ["binary_tensor_data"]
    return {"name": "symserve", "version": symserve.__version__, "extensions": extensions}


class Codec:
    """Reads one model's requests and writes its replies."""

    def __init__(self, name: str, session: Session) -> None:
        self._name, self._session = name, session
        self._read = partial(read_envelope, session=session)
        self._recall = lru_cache(_REMEMBERED_ENVELOPES)(self._read)

    def metadata(self) -> dict[str, object]:
        return {
            "name": self._name,
            "versions": [MODEL_VERSION],
            "platform": "onnx_onnxv1",
            "inputs": list(map(_describe, self._session.inputs.values())),
            "outputs": list(map(_describe, self._session.outputs.values())),
        }

    def decode(self, body: bytes, json_length: bytes | None) -> tuple[dict[str, Array], Envelope]:
        """Inputs that have passed every check, in the graph's order."""
        end = len(body) if json_length is None else _checked_length(json_length, len(body))
        text, arrays = cut_arrays(body[:end])
        if end or json_length is None:
            read = self._recall if len(text) <= _LONGEST_REMEMBERED else self._read
            envelope = read(text, len(arrays))
        else:
            envelope = self._raw_envelope(len(body))
            if envelope.binary_length > len(body):  # text, which here comes without its length
                body = len(body).to_bytes(4, "little") + body
        if len(body) - end != envelope.binary_length:
            raise InputError(
                f"the binary tensors take {envelope.binary_length} bytes, but {len(body) - end} "
                "follow the JSON, whose length is given by Inference-Header-Content-Length"
            )
        inputs = {}
        for spec, shape, place in envelope.sources:
            if isinstance(place, slice):
                inputs[spec.name] = from_binary(memoryview(body)[end:][place], spec, shape)
            else:
                data = arrays[place] if isinstance(place, int) else place
                inputs[spec.name] = from_json(data, spec, shape)
        return inputs, envelope

    def encode(self, envelope: Envelope, results: Sequence[Array]) -> tuple[bytes, int | None]:
        """The body, and the length of its JSON if binary tensors follow that."""
        outputs, blobs = [], []
        for index, array in enumerate(results):
            name, datatype = envelope.outputs[index], DATATYPES[array.dtype]
            output: dict[str, object] = {"name": name, "datatype": datatype, "shape": array.shape}
            if envelope.binary[index]:
                blobs.append(to_binary(array))
                output["parameters"] = {"binary_data_size": len(blobs[-1])}
            else:
                output["data"] = orjson.Fragment(to_json(array.ravel()))
            outputs.append(output)
        reply = {"model_name": self._name, "model_version": MODEL_VERSION, "outputs": outputs}
        if envelope.id is not None:
            reply["id"] = envelope.id
        text = orjson.dumps(reply)
        return (b"".join([text, *blobs]), len(text)) if blobs else (text, None)

    def _raw_envelope(self, length: int) -> Envelope:
        """For a body with no JSON: the bytes of the only input, whose shape follows from them."""
        spec = next(iter(self._session.inputs.values()), None)
        dims = spec.shape or () if spec else ()
        free = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int)]
        if spec is None or len(self._session.inputs) > 1 or sum(axis > 0 for axis in free) > 1:
            raise InputError(
                "a raw body needs a model with one input, and one free axis at most after the first"
            )
        shape = [dim if isinstance(dim, int) else 1 for dim in dims]
        if spec.dtype == object:
            length += 4
        elif free:
            shape[free[-1]] = max(1, length // (math.prod(shape) * spec.dtype.itemsize or 1))
        outputs = tuple(self._session.outputs)
        return Envelope(
            [Source(spec, tuple(shape), slice(None))], length, outputs, (True,) * len(outputs)
        )


def _describe(spec: TensorSpec) -> dict[str, object]:
    dims = (-1,) if spec.shape is None else spec.shape
    shape = [dim if isinstance(dim, int) else -1 for dim in dims]
    return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": shape}


def _checked_length(header: bytes, body_length: int) -> int:
    if not (
        header.rstrip().isdigit() and len(header) < 20 and (length := int(header)) <= body_length
    ):
        raise InputError(
            f"Inference-Header-Content-Length must be a number from 0 to {body_length}"
        )
    return length
