"""What a protocol must provide to be served, and how errors become replies."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import orjson

from symserve import errors
from symserve.arrays import Array

log = logging.getLogger("symserve")

#: A request's headers, by lower-case name.
Fields = Mapping[bytes, bytes]
#: A reply's headers, apart from its length.
Headers = tuple[tuple[bytes, bytes], ...]
JSON: Headers = ((b"content-type", b"application/json"),)
#: The inputs in the graph's order, the outputs to compute, and whatever `encode` needs to know.
Decoded = tuple[dict[str, Array], tuple[str, ...], Any]
#: The JSON body of an error, from its status and message.
ErrorShape = Callable[[int, str], bytes]


class Codec(Protocol):
    """Reads one model's requests and writes its replies. It may be used by several threads."""

    def is_slow(self, body: bytes, fields: Fields) -> bool:
        """Whether decoding could take a millisecond, and so belongs off the event loop."""

    def decode(self, body: bytes, fields: Fields) -> Decoded:
        """The inputs must have passed every check: they go to the model as they are."""

    def encode(self, wanted: Any, results: Sequence[Array]) -> tuple[Headers, bytes]: ...

    def error(self, status: int, message: str) -> bytes: ...


class HttpError(errors.SymserveError):
    """A refusal that has no meaning outside HTTP."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


_STATUS: dict[type, int] = {
    errors.InputError: 400,
    errors.NotFoundError: 404,
    errors.TooLargeError: 413,
    errors.MediaTypeError: 415,
    errors.OverloadError: 429,
    errors.UnavailableError: 503,
}
_ADVICE: dict[int, Headers] = {
    401: ((b"www-authenticate", b"Bearer"),),
    429: ((b"retry-after", b"1"),),
    503: ((b"retry-after", b"1"),),
}


def plain_error(status: int, message: str) -> bytes:
    return orjson.dumps({"error": message})


def failure(error: Exception, shape: ErrorShape = plain_error) -> tuple[int, Headers, bytes]:
    """The reply to an error. Only the log learns of one that was not raised on purpose."""
    known = (_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)
    status = error.status if isinstance(error, HttpError) else next(known, 500)
    if status == 500:
        log.error("a request failed", exc_info=error)
    message = "internal error; see the server's log" if status == 500 else str(error)
    error.__traceback__ = None  # or its frames would keep the request's memory in a cycle
    text = message.encode(errors="replace").decode()
    return status, JSON + _ADVICE.get(status, ()), shape(status, text)
