"""Limits, deadlines, and clients that are slow, many or gone."""

import asyncio
import fcntl
import gzip
import json
import re
import resource
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from symserve.errors import OverloadError
from symserve.serving.budget import Budget
from tests.serving.conftest import one, saved
from tests.serving.wire import HEALTH, Wire, framed, head, plain
from tests.support import serving, tensor, wait_until

MIB = 1 << 20
ROUTES = ["/v2/models/FP32/infer", "/predictions/FP32"]
#: Each run waits for as long as a test holds a lock on the model's file.
LATCHED = (
    "runtime.session.Session.execute = lambda self, *arguments, fcntl=__import__('fcntl'), "
    "run=symserve.runtime.session.Session.execute: "
    "fcntl.flock(open(self.path), fcntl.LOCK_SH) or run(self, *arguments)"
)
needs_proc = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")


def turns(count):
    return {"inputs": [tensor("turns", "INT64", [1], [count])]}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("models"), "FP32", "INT64", "slow", "repeat")


@pytest.fixture(scope="module")
def small(files):
    sizes = {"body_bytes": MIB, "in_flight_bytes": 2 * MIB, "json_depth": 8, "rows": 100}
    with serving(*files, "--no-monitor", constants=[LATCHED], queue_length=2, **sizes) as server:
        yield server


@pytest.fixture(scope="module")
def hasty(files):
    seconds = {"stall_seconds": 1, "transfer_seconds": 2, "queue_seconds": 0.5, "idle_seconds": 0.5}
    with serving(*files, "--no-monitor", constants=[LATCHED], **seconds) as server:
        yield server


def held(server):
    return server.metric("symserve_in_flight_bytes")


def memory(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("form", ["plain", "chunked", "gzip"])
def test_a_client_that_sends_too_much_gets_to_read_why(small, route, form):
    body = bytes(40 * MIB)
    sent = {"plain": body, "chunked": iter([body]), "gzip": gzip.compress(body[: 9 * MIB])}[form]
    before = small.metric("symserve_requests_total", model="FP32", code="413")
    headers = {"Content-Encoding": "gzip"} if form == "gzip" else {}
    status, _, reply = small.request("POST", route, sent, headers)
    assert status == 413
    assert "limit of 1048576" in json.loads(reply)["error" if "v2" in route else "message"]
    assert small.metric("symserve_requests_total", model="FP32", code="413") == before + 1
    assert held(small) == 0


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        (ROUTES[0], one("FP32", [101, 1], [0] * 101), "101 rows; the limit is 100"),
        (ROUTES[1], [[0]] * 101, "101 rows; the limit is 100"),
        (ROUTES[0], {"parameters": json.loads("[" * 8 + "]" * 8)}, "deeper than the limit of 8"),
        (ROUTES[0], '{"a":' * 50_000, "deeper"),
        (ROUTES[1], "[" * 50_000, "deeper"),
        (ROUTES[0], {"outputs": [{}] * 70_000}, "objects"),
        ("/v2/models/INT64/infer", one("INT64", [1, 300_000], [0] * 300_000), "decoded"),
    ],
    ids=range(7),
)
def test_other_sizes_have_limits(small, route, body, message):
    status, _, reply = small.request("POST", route, body if type(body) is str else json.dumps(body))
    assert (status, message in reply.decode()) == (413, True)


def test_one_model_cannot_take_the_whole_budget(small):
    with Wire(small) as first, Wire(small) as second:
        first.send(head(f"Content-Length: {MIB}"))
        wait_until(lambda: held(small) == MIB)
        second.send(head("Content-Length: 300000"))
        assert (second.reply()[0], second.headers["retry-after"]) == (429, "1")
        assert small.request("POST", ROUTES[1], bytes(MIB))[0] == 429
        assert small.infer("FP32", one("FP32", [1, 20_000], [0] * 20_000))[0] == 200
        assert small.infer("INT64", one("INT64", [1, 99_000], [0] * 99_000))[0] == 200
    wait_until(lambda: held(small) == 0)


def ask_without_reading(wire):
    wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
    wire.send(framed("repeat", one("INT64", [1], [4_000_000])))


def test_replies_that_are_not_read_count_too(small):
    with Wire(small) as first:
        ask_without_reading(first)
        first.file.peek(1)
        assert small.infer("repeat", one("INT64", [1], [4_000_000]))[0] == 429
        assert json.loads(first.reply()[1])["outputs"][0]["data"] == [0.25] * 4_000_000
    wait_until(lambda: held(small) == 0)


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from("abc"), st.integers(0, 60))))
def test_the_budget_admits_no_more_than_its_limit_and_forgets_nothing(claims):
    budget, sizes = Budget(100 * MIB), {}
    for holder, model, size in claims:
        sizes[holder] = model, 0
        with suppress(OverloadError):
            budget.hold(holder, model, size * MIB, admitted=False)
            sizes[holder] = model, min(size, 50) * MIB
        assert budget.used == sum(size for _, size in sizes.values()) <= budget.limit
    for holder in sizes:
        budget.release(holder)
    assert budget.used == 0


@pytest.mark.parametrize("start", [b"POST /v2 HT", plain(1)[:-3]], ids=["head", "body"])
def test_a_sender_that_stalls_is_told_so(hasty, start):
    with Wire(hasty) as wire:
        wire.send(start)
        assert wire.reply()[0] == 408


def test_a_sender_that_trickles_loses_its_room(hasty):
    def dropped():
        wire.send(b" ")
        return held(hasty) == 0

    with Wire(hasty) as wire:
        wire.send(head(f"Content-Length: {100 * MIB}", "Expect: 100-continue"))
        assert wire.reply()[0] == 100
        wait_until(dropped)
        assert wire.reply()[0] == 408


def test_a_reader_that_stalls_loses_its_room(hasty):
    with Wire(hasty) as wire:
        ask_without_reading(wire)
        wire.file.peek(1)
        wait_until(lambda: held(hasty) == 0)
        with suppress(ConnectionError):
            assert len(wire.reply()[1]) < int(wire.headers["content-length"])


@contextmanager
def occupied(server, file):
    """Keeps the slow model of a `LATCHED` server in one run, which must then be answered."""

    def started():
        return server.metric("symserve_queue_duration_seconds_count", model="slow")

    with ThreadPoolExecutor() as pool, file.open() as latch:
        fcntl.flock(latch, fcntl.LOCK_EX)
        before, pending = started(), pool.submit(server.infer, "slow", turns(1))
        wait_until(lambda: started() > before)
        yield
        assert not pending.done()
    assert pending.result()[0] == 200


def test_queued_work_has_a_deadline_and_a_waiting_connection_is_not_idle(hasty, files):
    with occupied(hasty, files[2]), Wire(hasty) as idle:
        assert hasty.infer("slow", turns(1)) == (
            503,
            {"error": "the model was busy for more than 0.5 s"},
        )
        assert idle.is_closed()


def test_queued_work_keeps_its_deadline_when_its_model_is_unloaded(files):
    options = {"key": "k", "env": {"SYMSERVE_MODEL_CONTROL": "true"}, "constants": [LATCHED]}
    with (
        serving(files[2], queue_seconds=0.5, **options) as server,
        occupied(server, files[2]),
        Wire(server) as wire,
    ):
        wire.send(framed("slow", turns(1), "Authorization: Bearer k"))
        assert server.request("POST", "/v2/repository/models/slow/unload")[0] == 200
        assert wire.reply()[0] == 503


def test_a_busy_model_refuses_drops_and_blocks_nothing_else(small, files):
    def wait_for_depth(depth):
        wait_until(lambda: small.metric("symserve_queue_depth", model="slow") == depth)

    for _ in range(3):  # looking quick at first must not put it on the event loop
        small.infer("slow", turns(1))
    with occupied(small, files[2]):
        with Wire(small) as direct, small.connect() as routed:
            direct.send(framed("slow", turns(10**12)))
            routed.request("POST", "/slow/predict", f"[{10**12}]")
            wait_for_depth(2)
            assert small.infer("slow", turns(1))[0] == 429
            assert small.get("/v2/health/live") == (200, {"live": True, "ready": True})
            assert small.infer("FP32", one("FP32", [1, 1], [0]))[0] == 200
        wait_for_depth(0)
    assert small.metric("symserve_requests_total", model="slow", code="499") == 2
    assert small.infer("slow", turns(1))[0] == 200


@pytest.mark.parametrize("route", ROUTES)
def test_clients_that_hang_up_at_once_leave_nothing_behind(hasty, route):
    def counted():
        return hasty.metric("symserve_requests_total", model="FP32")

    values, before = [0.5] * 500_000, counted()
    request = one("FP32", [1, len(values)], values) if "v2" in route else [values]
    body = gzip.compress(json.dumps(request).encode())
    for _ in range(10):
        with hasty.connect() as connection:
            connection.request("POST", route, body, {"Content-Encoding": "gzip"})
    wait_until(lambda: counted() == before + 10)
    assert (held(hasty), hasty.metric("symserve_queue_depth", model="FP32")) == (0, 0)


def test_connections_have_a_limit(files):
    with serving(files[0], connections=3) as server, ExitStack() as stack:
        wait_until(lambda: server.metric("symserve_connections") == 1)
        statuses = []
        for _ in range(4):
            stack.enter_context(wire := Wire(server)).send(HEALTH)
            statuses.append(wire.reply()[0])
        assert (statuses[0], statuses[-1]) == (200, 429)


@needs_proc
def test_the_soft_limit_on_open_files_does_not_limit_connections(files):
    lower = f"serving.server.resource.setrlimit({resource.RLIMIT_NOFILE}, (64, 512))"
    with serving(files[0], constants=[lower]) as server, ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(wire := Wire(server)).send(HEALTH)
            assert wire.reply()[0] == 200


def test_scrapes_that_are_not_read_count_too(files):
    large = "serving.routes.choose_encoder = lambda _: (lambda _: bytes(20 << 20), 'text/plain')"
    with serving(files[0], constants=[large], in_flight_bytes=2 * MIB) as server:
        with Wire(server) as first:
            first.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
            first.send(HEALTH.replace(b"v2/health/live", b"metrics"))
            first.file.peek(1)
            assert server.request("GET", "/metrics")[0] == 429
        wait_until(lambda: server.request("GET", "/metrics")[0] == 200)


@needs_proc
def test_500_connections_of_3_mb_stay_within_400_mb(files):
    request = framed("FP32", one("FP32", [1, 150_000], [0.123456789012345678] * 150_000))

    async def exchange(port, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for start in range(0, len(data), 1 << 17):
            writer.write(data[start : start + (1 << 17)])
            await writer.drain()
            await asyncio.sleep(0)
        lines = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"content-length: (\d+)", lines)[1]))
        writer.close()
        await writer.wait_closed()
        return int(lines.split()[1])

    async def flood(port):
        return Counter(await asyncio.gather(*(exchange(port, request) for _ in range(500))))

    with serving(files[0], stall_seconds=60) as server, ThreadPoolExecutor() as pool:
        idle, flooding = memory(server, "VmRSS"), pool.submit(asyncio.run, flood(server.port))
        wait_until(lambda: server.get("/v2/health/ready")[0] != 200 or flooding.done(), 120)
        assert flooding.done()
        assert flooding.result().keys() == {200, 429}
        assert memory(server, "VmHWM") - idle < 400e6
        wait_until(lambda: held(server) == 0)


@needs_proc
def test_memory_levels_off_though_no_two_requests_are_alike(tmp_path):
    names, sizes = ["FP32", "FP64", "INT32", "INT64"], []
    with serving(*saved(tmp_path, *names)) as server, Wire(server) as wire:
        for turn in range(5000):
            name, shape = names[turn % 4], [turn % 7 + 1, turn // 28 % 90 + 1]
            request = one(name, shape, [1] * shape[0] * shape[1]) | {"id": str(turn)}
            wire.send(framed(name, request, f"X-Request-Id: {turn}"))
            assert wire.reply()[0] == 200
            if turn % 2500 == 2499:
                wait_until(lambda: server.metric("symserve_monitor_samples_total") >= len(names))
                sizes.append(memory(server, "VmRSS"))
    assert sizes[1] - sizes[0] < 5 * MIB
