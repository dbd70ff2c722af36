"""The bodies of the Open Inference Protocol (KServe V2), with Triton's binary tensor extension."""

import math
from collections.abc import Sequence
from typing import Any

import orjson

from symserve.arrays import Array
from symserve.errors import InputError, TooLargeError
from symserve.limits import Limits
from symserve.runtime.model import Model
from symserve.serving.codec import JSON, Decoded, Fields, Headers, plain_error
from symserve.serving.datatypes import (
    DATATYPES,
    TEXT_BYTES,
    from_binary,
    from_json,
    to_binary,
    to_json,
)
from symserve.serving.envelope import Envelope, Envelopes, Source
from symserve.serving.triton import classify

#: The header that tells where the JSON ends and binary tensors begin.
_JSON_LENGTH = b"inference-header-content-length"
_BINARY = (b"content-type", b"application/octet-stream")
#: What takes about a millisecond to decode: plain numbers, binary ones, and values one by one.
_QUICK_JSON_BYTES, _QUICK_BINARY_BYTES, _QUICK_OTHER_BYTES = 256 << 10, 4 << 20, 16 << 10
_REMEMBERED_FRAMES = 16


class OpenInference:
    """The codec of one model."""

    error = staticmethod(plain_error)

    def __init__(self, model: Model, limits: Limits) -> None:
        self._model, self._session, self._limits = model, model.session, limits
        self._envelopes = Envelopes(model.session, limits.json_depth)
        self._numeric = all(spec.dtype.kind in "fiu" for spec in model.session.inputs.values())

    def is_slow(self, body: bytes, fields: Fields) -> bool:
        if len(body) <= _QUICK_OTHER_BYTES:
            return False
        if not self._numeric:
            return True
        if (header := fields.get(_JSON_LENGTH)) and _json_length(header, body) < _QUICK_OTHER_BYTES:
            return len(body) > _QUICK_BINARY_BYTES
        return len(body) > _QUICK_JSON_BYTES

    def decode(self, body: bytes, fields: Fields) -> Decoded:
        header = fields.get(_JSON_LENGTH)
        end = len(body) if header is None else _json_length(header, body)
        if end or header is None:
            envelope, arrays = self._envelopes.read(body[:end])
        else:
            envelope = self._raw_envelope(len(body))
            if envelope.binary_length > len(body):  # text, which here comes without its length
                body = len(body).to_bytes(4, "little") + body
        if len(body) - end != envelope.binary_length:
            raise InputError(
                f"the binary tensors take {envelope.binary_length} bytes, but {len(body) - end} "
                "follow the JSON, whose length is given by Inference-Header-Content-Length"
            )
        if len(body) > _QUICK_JSON_BYTES:
            self._check_memory(envelope)
        if end > _QUICK_OTHER_BYTES:  # or a view of a few bytes would keep all the JSON alive
            body, end = body[end:], 0
        inputs = {}
        for spec, shape, place in envelope.sources:
            if isinstance(place, int):
                inputs[spec.name] = from_json(arrays[place], spec, shape)
            elif isinstance(place, slice):
                inputs[spec.name] = from_binary(memoryview(body)[end:][place], spec, shape)
            else:
                inputs[spec.name] = from_json(place, spec, shape)
        return inputs, envelope.outputs, envelope

    def encode(self, envelope: Envelope, results: Sequence[Array]) -> tuple[Headers, bytes]:
        if envelope.classes:
            specs, labels = self._session.outputs, self._model.metadata.labels
            results = [
                classify(array, specs[name], count, labels) if count else array
                for array, name, count in zip(
                    results, envelope.outputs, envelope.classes, strict=True
                )
            ]
        sizes: tuple[Any, ...] = ()
        if envelope.binary == (False,):  # the commonest reply, without the loop below
            (array,) = results
            frame = envelope.frames.get(sizes := (array.shape, None))
            return JSON, (frame or self._frame(envelope, results, sizes)) % to_json(array.ravel())
        texts: tuple[bytes, ...] = ()
        blobs: tuple[bytes, ...] = ()
        for index, array in enumerate(results):
            if envelope.binary[index]:
                blobs += (to_binary(array),)
                sizes += (array.shape, len(blobs[-1]))
            else:
                texts += (to_json(array.ravel()),)
                sizes += (array.shape, None)
        text = (envelope.frames.get(sizes) or self._frame(envelope, results, sizes)) % texts
        if blobs:
            return (_BINARY, (_JSON_LENGTH, b"%d" % len(text))), b"".join((text, *blobs))
        return JSON, text

    def _frame(self, envelope: Envelope, results: Sequence[Array], sizes: tuple[Any, ...]) -> bytes:
        """A reply's JSON, with %b for each array of data."""
        outputs: list[object] = []
        for name, array, length in zip(envelope.outputs, results, sizes[1::2], strict=True):
            output = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
            if length is None:
                outputs.append(output | {"data": orjson.Fragment(b"\0")})
            else:
                outputs.append(output | {"parameters": {"binary_data_size": length}})
        model = self._model
        reply = {"model_name": model.name, "model_version": model.version, "outputs": outputs}
        if envelope.id is not None:
            reply["id"] = envelope.id
        frame = orjson.dumps(reply).replace(b"%", b"%%").replace(b"\0", b"%b")
        if len(envelope.frames) < _REMEMBERED_FRAMES:
            envelope.frames[sizes] = frame
        return frame

    def _check_memory(self, envelope: Envelope) -> None:
        size = sum(
            math.prod(shape) * (TEXT_BYTES if spec.dtype == object else spec.dtype.itemsize)
            for spec, shape, _ in envelope.sources
        )
        if size > (limit := max(self._limits.in_flight_bytes, self._limits.body_bytes)):
            raise TooLargeError(f"the inputs, decoded, are over the limit of {limit} bytes")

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
            [Source(spec, tuple(shape), slice(None))], length, outputs, (True,) * len(outputs), {}
        )


def _json_length(header: bytes, body: bytes) -> int:
    if not (header.isdigit() and len(header) < 20 and (length := int(header)) <= len(body)):
        raise InputError(f"Inference-Header-Content-Length must be a number from 0 to {len(body)}")
    return length
