"""SIGTERM."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest

from tests.serving.conftest import saved
from tests.serving.test_overload import LATCHED, occupied, turns
from tests.serving.wire import Wire, framed, plain
from tests.support import serving, wait_until


@pytest.mark.parametrize("tls", [False, True])
def test_no_request_is_lost_under_load(tmp_path, request, tls):
    def client(_):
        """Never retries: it fails unless each request is answered, until the port is closed."""
        with suppress(ConnectionRefusedError):
            while True:
                with Wire(server) as wire:
                    for value in count():
                        wire.send(plain(value))
                        assert wire.value() == value
                        if wire.headers["connection"] == "close":
                            break

    certificate = request.getfixturevalue("certificate") if tls else None
    files = saved(tmp_path, "FP32", "slow")
    options = {"certificate": certificate, "constants": [LATCHED]}
    with ThreadPoolExecutor(32) as pool, serving(*files, **options) as server:
        clients = pool.map(client, range(32))
        wait_until(lambda: server.metric("symserve_connections") > 32)
        with occupied(server, files[1]):
            server.process.terminate()
            list(clients)
        assert server.process.wait(60) == 0


def test_readiness_goes_first_and_open_connections_are_still_answered(tmp_path):
    with serving(*saved(tmp_path, "FP32"), shutdown_delay_seconds=2) as server:
        with Wire(server) as idle, Wire(server) as halfway:
            halfway.send(plain(1)[:-5])
            server.process.terminate()
            wait_until(lambda: server.get("/v2/health/ready")[0] == 503)
            assert (server.get("/ping")[0], server.get("/v2/health/live")[0]) == (503, 200)
            assert idle.is_closed()
            halfway.send(plain(1)[-5:])
            assert (halfway.value(), halfway.headers["connection"]) == (1, "close")
        assert server.process.wait(60) == 0


def test_a_run_that_never_ends_does_not_hold_the_exit(tmp_path):
    with serving(*saved(tmp_path, "slow"), shutdown_seconds=0.5) as server:
        with Wire(server) as wire:
            wire.send(framed("slow", turns(10**12)))
            wait_until(lambda: server.metric("symserve_queue_duration_seconds_count") == 1)
        wait_until(lambda: server.metric("symserve_connections") == 1)
        server.process.terminate()
        assert server.process.wait(60) == 0
