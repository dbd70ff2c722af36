"""The Open Inference Protocol, as its specification describes it."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import onnx
import pytest

from tests.support import DIGITS, SLOW, assert_one_error, model, serving, symserve_command, tensor


def one(datatype, shape, data):
    return {"inputs": [tensor("x", datatype, shape, data)]}


def turns(count):
    return {"inputs": [tensor("turns", "INT64", [1], [count])]}


def test_the_sample_request_is_a_seven(server):
    status, reply = server.infer("digits", (DIGITS / "request.json").read_bytes())
    assert (status, reply["model_name"], reply["model_version"]) == (200, "digits", "1")
    assert np.argmax(reply["outputs"][0]["data"]) == 7


@pytest.mark.parametrize(
    ("datatype", "sent", "returned"),
    [
        ("FP32", [1, 2.5, 3, 4], [1, 2.5, 3, 4]),
        ("FP32", [[1, 2.5], [3, 4]], [1, 2.5, 3, 4]),
        ("FP16", [[1, 2.5], [65504, -0.25]], [1, 2.5, 65504, -0.25]),
        ("FP32", [["NaN", 0.5], ["Infinity", "-Infinity"]], ["NaN", 0.5, "Infinity", "-Infinity"]),
        ("FP16", ["NaN", 0.5, "Infinity", 1], ["NaN", 0.5, "Infinity", 1]),
        ("INT8", [1.0, -128, 127, 1e2], [1, -128, 127, 100]),
        ("INT64", [2**63 - 1, 2**53 + 1, 1.0, 0], [2**63 - 1, 2**53 + 1, 1, 0]),
        ("BOOL", [[True, False], [1, 0]], [True, False, True, False]),
        ("BYTES", ['"data":[1]', "]}", "[[", ""], ['"data":[1]', "]}", "[[", ""]),
        ("FP64", [[1, 2], ["NaN", 4]], [1, 2, "NaN", 4]),
        ("BYTES", [["NaN", "null"], ["[", "é"]], ["NaN", "null", "[", "é"]),
    ],
)
def test_data_is_flat_or_nested(server, datatype, sent, returned):
    _, reply = server.infer(datatype, one(datatype, [2, 2], sent))
    assert reply["outputs"] == [tensor("y", datatype, [2, 2], returned)]


def test_scalars_and_empty_tensors(server):
    assert server.infer("scalar", one("FP32", [], [2]))[1]["outputs"] == [
        tensor("y", "FP32", [], [-2])
    ]
    assert server.infer("FP32", one("FP32", [0, 3], []))[1]["outputs"] == [
        tensor("y", "FP32", [0, 3], [])
    ]


def test_a_body_as_editors_save_it(server):
    text = json.dumps(one("FP32", [1, 1], [2]), indent=2).replace("\n", "\r\n") + "\r\n\r\n"
    assert server.infer("FP32", text.encode("utf-8-sig"))[1]["outputs"][0]["data"] == [2]


@pytest.mark.parametrize(
    ("datatype", "value"),
    [
        *[("UINT8", value) for value in (256, -1, 0.5, "1", "NaN", True, None)],
        *[("INT32", 2**31), ("INT64", 2**63), ("INT64", 9007199254740993.0), ("UINT64", -1)],
        *[("FP32", 1e39), ("FP16", 70000), ("FP32", "1.5"), ("FP32", None), ("FP32", False)],
        *[("BOOL", 2), ("BOOL", "true"), ("BYTES", 1)],
    ],
)
def test_a_value_that_does_not_fit_is_refused(server, datatype, value):
    status, reply = server.infer(datatype, one(datatype, [1, 1], [value]))
    assert status == 400
    assert "does not fit" in reply["error"]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (b"", "not JSON"),
        (b'{"inputs": [', "not JSON"),
        (b'{"a":' * 50_000, "not JSON"),
        (one("FP32", [1, 1], [float("nan")]), 'write "NaN"'),
        (one("FP32", [1, 1], 0), "needs a list"),
        ([], "not an inference request"),
        ({"instances": [[1]]}, "`inputs`"),
        ({"inputs": []}, "'x' is missing; expected float32 [N, M]"),
        ({"inputs": [tensor("z", "FP32", [1, 1], [1])]}, "no input 'z'; expected 'x'"),
        ({"inputs": [tensor("x", "FP32", [1, 1], [1])] * 2}, "given twice"),
        (one("FP64", [1, 1], [1]), "expected FP32"),
        (one("FP32", [1], [1]), "expected [N, M]"),
        (one("FP32", [-1, 1], [1]), "shape[0]"),
        (one("FP32", [0, 2**30], []), "too large"),
        (one("FP32", [2, 2], [1, 2, 3]), "has 3 values; expected 4"),
        (one("FP32", [2**30, 2**30], [1]), "has 1 values"),
        (one("FP32", [2, 2], [[1, 2, 3], [4]]), "neither flat nor nested as [2, 2]"),
        (one("FP32", [2, 3], [[1, 2], [3, 4], [5, 6]]), "neither flat nor nested"),
        (one("FP32", [2, 2], [1, [2, 3], 4]), "neither flat nor nested"),
        (one("FP32", [1, 1], None), "needs a list"),
        (one("FP32", [1, 1], [{}]), "an object"),
        (one("FP32", [1, 1], [1]) | {"outputs": [{"name": "z"}]}, "no output 'z'; expected 'y'"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_says_what_was_expected(server, request_, message):
    status, reply = server.infer("FP32", request_)
    assert status == 400
    assert message in reply["error"]


def binary(server, datatype, shape, blob, declared=None, json_length=None):
    size = {"binary_data_size": len(blob) if declared is None else declared}
    head = json.dumps(
        {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "parameters": size}]}
    )
    headers = {"Inference-Header-Content-Length": json_length or str(len(head))}
    status, _, body = server.request(
        "POST", f"/v2/models/{datatype}/infer", head.encode() + blob, headers
    )
    return status, body.decode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("FP32", [1, 2], bytes(4)), "has 4 bytes; expected 8"),
        (("FP32", [1, 2], bytes(4), 8), "take 8 bytes, but 4 follow"),
        (("FP32", [1, 1], bytes(8), 4), "take 4 bytes, but 8 follow"),
        (("FP32", [1, 1], bytes(4), 4, "9999"), "must be a number"),
        (("FP32", [1, 1], bytes(4), 4, "-1"), "must be a number"),
        (("BOOL", [1, 1], b"\2"), "does not fit"),
        (("BYTES", [1, 1], b"\5\0\0\0ab"), "do not add up"),
        (("BYTES", [1, 1], b"\1\0\0\0\xff"), "not UTF-8"),
        (("BYTES", [1, 2], b"\1\0\0\0a"), "has 1 values; expected 2"),
    ],
)
def test_bad_binary_tensors(server, arguments, message):
    status, body = binary(server, *arguments)
    assert status == 400
    assert message in body


def test_a_raw_body_is_the_only_input(server):
    headers = {"Inference-Header-Content-Length": "0"}
    _, fields, body = server.request(
        "POST", "/v2/models/lookup/infer", np.int64([1, 0]).tobytes(), headers
    )
    assert np.frombuffer(body[int(fields["Inference-Header-Content-Length"]) :], "f4").tolist() == [
        6,
        5,
    ]


def test_unknown_things_are_json_errors_and_add_no_series(server):
    assert server.get("/v2/models/digits/versions/2")[0] == 404
    assert server.get("/nothing") == (404, {"error": "Not Found"})
    assert server.get("/v2/models/digits/infer")[0] == 405
    status, reply = server.infer("absent", {})
    assert (status, "'digits'" in reply["error"]) == (404, True)
    assert server.metric("symserve_requests_total", model="", code="404") >= 1
    assert server.metric("symserve_requests_total", model="absent") == 0


def test_a_models_name_stays_text(server):
    name = 'odd "name\\ é'
    assert server.infer(quote(name), one("FP32", [1], [1]))[1]["model_name"] == name
    assert server.metric("symserve_requests_total", model=name, code="200") == 1


def test_a_bad_request_fails_alone_and_all_are_counted(server):
    def counts():
        requests = [
            server.metric("symserve_requests_total", model="lookup", code=c) for c in ("200", "400")
        ]
        totals = (
            "request_duration_seconds_count",
            "queue_duration_seconds_count",
            "batch_size_sum",
        )
        return np.array(
            [*requests, *(server.metric(f"symserve_{name}", model="lookup") for name in totals)]
        )

    before, indices = counts(), [0, 1, 1, 7] * 50
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda i: server.infer("lookup", one("INT64", [1], [i])), indices))
    for index, (status, reply) in zip(indices, replies, strict=True):
        assert status == 400 if index == 7 else reply["outputs"][0]["data"] == [5 + index]
    assert (counts() - before).tolist() == [150, 50, 200, 200, 200]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def slow_server(tmp_path):
    onnx.save(model(SLOW), tmp_path / "slow.onnx")
    constants = [
        "runtime.batching.MAX_QUEUED_REQUESTS = 2",
        "serving.server.KEEP_ALIVE_SECONDS = 0.4",
    ]
    with serving(tmp_path / "slow.onnx", DIGITS, constants=constants) as server:
        yield server


def occupy(server, pool):
    """A request that keeps the model busy for a few seconds."""
    started = server.metric("symserve_queue_duration_seconds_count", model="slow")
    pending = pool.submit(server.infer, "slow", turns(3_000_000))
    wait_until(
        lambda: server.metric("symserve_queue_duration_seconds_count", model="slow") > started
    )
    return pending


def test_a_slow_model_blocks_nothing_else(slow_server):
    for _ in range(3):  # looking quick at first must not put it on the event loop
        slow_server.infer("slow", turns(1))
    with ThreadPoolExecutor() as pool:
        pending = occupy(slow_server, pool)
        assert slow_server.get("/v2/health/live") == (200, {"live": True, "ready": True})
        assert slow_server.infer("digits", (DIGITS / "request.json").read_bytes())[0] == 200
        assert not pending.done()


def test_work_for_clients_that_hung_up_is_dropped(slow_server):
    with ThreadPoolExecutor() as pool:
        occupy(slow_server, pool)
        body = json.dumps(turns(10**12)).encode()
        for depth, payload in enumerate([body, iter([body])], 1):  # direct, then chunked
            with slow_server.connect() as connection:
                connection.request("POST", "/v2/models/slow/infer", payload)
                wait_until(
                    lambda n=depth: slow_server.metric("symserve_queue_depth", model="slow") == n
                )
    wait_until(lambda: slow_server.metric("symserve_requests_total", code="499") == 2)
    assert slow_server.infer("slow", turns(1))[0] == 200


def test_a_full_queue_asks_for_patience(slow_server):
    with ThreadPoolExecutor() as pool:
        occupy(slow_server, pool)
        waiting = [pool.submit(slow_server.infer, "slow", turns(1)) for _ in range(2)]
        wait_until(lambda: slow_server.metric("symserve_queue_depth", model="slow") == 2)
        status, headers, _ = slow_server.request(
            "POST", "/v2/models/slow/infer", json.dumps(turns(1))
        )
        assert (status, headers["retry-after"]) == (429, "1")
        assert [each.result()[0] for each in waiting] == [200, 200]


def test_a_connection_is_closed_when_idle_but_not_while_it_waits(slow_server):
    with slow_server.connect() as connection:
        connection.request("POST", "/v2/models/slow/infer", json.dumps(turns(3_000_000)).encode())
        assert b"outputs" in connection.getresponse().read()
        assert connection.sock.recv(1) == b""


def test_shutdown_answers_what_was_accepted(slow_server):
    with ThreadPoolExecutor() as pool:
        pending = occupy(slow_server, pool)
        slow_server.process.send_signal(signal.SIGTERM)
        assert pending.result()[0] == 200
    assert slow_server.process.wait(30) == 0


def test_start_up_failures_are_one_line(server, tmp_path):
    (tmp_path / "digits.onnx").write_text("not a model")
    serve = ("serve", "--port", 0)
    assert_one_error(symserve_command("serve", DIGITS, "--port", server.port), "cannot listen")
    assert_one_error(
        symserve_command(*serve, tmp_path / "digits.onnx"), "digits.onnx", "cannot load"
    )
    assert_one_error(symserve_command(*serve, DIGITS, tmp_path / "digits.onnx"), "both be served")
