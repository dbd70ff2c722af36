"""gzip and deflate, for requests and replies."""

import zlib
from collections.abc import Iterator
from functools import lru_cache

from symserve.errors import InputError, MediaTypeError, TooLargeError
from symserve.serving.budget import UNCOUNTED_BYTES
from symserve.serving.codec import Headers

_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_INPUT_BYTES, _OUTPUT_BYTES = 64 << 10, 4 << 20


def inflate(body: bytes, coding: bytes, limit: int) -> Iterator[bytes]:
    """The contents in pieces, so that the caller can stop before they outgrow its memory."""
    if (bits := _WINDOW_BITS.get(coding.lower())) is None:
        raise MediaTypeError("the Content-Encoding must be gzip or deflate")
    stream, position, size = zlib.decompressobj(bits), 0, 0
    pieces: list[bytes] = []
    reported = 0
    try:
        while position < len(body) or not stream.eof:
            if stream.eof:  # gzip files may be joined
                stream = zlib.decompressobj(bits)
            data = body[position : position + _INPUT_BYTES]
            pieces.append(stream.decompress(data, _OUTPUT_BYTES))
            if not (data or pieces[-1] or stream.eof):
                raise zlib.error("it ends early")
            position += len(data) - len(
                stream.unused_data if stream.eof else stream.unconsumed_tail
            )
            if (size := size + len(pieces[-1])) > limit:
                raise TooLargeError(f"the body, decompressed, is over the limit of {limit} bytes")
            if size - reported >= _OUTPUT_BYTES:
                yield b"".join(pieces)
                pieces, reported = [], size
    except zlib.error as error:
        raise InputError(f"the body is not valid {coding.decode()}: {error}") from None
    yield b"".join(pieces)


def inflate_small(body: bytes, coding: bytes, limit: int) -> bytes | None:
    """The contents, if they are too little work for a thread. Otherwise it is left to `inflate`."""
    limit = min(limit, UNCOUNTED_BYTES)
    if len(body) > limit or coding not in _WINDOW_BITS:
        return None
    stream = zlib.decompressobj(_WINDOW_BITS[coding])
    try:
        contents = stream.decompress(body, limit)
    except zlib.error:
        return None
    return contents if stream.eof and not stream.unused_data else None


@lru_cache(maxsize=64)
def asked_coding(accepted: bytes | None) -> bytes | None:
    """The coding for a reply, if the client names just one, as Triton's does on request.

    HTTP libraries send a list unasked, and on a local network compressing only slows them down.
    """
    coding = accepted and accepted.lower()
    return coding if coding in _WINDOW_BITS else None


def compress(headers: Headers, body: bytes, coding: bytes) -> tuple[Headers, bytes]:
    return (*headers, (b"content-encoding", coding)), zlib.compress(body, 1, _WINDOW_BITS[coding])
