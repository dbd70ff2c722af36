"""HTTP/1.1 on the wire."""

import json
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serving.wire import HEALTH, Wire, body_of, chunked, head, offering_http2, plain
from tests.support import tensor, wait_until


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
    assert (status, b"limit of 134217728 bytes" in body) == (413, True)


def test_an_oversized_chunked_body_is_refused_too(wire):
    wire.send(head("Transfer-Encoding: chunked"))
    for _ in range(129):
        wire.send(b"100000\r\n%b\r\n" % bytes(1 << 20))
    assert wire.reply()[0] == 413


@pytest.mark.parametrize(
    "garbage",
    [
        b"\0\1\2 nonsense\r\n\r\n",
        head("Content-Length: 1", "Content-Length: 2"),
        head("Content-Length: 5", "Transfer-Encoding: chunked"),
        head("Content-Length: -1"),
        head("Content-Length: 1e3"),
        head("Content-Length: " + "9" * 30),
        head("Content-Length : 1"),
        head("Transfer-Encoding: gzip, chunked"),
        head("Transfer-Encoding: chunked") + b"zz\r\n",
        head("Transfer-Encoding: chunked") + b"1\r\nabc\r\n",
        head(
            "Content-Length: 5", "Transfer-Encoding: chunked", "Connection: upgrade", "Upgrade: a"
        ),
        b"GET /v2 HTTP/1.1\nHost: test\n\n",
        head("X-A: 1", " Content-Length: 5"),
        head("X-A: 1\nContent-Length: 5"),
        head("X-A : 1"),
        b"GET /v2\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01",
        b"CONNECT example:443 HTTP/1.1\r\n\r\n",
    ],
    ids=range(19),
)
def test_what_is_not_a_request_ends_the_connection(wire, garbage):
    wire.send(garbage)
    assert wire.reply()[0] == 400
    assert wire.is_closed()


@pytest.mark.parametrize(
    "text",
    [head("X: " + "y" * 70_000), head("X: " + "y" * 70_000)[:-4], head(*["A: b"] * 201)],
    ids=["long", "unfinished", "many"],
)
def test_headers_have_a_limit(wire, text):
    wire.send(text)
    assert wire.reply()[0] == 431


def test_forms_that_the_standard_allows(wire):
    trailer = chunked(3).replace(b"0\r\n\r\n", b"0;a=b\r\nX-Sum: 1\r\n\r\n")
    absolute = plain(4).replace(b" /v2", b" http://test/v2").replace(b"infer", b"infer?a=b")
    padded = plain(5).replace(b"Content-Length: ", b"content-LENGTH:  " + b"0" * 5000)
    wire.send(b"\r\n" + plain(1) + b"\r\n\r\n\r\n" + plain(2) + trailer + absolute + padded)
    assert [wire.value() for _ in range(5)] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("path", "status"), [("/v2", 200), ("/absent", 404)])
def test_head_gets_a_length_and_no_body(server, path, status):
    with server.connect() as connection:
        connection.request("HEAD", path)
        reply = connection.getresponse()
        reply.read()
        connection.request("GET", path)
        assert len(connection.getresponse().read()) == int(reply.headers["content-length"])
    assert reply.status == status


def test_a_long_pipeline_is_answered_in_order(wire):
    with ThreadPoolExecutor() as pool:
        pool.submit(wire.send, b"".join(map(plain, range(3000))))
        assert [wire.value() for _ in range(3000)] == list(range(3000))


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


@pytest.mark.parametrize("form", [plain, chunked])
def test_a_request_that_comes_a_byte_at_a_time(server, wire, form):
    with Wire(server) as other:
        for byte in form(1) + form(2):
            wire.send(bytes([byte]))
            other.send(HEALTH)  # by its reply, the server has read that byte alone
            other.reply()
    assert [wire.value(), wire.value()] == [1, 2]


def test_replies_bear_the_present_date(wire):
    def date(request):
        wire.send(request)
        wire.reply()
        return parsedate_to_datetime(wire.headers["date"]).timestamp()

    first = date(plain(1))
    wait_until(lambda: date(plain(1)) > first)
    assert time.time() - 60 < date(HEALTH) <= date(b"nonsense\r\n\r\n") <= time.time()
