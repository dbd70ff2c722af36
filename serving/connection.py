"""Answer ordinary inference requests below ASGI: no task, no scope, one write.

That more than doubles the requests a second on a small model. Anything out of the ordinary (another
route, a chunked or oversized body, `Expect`, a pipelined request) goes to uvicorn unchanged, and
reaches the same `Endpoint` through starlette. This leans on the internals of uvicorn's protocol
class, whose version is bounded for that reason.
"""

import asyncio
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from symserve.serving.endpoint import MAX_BODY_BYTES, Endpoint, Headers
from symserve.serving.open_inference import JSON_LENGTH_HEADER

MAX_HEAD_BYTES = 64 << 10
_JSON_LENGTH = JSON_LENGTH_HEADER.encode()


@lru_cache(maxsize=1024)
def _head(status: int, headers: Headers, length: int) -> bytes:
    lines = (b"%b: %b\r\n" % header for header in headers)
    return b"".join([STATUS_LINE[status], *lines, b"content-length: %d\r\n\r\n" % length])


class _Exchange:
    """A request on the direct path.

    It takes the place of uvicorn's request cycle, so that uvicorn holds back pipelined requests,
    and waits at shutdown, until the reply is out.
    """

    message_event = asyncio.Event()  # set by uvicorn on a disconnect; nobody waits for it
    disconnected = response_started = response_complete = False

    def __init__(
        self,
        connection: "Connection",
        endpoint: Endpoint,
        json_length: bytes | None,
        keep_alive: bool,
    ) -> None:
        self.connection, self.endpoint = connection, endpoint
        self.json_length, self.keep_alive = json_length, keep_alive
        self.chunks: list[bytes] = []

    def is_gone(self) -> bool:
        return self.connection.transport.is_closing()

    def send(self, status: int, headers: Headers, body: bytes) -> None:
        self.response_complete = True
        transport = self.connection.transport
        if transport.is_closing():
            return
        if not self.keep_alive:
            headers += ((b"connection", b"close"),)
        transport.write(_head(status, headers, len(body)) + body)
        if not self.keep_alive:
            transport.close()
        self.connection.active = True
        if self.connection.pipeline:
            self.connection.on_response_complete()


class Connection(HttpToolsProtocol):
    def __init__(self, routes: Mapping[bytes, Endpoint], **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._routes = routes
        #: Whether anything has been received or answered since the last check for idleness.
        self.active = True
        self._fields: list[tuple[bytes, bytes]] = []
        #: The direct request whose body is arriving.
        self._reading: _Exchange | None = None
        self._running: RequestResponseCycle | None = None
        #: Bytes received towards a request head that is not yet complete; None within a body.
        self._head_bytes: int | None = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        """One timer for the life of the connection, where uvicorn would set one for each reply."""
        answering = self._head_bytes is not None and self.cycle and not self.cycle.response_complete
        if not (self.active or answering):
            self.transport.close()
        self.active = False
        self._idle_check = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def data_received(self, data: bytes) -> None:
        self.active = True
        if self.timeout_keep_alive_task:
            self._unset_keepalive_if_required()
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request.")
        else:
            if self._head_bytes and self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response("The request's headers are too large.")

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_check.cancel()
        # uvicorn tells only the last of several pipelined requests, which is not the running one.
        if self._running:
            self._running.disconnected = True
            self._running.message_event.set()
        super().connection_lost(exc)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def on_message_begin(self) -> None:
        self.url, self._fields = b"", []

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        parser, fields = self.parser, dict(self._fields)
        self._head_bytes = None
        if parser.should_upgrade():
            return
        if (
            (endpoint := self._routes.get(self.url))
            and (self.cycle is None or self.cycle.response_complete)
            and b"expect" not in fields
            and b"content-length" in fields
            and float(fields[b"content-length"]) <= MAX_BODY_BYTES
            and parser.get_method() == b"POST"
            and not self.flow.write_paused
        ):
            # HTTP/1.0 would want its keep-alive confirmed in a header.
            keep_alive = parser.should_keep_alive() and (
                b"connection" not in fields or parser.get_http_version() == "1.1"
            )
            self._reading = _Exchange(self, endpoint, fields.get(_JSON_LENGTH), keep_alive)
            self.cycle = self._reading  # type: ignore[assignment]
        else:
            self._hand_head_to_uvicorn()

    def _hand_head_to_uvicorn(self) -> None:
        url = self.url
        super().on_message_begin()
        self.url = url
        for field in self._fields:
            super().on_header(*field)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._reading:
            self._reading.chunks.append(body)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if exchange := self._reading:
            self._reading = None
            body = b"".join(exchange.chunks)
            exchange.chunks.clear()
            exchange.endpoint.infer(body, exchange.json_length, exchange)
        elif not self.parser.should_upgrade():
            super().on_message_complete()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2, and the parser then skips the body. Start again."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self.send_400_response("CONNECT is not supported.")
            return
        kept = b"".join(
            b"%b: %b\r\n" % header for header in self._fields if header[0] != b"upgrade"
        )
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        self.data_received(b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, self.url, version, kept, rest))
