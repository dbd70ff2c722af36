"""HTTP/1.1 framing. The parsing is llhttp's."""

from contextlib import suppress
from email.utils import formatdate
from functools import cache, lru_cache
from http import HTTPStatus

import httptools

from symserve.serving.codec import Headers, HttpError

END_OF_HEAD = b"\r\n\r\n"
MAX_HEAD_BYTES = 64 << 10
#: A short header takes twenty times its length once parsed, for as long as its connection lasts.
_MOST_HEADERS = 200
#: A body that comes a byte at a time must not take an object for each.
_SHORTEST_PIECE = 4096
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


@lru_cache(maxsize=1024)
def reply_head(status: int, headers: Headers, length: int) -> bytes:
    lines = b"".join([b"%b: %b\r\n" % header for header in (_date(), *headers)])
    phrase = HTTPStatus(status).phrase.encode()
    return b"HTTP/1.1 %d %b\r\n%bcontent-length: %d\r\n\r\n" % (status, phrase, lines, length)


@cache
def _date() -> tuple[bytes, bytes]:
    return b"date", formatdate(usegmt=True).encode()


def renew_date() -> None:
    """Call it at least once a second, so that no reply has to read the clock."""
    _date.cache_clear()
    reply_head.cache_clear()


def _feed(parser: httptools.HttpRequestParser, data: bytes) -> None:
    try:
        parser.feed_data(data)
    except httptools.HttpParserUpgrade:
        pass  # an offer, such as Java's of HTTP/2, that may be ignored
    except httptools.HttpParserError:
        raise HttpError(400, "the request is not valid HTTP") from None


def check_start(text: bytes) -> None:
    """Refuse what cannot become a request, such as a TLS greeting, without waiting for more."""
    _feed(httptools.HttpRequestParser(object()), text)


class _HeadEvents:
    __slots__ = ("fields", "keep_alive", "parser", "url")

    def __init__(self) -> None:
        self.fields: dict[bytes, bytes] = {}
        self.url, self.keep_alive = b"", False
        self.parser = httptools.HttpRequestParser(self)

    def on_url(self, url: bytes) -> None:
        self.url = url

    def on_header(self, name: bytes, value: bytes) -> None:
        name, value = name.lower(), value.rstrip(b" \t")
        self.fields[name] = self.fields[name] + b", " + value if name in self.fields else value

    def on_headers_complete(self) -> None:
        self.keep_alive = self.parser.should_keep_alive()


class Head:
    """A request's line and headers."""

    __slots__ = ("fields", "keep_alive", "length", "method", "path", "query", "url", "version")

    def __init__(self, text: bytes) -> None:
        if text.count(b"\n") > _MOST_HEADERS:
            raise HttpError(431, f"there are more than {_MOST_HEADERS} headers")
        events = _HeadEvents()
        parser = events.parser
        try:
            _feed(parser, text + END_OF_HEAD)
        finally:
            del events.parser  # a reference cycle
        self.method, self.version = parser.get_method(), parser.get_http_version()
        self.fields, self.keep_alive = events.fields, events.keep_alive and self.version == "1.1"
        self.url = events.url
        self.path, _, self.query = self.url.partition(b"?")
        if not self.path.startswith(b"/"):  # as sent to a proxy
            with suppress(httptools.HttpParserInvalidURLError):
                self.path = httptools.parse_url(self.path).path or b"/"
        if self.version not in ("1.1", "1.0") or self.method == b"CONNECT" or not events.url:
            raise HttpError(400, "only requests of HTTP/1.1 and 1.0 are served")
        coding = self.fields.get(b"transfer-encoding")
        if coding is not None and coding.lower() != b"chunked":
            raise HttpError(400, "the only Transfer-Encoding that is understood is chunked")
        #: None if the body comes in chunks.
        self.length = None if coding else int(self.fields.get(b"content-length", b"")[-24:] or 0)


class Body:
    """A body that arrives piece by piece."""

    def __init__(self, length: int | None) -> None:
        self.length, self.received, self.is_complete = length, 0, length == 0
        # Joined at the end: a growing buffer would be copied again and again.
        self._pieces: list[bytes] = []
        if length is None:
            self._events = _ChunkEvents(self._pieces)
            self._parser = httptools.HttpRequestParser(self._events)
            _feed(self._parser, b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n")

    def add(self, data: bytes) -> bytes:
        """Returns what follows the body's end."""
        pieces, first_new = self._pieces, len(self._pieces)
        if self.length is None:
            used = self._add_chunks(data)
        else:
            pieces.append(data[: self.length - self.received])
            used = len(pieces[-1])
            self.is_complete = self.received + used == self.length
        self.received += sum(map(len, pieces[first_new:]))
        if first_new and len(pieces[first_new - 1]) < _SHORTEST_PIECE:
            first_new -= 1
        pieces[first_new:] = [b"".join(pieces[first_new:])]
        return data[used:]

    def value(self) -> bytes:
        whole = b"".join(self._pieces)
        self._pieces.clear()
        return whole

    def _add_chunks(self, data: bytes) -> int:
        """The parser does not say where a message ends, so it is fed up to each possible end."""
        start = 0
        while start < len(data) and not self._events.is_complete:
            if start < len(END_OF_HEAD) - 1:
                end = start + 1  # the blank line may have begun in the piece before
            else:
                found = data.find(END_OF_HEAD, start - len(END_OF_HEAD) + 1)
                end = len(data) if found < 0 else found + len(END_OF_HEAD)
            _feed(self._parser, data[start:end])
            start = end
        self.is_complete = self._events.is_complete
        return start


class _ChunkEvents:
    def __init__(self, pieces: list[bytes]) -> None:
        self.on_body, self.is_complete = pieces.append, False

    def on_message_complete(self) -> None:
        self.is_complete = True
