"""HTTP/1.1 on the wire, where the direct path and uvicorn's own meet."""

import http.client
import json
import socket
import struct
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import tensor

HEALTH = b"GET /v2/health/live HTTP/1.1\r\nHost: test\r\n\r\n"


def body_of(value):
    return json.dumps({"inputs": [tensor("x", "FP32", [1, 1], [value])]}).encode()


def head(*headers, version="1.1"):
    lines = [f"POST /v2/models/FP32/infer HTTP/{version}", "Host: test", *headers, "", ""]
    return "\r\n".join(lines).encode()


def plain(value, *headers, version="1.1"):
    return head(f"Content-Length: {len(body_of(value))}", *headers, version=version) + body_of(
        value
    )


def chunked(value):
    body = body_of(value)
    chunks = (b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:9], body[9:], b""))
    return head("Transfer-Encoding: chunked") + b"".join(chunks)


def offering_http2(value):
    return plain(value, "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA")


class Wire:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file, self.send = self.socket.makefile("rb"), self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def reply(self):
        status = int(self.file.readline().split()[1])
        self.headers = http.client.parse_headers(self.file)
        return status, self.file.read(int(self.headers.get("content-length", 0)))

    def value(self):
        status, body = self.reply()
        assert status == 200, body
        return json.loads(body)["outputs"][0]["data"][0]

    def is_closed(self):
        return self.file.read(1) == b""


@pytest.fixture
def wire(server):
    with Wire(server) as connection:
        yield connection


def test_keep_alive_outlasts_errors(wire):
    for value in range(3):
        wire.send(plain(value))
        assert wire.value() == value
        wire.send(plain("bad"))
        assert wire.reply()[0] == 400


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from([plain, plain, chunked, offering_http2, "health", "bad"]),
        min_size=1,
        max_size=8,
    ),
    st.lists(st.floats(0, 1), max_size=6),
)
def test_pipelined_replies_keep_their_order_however_the_bytes_arrive(server, kinds, cuts):
    fixed = {"health": HEALTH, "bad": plain("bad")}
    stream = b"".join(fixed.get(kind) or kind(value) for value, kind in enumerate(kinds))
    edges = [0, *sorted(int(cut * len(stream)) for cut in cuts), len(stream)]
    with Wire(server) as wire:
        for start, end in pairwise(edges):
            wire.send(stream[start:end])
        for value, kind in enumerate(kinds):
            if kind in fixed:
                status, body = wire.reply()
                assert b"live" in body if kind == "health" else status == 400
            else:
                assert wire.value() == value


def test_expect_100_continue(wire):
    wire.send(head(f"Content-Length: {len(body_of(1))}", "Expect: 100-continue"))
    assert wire.reply()[0] == 100
    wire.send(body_of(1) + plain(2))
    assert [wire.value(), wire.value()] == [1, 2]


@pytest.mark.parametrize("request_", [plain(1, "Connection: close"), plain(1, version="1.0")])
def test_the_connection_closes_when_asked(wire, request_):
    wire.send(request_)
    assert wire.value() == 1
    assert wire.headers["connection"] == "close"
    assert wire.is_closed()


def test_a_large_body_and_reply_to_a_slow_reader(wire):
    count = 2_000_000
    body = json.dumps({"inputs": [tensor("x", "FP32", [1, count], [0.25] * count)]}).encode()
    wire.send(head(f"Content-Length: {len(body)}") + body + plain(1))
    assert json.loads(wire.reply()[1])["outputs"][0]["data"] == [0.25] * count
    assert wire.value() == 1


def test_an_oversized_body_is_refused_before_it_is_sent(wire):
    wire.send(head(f"Content-Length: {1 << 40}", "Expect: 100-continue"))
    status, body = wire.reply()
    assert (status, b"limit of 256 MiB" in body) == (413, True)


def test_an_oversized_chunked_body_is_refused_too(wire):
    wire.send(head("Transfer-Encoding: chunked"))
    for _ in range(257):
        wire.send(b"100000\r\n%b\r\n" % bytes(1 << 20))
    assert wire.reply()[0] == 413


@pytest.mark.parametrize(
    "garbage",
    [
        b"\0\1\2 nonsense\r\n\r\n",
        head("Content-Length: 1", "Content-Length: 2"),
        head("Content-Length: 5", "Transfer-Encoding: chunked"),
        head("X: " + "y" * 70_000)[:-4],
        b"CONNECT example:443 HTTP/1.1\r\n\r\n",
    ],
    ids=range(5),
)
def test_what_is_not_a_request_ends_the_connection(wire, garbage):
    wire.send(garbage)
    assert wire.reply()[0] == 400
    assert wire.is_closed()


@pytest.mark.parametrize("reset", [False, True])
def test_disconnects_at_any_point_leave_the_server_well(server, wire, reset):
    stream = plain(1) + chunked(2) + plain(3)
    for cut in range(0, len(stream) + 1, 7):
        with Wire(server) as doomed:
            doomed.socket.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0)
            )
            doomed.send(stream[:cut])
    wire.send(plain(4))
    assert wire.value() == 4
