"""The one path of an inference request: decode, check, queue, encode, count."""

import logging
from collections import defaultdict
from time import perf_counter
from typing import Protocol

import orjson

from symserve.errors import InputError, OverloadError, SymserveError
from symserve.runtime.batching import Batcher, Job, Outcome
from symserve.runtime.statistics import Histogram
from symserve.serving.envelope import Envelope
from symserve.serving.open_inference import JSON_LENGTH_HEADER, Codec

log = logging.getLogger("symserve")

MAX_BODY_BYTES = 256 << 20
#: As nginx counts a request whose client hung up before the answer.
CLIENT_GONE = 499

Headers = tuple[tuple[bytes, bytes], ...]
JSON: Headers = ((b"content-type", b"application/json"),)
_BINARY = (b"content-type", b"application/octet-stream")
_JSON_LENGTH = JSON_LENGTH_HEADER.encode()


class BodyTooLargeError(SymserveError):
    def __init__(self) -> None:
        super().__init__(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")


_STATUS = {InputError: 400, BodyTooLargeError: 413, OverloadError: 429}


class Client(Protocol):
    """Whoever waits for the reply, on the direct path or through ASGI."""

    def is_gone(self) -> bool: ...

    def send(self, status: int, headers: Headers, body: bytes) -> None: ...


class Endpoint:
    """One served model."""

    def __init__(self, name: str, batcher: Batcher) -> None:
        self.name, self.batcher = name, batcher
        self.codec = Codec(name, batcher.session)
        self.requests = defaultdict(int, {200: 0})
        self.request_seconds = Histogram()

    def infer(self, body: bytes, json_length: bytes | None, client: Client) -> None:
        """Sees to it that `client.send` is called once, now or later, unless the client goes."""
        request = _Request(self, client)
        try:
            request.inputs, request.envelope = self.codec.decode(body, json_length)
            request.outputs = request.envelope.outputs
            self.batcher.submit(request)
        except Exception as error:
            request.finish(error)

    def refuse(self, error: Exception, client: Client) -> None:
        _Request(self, client).finish(error)


class _Request(Job):
    __slots__ = ("client", "endpoint", "envelope", "received_at")

    envelope: Envelope

    def __init__(self, endpoint: Endpoint, client: Client) -> None:
        self.endpoint, self.client, self.received_at = endpoint, client, perf_counter()

    def is_abandoned(self) -> bool:
        return self.client.is_gone()

    def drop(self) -> None:
        self.endpoint.requests[CLIENT_GONE] += 1

    def finish(self, outcome: Outcome) -> None:
        endpoint, status, headers = self.endpoint, 200, JSON
        try:
            if isinstance(outcome, Exception):
                raise outcome
            body, json_length = endpoint.codec.encode(self.envelope, outcome)
            if json_length is not None:
                headers = (_BINARY, (_JSON_LENGTH, b"%d" % json_length))
        except Exception as error:
            status, headers, body = self._failure(error)
            error.__traceback__ = None  # or its frames would keep the request's memory in a cycle
        endpoint.requests[status] += 1
        endpoint.request_seconds.observe(perf_counter() - self.received_at)
        self.client.send(status, headers, body)

    def _failure(self, error: Exception) -> tuple[int, Headers, bytes]:
        status = _STATUS.get(type(error), 500)
        if status == 500:
            log.error("a request to %r failed", self.endpoint.name, exc_info=error)
        message = "internal error; see the server's log" if status == 500 else str(error)
        headers = (*JSON, (b"retry-after", b"1")) if status == 429 else JSON
        return status, headers, orjson.dumps({"error": message})
