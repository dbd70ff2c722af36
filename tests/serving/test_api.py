"""The Open Inference Protocol, as its specification describes it."""

import gzip
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest

from symserve.config import Config
from symserve.runtime.repository import Repository
from symserve.serving.models import Models
from symserve.serving.routes import create_routes
from tests.serving.conftest import one
from tests.support import DIGITS, assert_one_error, symserve_command, tensor

NAMES = ("sum", "gap", "sum")
BODY = json.dumps(one("FP32", [1, 1], [7])).encode()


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
        (one("FP32", [1, 1], [float("nan")]), 'write "NaN"'),
        (one("FP32", [1, 1], 0), "needs a list"),
        ([], "not an inference request"),
        ({"instances": [[1]]}, "`inputs`"),
        ({"inputs": []}, "'x' is missing; expected float32 [N, M]"),
        ({"inputs": [tensor("z", "FP32", [1, 1], [1])]}, "no input 'z'; expected 'x'"),
        ({"inputs": [tensor("x", "FP32", [1, 1], [1])] * 2}, "given twice"),
        (one("FP64", [1, 1], [1]), "expected FP32"),
        (one("FP32", [1], [1]), "expected [N, M]"),
        (one("FP32", [-1, 1], [1]), "shape of input 'x' is not valid"),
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


def test_a_taken_port_is_one_line(server):
    assert_one_error(symserve_command("serve", DIGITS, "--port", server.port), "cannot listen")


def test_batched_requests_each_get_the_outputs_that_they_asked_for(server):
    def ask(turn):
        a = [turn, 1] if turn % 3 < 2 else [turn]
        inputs = [tensor("a", "INT32", [1, 2], a), tensor("b", "INT32", [1, 2], [1, 1])]
        return server.infer("pair", {"inputs": inputs, "outputs": [{"name": NAMES[turn % 3]}]})

    with ThreadPoolExecutor(12) as pool:
        for turn, (status, reply) in enumerate(pool.map(ask, range(120))):
            expected = [[turn + 1, 2], [turn - 1, 0], None][turn % 3]
            if expected:
                assert reply["outputs"] == [tensor(NAMES[turn % 3], "INT32", [1, 2], expected)]
            else:
                assert status == 400


def test_an_id_stays_text(server):
    text = '%b %s \0 "é'
    assert server.infer("FP32", one("FP32", [1, 1], [1]) | {"id": text})[1]["id"] == text


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("datatype", ["FP32", "INT64", "BOOL", "BYTES"])
def test_large_tensors_come_back_whole(server, datatype, nested):
    numbers = np.arange(90_000).reshape(300, 300)
    values = {"BOOL": numbers % 3 == 0, "BYTES": np.char.add(numbers.astype(str), '],"')}
    array = values.get(datatype, numbers)
    flat = array.ravel().tolist()
    _, reply = server.infer(datatype, one(datatype, [300, 300], array.tolist() if nested else flat))
    assert reply["outputs"][0]["data"] == flat


@pytest.mark.parametrize(
    ("coding", "packed", "status"),
    [
        ("gzip", gzip.compress(BODY), 200),
        ("GZIP", gzip.compress(BODY[:9]) + gzip.compress(BODY[9:]), 200),
        ("deflate", zlib.compress(BODY), 200),
        ("identity", BODY, 200),
        ("gzip", gzip.compress(BODY)[:-3], 400),
        ("gzip", gzip.compress(BODY) + b"more", 400),
        ("gzip", b"", 400),
        ("deflate", BODY, 400),
        ("br", BODY, 415),
    ],
    ids=range(9),
)
def test_compressed_bodies(server, coding, packed, status):
    reply = server.request("POST", "/v2/models/FP32/infer", packed, {"Content-Encoding": coding})
    assert reply[0] == status
    assert status != 200 or json.loads(reply[2])["outputs"][0]["data"] == [7]


def test_a_librarys_usual_list_of_codings_costs_no_compression(server):
    headers = {"Accept-Encoding": "gzip, deflate"}
    assert "content-encoding" not in server.request("POST", "/FP32/predict", "[[1]]", headers)[1]


def test_a_model_has_its_device_and_state_in_the_metrics(server):
    assert server.metric("symserve_model_info", model="digits", version="1") == 1
    assert server.metric("symserve_model_state", model="digits", state="ready") == 1
    assert server.metric("symserve_model_loads_total", model="digits", result="success") == 1
    assert server.metric("symserve_model_load_failed") == 0


def test_the_openapi_document_has_every_route(server):
    routes = create_routes(Models(Repository(Config())), None, None)
    served = {(r.path, m.lower()) for r in routes for m in r.methods - {"HEAD"}}
    paths = server.get("/openapi.json")[1]["paths"]
    described = {(path, m) for path, item in paths.items() for m in item.keys() - {"parameters"}}
    assert described == served - {("/", "get"), ("/status", "get"), ("/v2/", "get")}
