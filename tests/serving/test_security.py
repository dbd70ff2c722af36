"""Keys and TLS."""

import json

import numpy as np
import pytest
import tritonclient.http as triton
from gevent import ssl

from tests.serving.conftest import one, saved
from tests.serving.test_clients import given
from tests.serving.wire import Wire, framed
from tests.support import assert_one_error, serving, symserve_command, wait_until

KEY = "Authorization: Bearer second"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, certificate):
    files = saved(tmp_path_factory.mktemp("models"), "FP32", "repeat")
    keys = {"key": "first", "env": {"SYMSERVE_API_KEYS": "first,second"}}
    with serving(*files, certificate=certificate, body_bytes=1 << 20, **keys) as server:
        yield server


def status_of(server, authorization, method, path, body=None):
    return server.request(method, path, body, {"Authorization": authorization})[0]


@pytest.mark.parametrize("path", ["/v2/health/live", "/v2/health/ready", "/ping", "/metrics"])
def test_probes_and_scrapes_need_no_key(guarded, path):
    assert status_of(guarded, "", "GET", path) == 200


@pytest.mark.parametrize("framing", ["Content-Length: 1000000", "Transfer-Encoding: chunked"])
def test_a_probe_cannot_reserve_memory_without_one(guarded, framing):
    with Wire(guarded) as wire:
        wire.send(f"POST /ping HTTP/1.1\r\nHost: test\r\n{framing}\r\n\r\n".encode())
        assert wire.reply()[0] == 401


def test_every_other_route_needs_one(guarded):
    paths = guarded.get("/openapi.json")[1]["paths"]
    routes = [
        (method.upper(), path.format(name="FP32", version=1))
        for path, item in paths.items()
        for method in item.keys() - {"parameters"}
        if item[method].get("security") != []
    ]
    tricks = ["/", "/status", "/absent", "/metrics/../v2", "/v2?/metrics", "/ping/predict"]
    for method, path in [*routes, *(("GET", path) for path in tricks)]:
        status, headers, body = guarded.request(method, path, "[[1]]", {"Authorization": ""})
        assert (status, headers["www-authenticate"], b"FP32" in body) == (401, "Bearer", False)


@pytest.mark.parametrize(
    ("authorization", "status"),
    [
        *[(text, 200) for text in ("Bearer first", "Bearer second", "bearer  first ")],
        *[(text, 401) for text in ("Bearer firs", "Bearer firstt", "Bearer FIRST", "Bearer é")],
        *[(text, 401) for text in ("", "Bearer", "first", "Basic first", "Bearer first,second")],
    ],
)
def test_only_a_whole_key_passes(guarded, authorization, status):
    body = json.dumps(one("FP32", [1, 1], [1]))
    for _ in range(2):  # the second time, its head and its route are known
        assert status_of(guarded, authorization, "POST", "/v2/models/FP32/infer", body) == status


def test_a_key_does_not_carry_over_to_the_next_request(guarded):
    request = one("FP32", [1, 1], [1])
    with Wire(guarded) as wire:
        wire.send(framed("FP32", request, KEY) + framed("FP32", request))
        assert [wire.reply()[0], wire.reply()[0]] == [200, 401]


@pytest.mark.parametrize(("key", "status"), [("wrong", 401), ("first", 413)])
def test_a_refusal_is_readable_after_a_long_body(guarded, key, status):
    assert status_of(guarded, f"Bearer {key}", "POST", "/FP32/predict", bytes(20 << 20)) == status


def test_a_long_last_reply_is_held_to_account_and_arrives_whole(guarded):
    with Wire(guarded) as wire:
        wire.send(framed("repeat", one("INT64", [1], [4_000_000]), KEY, "Connection: close"))
        wire.file.peek(1)
        assert guarded.metric("symserve_in_flight_bytes") > 20e6
        assert len(json.loads(wire.reply()[1])["outputs"][0]["data"]) == 4_000_000
    wait_until(lambda: guarded.metric("symserve_in_flight_bytes") == 0)


def test_tritons_client(guarded, certificate):
    def context():
        return ssl.create_default_context(cafile=certificate)

    address, array = f"127.0.0.1:{guarded.port}", np.float32([[1, 2]])
    with triton.InferenceServerClient(address, ssl=True, ssl_context_factory=context) as client:
        result = client.infer("FP32", [given("x", array, "FP32")], headers=guarded.headers)
    np.testing.assert_array_equal(result.as_numpy("y"), array)


def test_the_direct_path_holds_with_a_key_and_tls(tmp_path, certificate):
    spy = "serving.asgi.unquote = lambda path: print('routed', path, flush=True) or path"
    options = {"key": "second", "certificate": certificate, "constants": [spy]}
    with serving(*saved(tmp_path, "FP32"), **options) as server, Wire(server) as wire:
        for turn, size in enumerate([1, 1, 2, 20_000, 200_000]):
            usual = ["Accept-Encoding: gzip, deflate", f"X-Request-Id: {turn}", KEY]
            wire.send(framed("FP32", one("FP32", [1, size], [turn] * size), *usual))
            assert wire.value() == turn
    assert server.log.count("routed /v2/models/FP32/infer") == 1  # only the first


@pytest.mark.parametrize(("text", "cause"), [(None, "No such file"), ("nonsense", "PEM")])
def test_a_bad_certificate_is_one_line(tmp_path, monkeypatch, text, cause):
    if text:
        (tmp_path / "cert.pem").write_text(text)
    monkeypatch.setenv("SYMSERVE_TLS_CERT", str(tmp_path / "cert.pem"))
    result = symserve_command("serve", "--port", 0, *saved(tmp_path, "FP32"))
    assert_one_error(result, "cert.pem", cause)
