"""One client's connection. Every request is admitted, read and answered here, one at a time.

An inference request goes straight to its `Endpoint`: no task, no ASGI scope, one write, and no
parsing if the same head has been seen before. Any other goes to starlette, past the same limits.
"""

import asyncio
from typing import cast

from symserve.errors import OverloadError, SymserveError
from symserve.serving.codec import Headers, HttpError
from symserve.serving.gate import Gate
from symserve.serving.wire import (
    CONTINUE,
    END_OF_HEAD,
    MAX_HEAD_BYTES,
    Body,
    Head,
    check_start,
    reply_head,
)

# Plain numbers, since looking up an enum's member would show in the request rate.
_AWAITING, _READING, _ANSWERING, _WRITING, _LINGERING, _OPENING = range(6)
#: A long reply is written in pieces, as the client takes them.
_PIECE_BYTES = 256 << 10
_CLOSE: Headers = ((b"connection", b"close"),)
_UNKNOWN = Head(b"GET /v2 HTTP/1.0")


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport
    _body: Body

    def __init__(self, gate: Gate) -> None:
        self._gate, self._models, self._state, self._head = gate, gate.models, _OPENING, _UNKNOWN
        self.gone = self._holds = self._congested = self._last_reply = False
        #: The start of a head, or requests that were sent before their turn.
        self._unread = b""
        self._unsent = memoryview(b"")
        #: When the present wait began and when bytes last came; 0 until the next `check`.
        self._since = self._heard = 0.0
        self._reply_length = 0
        gate.connections.add(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._state = cast(asyncio.Transport, transport), _AWAITING
        self._gate.connections.add(self)
        if len(self._gate.connections) > self._gate.limits.connections:
            self._refuse(OverloadError("the server has too many connections"))
            self._gate.connections.discard(self)
            asyncio.get_running_loop().call_later(1, self._transport.abort)

    def connection_lost(self, error: Exception | None) -> None:
        self.gone = True
        self._gate.connections.discard(self)
        if self._state != _ANSWERING:  # or else the memory is in use until the work is dropped
            self._release()

    def data_received(self, data: bytes) -> None:
        try:
            if self._state:
                self._receive_more(data)
                return
            if begun := self._unread:
                data, self._unread = begun + data, b""
            text, ended, rest = data.partition(END_OF_HEAD)
            if len(text) > MAX_HEAD_BYTES:
                raise HttpError(431, f"the headers are over the limit of {MAX_HEAD_BYTES} bytes")
            if not (ended and text):
                self._await_head(data.lstrip(b"\r\n"), bool(begun))
                return
            self._head, ready_length, has_key = self._gate.known.get(text) or self._gate.judge(text)
            if len(rest) == ready_length:
                self._dispatch(rest)
            else:
                self._admit(has_key, ready_length, rest)
        except SymserveError as error:
            self._refuse(error)

    def hold(self, model: str, size: int) -> None:
        self._holds = True
        self._gate.budget.hold(self, model, size, admitted=True)

    def send(self, status: int, headers: Headers, body: bytes) -> None:
        transport, length = self._transport, len(body)
        if self.gone or transport.is_closing():
            self._release()
            return
        if not self._head.keep_alive or self._models.stopping or self._last_reply:
            self._last_reply, headers = True, headers + _CLOSE
        if self._head.method == b"HEAD":
            body = b""
        if length <= _PIECE_BYTES:
            transport.write(reply_head(status, headers, length) + body)
            if not self._congested:
                self._end_reply()
                return
        else:
            transport.write(reply_head(status, headers, length))
            self._unsent = memoryview(body)
        self._state, self._since, self._reply_length = _WRITING, 0.0, length
        self._write_more()

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        asyncio.get_running_loop().call_soon(self._write_more)

    def last_call(self) -> None:
        """The server is stopping. An idle client gets a fresh moment to send one more request."""
        if self._state == _AWAITING and not self._unread:
            self._since = 0.0

    def check(self, now: float) -> None:
        self._since, self._heard = self._since or now, self._heard or now
        limits, waited, quiet = self._gate.limits, now - self._since, now - self._heard
        stall, idle = limits.stall_seconds, self._gate.idle_seconds
        if self._state == _OPENING:  # a failed TLS handshake is not reported
            if waited > min(stall, idle):
                self._gate.connections.discard(self)
        elif self._state == _AWAITING:
            if self._unread and waited > stall:
                self._refuse(HttpError(408, "the headers came too slowly"))
            elif not self._unread and waited > idle:
                self._close()
        elif self._state == _READING:
            share = self._body.received / self._body.length if self._body.length else 1
            if quiet > stall or waited > stall + share * limits.transfer_seconds:
                self._refuse(HttpError(408, "the body came too slowly"))
        elif self._state == _WRITING:
            share = 1 - len(self._unsent) / (self._reply_length or 1)
            if waited > stall + share * limits.transfer_seconds:
                self._transport.abort()
        elif self._state == _LINGERING:
            if waited > stall + limits.transfer_seconds:
                self._transport.abort()
            elif quiet > min(stall, idle):
                self._transport.close()

    def _await_head(self, data: bytes, begun: bool) -> None:
        self._unread = data
        if data and not begun:
            self._since = 0.0
            check_start(data.partition(END_OF_HEAD)[0])
        if END_OF_HEAD in data:  # it followed blank lines
            self._read_on()

    def _admit(self, has_key: bool, ready_length: int, rest: bytes) -> None:
        head, self._state = self._head, _READING
        self._body, self._since = Body(head.length), 0.0
        if ready_length < 0:
            self._holds = True
            self._gate.admit(self, head, has_key, head.length or 0)
        if not rest and b"expect" in head.fields and head.version == "1.1":
            self._transport.write(CONTINUE)
        self._receive_more(rest)

    def _receive_more(self, data: bytes) -> None:
        self._heard = 0.0
        if self._state == _READING:
            body = self._body
            data = body.add(data)
            if body.length is None:
                self._gate.admit(self, self._head, True, body.received)
            if not body.is_complete:
                return
            del self._body
            self._dispatch(body.value())
        if self._state == _LINGERING:
            # Discard one piece in each turn of the loop, so that others get theirs.
            if not self._transport.is_closing():
                self._transport.pause_reading()
                asyncio.get_running_loop().call_soon(self._read_on)
        elif data:
            self._unread += data
            if len(self._unread) > MAX_HEAD_BYTES:
                self._transport.pause_reading()
            if self._state == _AWAITING:
                asyncio.get_running_loop().call_soon(self._read_on)

    def _read_on(self) -> None:
        """Take up what came before its turn."""
        if self._state == _AWAITING and not self.gone:
            self.data_received(b"")
        if len(self._unread) <= MAX_HEAD_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()

    def _dispatch(self, body: bytes) -> None:
        head, self._state = self._head, _ANSWERING
        if head.method == b"POST" and (route := self._models.direct.get(head.url)):
            route[0].infer(route[1], body, head.fields, self)
        else:
            self._gate.application.start(head, body, self)

    def _refuse(self, error: Exception) -> None:
        """Answer a request that will not be read to its end, so that no other can follow it."""
        if self._state != _READING:
            self._head = _UNKNOWN
        self._body, self._state, self._last_reply = Body(0), _LINGERING, True
        self.send(*self._gate.application.failure(self._head, error))

    def _write_more(self) -> None:
        if self._state != _WRITING or self._congested or self._transport.is_closing():
            return
        if self._unsent:
            self._transport.write(self._unsent[:_PIECE_BYTES])
            self._unsent = self._unsent[_PIECE_BYTES:]
            asyncio.get_running_loop().call_soon(self._write_more)
        else:
            self._unsent = memoryview(b"")
            self._end_reply()

    def _end_reply(self) -> None:
        self._since = 0.0
        if self._holds:
            self._release()
        if not self._last_reply:
            self._state = _AWAITING
            if self._unread:
                asyncio.get_running_loop().call_soon(self._read_on)
        elif self._state == _ANSWERING and not self._unread:
            self._close()
        else:
            # Closing while bytes still come resets the connection, and that destroys the reply.
            self._state, self._heard, self._unread = _LINGERING, 0.0, b""
            self._transport.resume_reading()
            if self._transport.can_write_eof():
                self._transport.write_eof()

    def _close(self) -> None:
        self._state, self._since = _LINGERING, 0.0
        self._transport.close()

    def _release(self) -> None:
        self._holds = False
        self._gate.budget.release(self)
