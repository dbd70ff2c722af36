"""A real server, spoken to as Multi Model Server and SageMaker are."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from urllib3 import encode_multipart_formdata

import symserve
from symserve.metadata import Metadata
from symserve.preprocessing import Preprocessing
from tests.checkpoints import Sketch
from tests.photos import npy, photo, saved
from tests.recorder.multi_model_server import images
from tests.support import model, serving, wait_until

DOUBLE = "(float[N, 2, 2] x) => (float[N, 2, 2] y) { y = Add(x, x) }"
PAIR = "(int64[N] a, int64[N] b) => (int64[N] s, int64[N] d) { s = Add(a, b) d = Sub(a, b) }"
MEANS = "(float[N, 3, 4, 4] x) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool(x) }"
GLUONCV = """(float[1, 3, 10, 10] x) => (float[1, 3, 1] i, float[1, 3, 1] s, float[1, 3, 4] b) {
    i = Constant<value = float[1, 3, 1] {0, 1, -1}>()
    s = Constant<value = float[1, 3, 1] {0.25, 0.5, -1}>()
    b = Constant<value = float[1, 3, 4] {0, 0, 10, 10, 1, 2, 3, 4, -1, -1, -1, -1}>()
}"""
X = np.arange(8).reshape(2, 2, 2)
ORANGE = saved(np.full((20, 40, 3), [3, 2, 1], np.uint8))


def ssd(folder):
    """Whatever the image, it finds the second class in its first anchor, and nothing else."""
    s = Sketch()
    nothing = s.add("_mul_scalar", s.add("mean", s.variable()), scalar=0)

    def constant(*values):
        index = s.weight(1)
        s.weights[f"arg:{s.nodes[index]['name']}"] = np.float32([values])
        return s.add("broadcast_add", index, nothing)

    scores = constant([0.125, 1], [0.125, 0], [0.75, 0])
    anchors = constant([0.25, 0.5, 0.75, 1], [0, 0, 0.1, 0.1])
    s.add("MakeLoss", s.add("_contrib_MultiBoxDetection", scores, constant(*[0] * 8), anchors))
    shapes = {"data": (1, 3, 8, 8)}
    return symserve.convert(s.save(folder), shapes=shapes, static=True, preprocessing={"mean": 9})


@pytest.fixture(scope="module")
def folder(stock_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    gluoncv, steps = model(GLUONCV), Preprocessing(resize=10, crop=10)
    described = Metadata(labels=("cat", "dog"), preprocessing=steps, detector="gluoncv")
    onnx.helper.set_model_props(gluoncv, described.properties())
    models = {
        "stock": symserve.convert(stock_folder),
        "ssd": ssd(tmp_path_factory.mktemp("ssd")),
        "gluoncv": gluoncv,
        "double": model(DOUBLE),
        "pair": model(PAIR),
        **dict.fromkeys(["bare", "configured", "unlabelled"], model(MEANS)),
    }
    for name, proto in models.items():
        onnx.save(proto, folder / f"{name}.onnx")
    return folder


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    settings = {
        "configured": {"preprocessing": {"softmax": True}, "labels": ["r", "g", "b"]},
        "unlabelled": {"preprocessing": {"channels": "BGR"}},
    }
    (config := tmp_path_factory.mktemp("config") / "c.yaml").write_text(
        json.dumps({"models": settings})
    )
    with serving(folder, "--config", config, image_pixels=100_000) as server:
        yield server


def post(server, path, body, content_type=None, accept=None, method="POST"):
    headers = {k: v for k, v in {"Content-Type": content_type, "Accept": accept}.items() if v}
    status, headers, reply = server.request(method, path, body, headers)
    return status, json.loads(reply) if headers["content-type"] == "application/json" else reply


@pytest.mark.parametrize("name", images())
def test_the_top_five_are_the_real_servers(server, stock_folder, name):
    expected = json.loads((stock_folder / "replies.json").read_text())[name]
    # The real server ignores EXIF's orientation, so here it is reset from 6 to 1.
    tag = b"\x01\x12\0\3\0\0\0\1\0"
    data = (stock_folder / name).read_bytes().replace(tag + b"\6", tag + b"\1")
    status, best = post(server, "/predictions/stock", data)
    assert status == 200
    # OpenCV makes CMYK a level lighter than it is, which this model is sensitive to.
    tolerance = 0.1 if name == "cmyk.jpg" else 0.002
    assert [list(each.items()) for each in best] == [
        [("probability", pytest.approx(each["probability"], tolerance)), ("class", each["class"])]
        for each in expected
    ]


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("PUT", "/predictions/configured", (ORANGE,)),
        ("POST", "/predictions/configured", (ORANGE, "application/x-www-form-urlencoded")),
        ("POST", "/configured/predict", encode_multipart_formdata({"data": ("a.png", ORANGE)})),
        ("POST", "/models/configured/invoke", encode_multipart_formdata({"x": ORANGE, "y": "1"})),
        ("POST", "/predictions/configured", encode_multipart_formdata({"file": ORANGE})),
        ("POST", "/invocations?model_name=configured", (ORANGE, "application/x-image")),
    ],
    ids=range(6),
)
def test_each_way_to_send_an_image(server, method, path, body):
    for _ in range(2):  # the second takes the direct path
        _, best = post(server, path, *body, method=method)
        assert [each["class"] for each in best] == ["r", "g", "b"]
        assert best[0]["probability"] == pytest.approx(1 / (1 + np.exp(-1) + np.exp(-2)))


def test_without_labels_an_image_gets_all_its_scores(server):
    path = "/invocations?model_name=unlabelled"
    assert post(server, path, ORANGE) == (200, [1, 2, 3])
    lines = post(server, path, ORANGE, accept="application/jsonlines")
    assert lines == (200, b'{"prediction":[1.0,2.0,3.0]}\n')
    assert post(server, path, ORANGE, accept="text/csv") == (200, b"1.0,2.0,3.0\n")


def test_the_built_in_detectors_reply(server):
    path = "/invocations?model_name=ssd"
    assert post(server, path, ORANGE) == (200, {"prediction": [[1, 0.75, 0.25, 0.5, 0.75, 1]]})
    assert post(server, path, ORANGE, accept="application/json; annotation=1")[1] == {
        "image_size": [{"width": 40, "height": 20, "depth": 3}],
        "annotations": [
            {"class_id": 1, "score": 0.75, "left": 10, "top": 10, "width": 20, "height": 10}
        ],
        "categories": [{"class_id": 1, "name": "1"}],
    }


def test_boxes_are_placed_in_the_image_that_was_sent(server):
    # It is halved to 20 by 10, and the crop starts 5 from the left.
    assert post(server, "/predictions/gluoncv", ORANGE)[1] == [
        {"probability": 0.5, "class": "dog", "box": pytest.approx([12, 4, 16, 8])},
        {"probability": 0.25, "class": "cat", "box": pytest.approx([10, 0, 30, 20])},
    ]


@pytest.mark.parametrize(
    "body",
    [
        (json.dumps(X.tolist(), indent=1), "application/json; charset=utf-8"),
        (("\ufeff\n" + json.dumps({"x": X.tolist()})).encode(), None),
        (npy(X), "application/x-npy"),
        (npy(np.asfortranarray(X.astype(">f8"))), None),
        ("0,1,2,3\n4,5,6,7", "text/csv"),
        ('\ufeff0, 1,"2",3e0\r\n \r\n4,5,6,7.0\r\n'.encode(), "Text/CSV; label_size=0"),
        ("0,1,2,3,4,5,6,7", "text/csv"),
        ("0,1\r2,3\r4,5\r6,7\r", "text/csv"),
        encode_multipart_formdata({"data": json.dumps(X.tolist())}),
    ],
    ids=range(9),
)
def test_tensors_in(server, body):
    assert post(server, "/predictions/double", *body) == (200, (2 * X).tolist())


def test_tensors_out(server):
    def reply(accept):
        return post(server, "/predictions/double", npy(X), accept=accept)[1]

    assert reply("text/html, text/csv;q=0.9") == b"0.0,2.0,4.0,6.0\n8.0,10.0,12.0,14.0\n"
    assert reply("application/x-npy") == npy(np.float32(2 * X))
    assert reply("*/*") == (2 * X).tolist()


def test_several_inputs_and_outputs(server):
    big = 2**53 + 1
    expected = 200, {"s": [big + 2], "d": [big - 2]}
    assert post(server, "/predictions/pair", json.dumps({"b": [2], "a": [big]})) == expected
    form = encode_multipart_formdata({"b": "[2]", "a": ("a.csv", str(big), "text/csv")})
    assert post(server, "/predictions/pair", *form) == expected


@pytest.mark.parametrize(
    ("name", "request_", "status", "message"),
    [
        ("bare", (ORANGE,), 400, "Set `preprocessing`"),
        ("stock", (ORANGE[:60],), 400, "damaged"),
        ("stock", (b"GIF89a", "image/gif"), 400, "not a JPEG"),
        ("stock", (saved(photo(400, 251)),), 413, "400x251 pixels"),
        ("stock", encode_multipart_formdata([("data", ORANGE)] * 2), 400, "repeats a field"),
        ("stock", encode_multipart_formdata({"a": ORANGE, "b": "1"}), 400, "named 'data'"),
        ("stock", (b"--", "multipart/form-data"), 400, "form is damaged"),
        ("absent", (ORANGE,), 404, "absent"),
        ("double", (b"",), 400, "no data"),
        ("double", (b"<a/>", "text/xml"), 415, "application/x-npy"),
        ("double", ("[[1, 2], [3, 4]]",), 400, "expected [N, 2, 2]"),
        ("double", ("[[[1, 2], [3, 4]], [[1, 2, 3], [4]]]",), 400, "nested"),
        ("double", ("[" * 100 + "]" * 100,), 413, "deeper"),
        ("double", ('{"instances": []}',), 400, "one for each of ['x']"),
        ("double", ("a,b,c,d\n1,2,3,4", "text/csv"), 400, "no header"),
        ("double", ("1,2,3\n" * 4, "text/csv"), 400, "4 lines of 3 values"),
        ("double", ("1,2,3,1e99", "text/csv"), 400, "does not fit float32"),
        ("double", (npy(np.array([{}])),), 400, "NPY"),
        ("double", (npy(X).replace(b"(2, 2, 2), }     ", b"(999999, 2, 2), }"),), 400, "NPY"),
        ("pair", ("[1]",), 400, "each of ['a', 'b']"),
        ("pair", ('{"a": [1], "b": [1]}', None, "text/csv"), 406, "accept JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(server, name, request_, status, message):
    code, reply = post(server, f"/predictions/{name}", *request_)
    assert (code, reply["code"], list(reply)) == (status, status, ["code", "type", "message"])
    assert message in reply["message"]


def test_invocations_needs_a_name_unless_there_is_one_model(server, folder):
    assert post(server, "/invocations", npy(X))[0] == 400
    with serving(folder / "double.onnx") as alone:
        assert post(alone, "/invocations", npy(X)) == (200, (2 * X).tolist())
        assert alone.get("/ping") == (200, {"status": "Healthy"})


def test_a_model_that_did_not_load_is_neither_hidden_nor_stood_in_for(folder, tmp_path):
    (tmp_path / "double.onnx").write_bytes(whole := (folder / "double.onnx").read_bytes())
    (tmp_path / "half.onnx").write_bytes(whole[:40])
    with serving(tmp_path, ready=False) as server:
        wait_until(lambda: post(server, "/predictions/double", npy(X))[0] == 200)
        assert server.get("/ping") == (503, {"status": "Unhealthy"})
        assert post(server, "/invocations", npy(X))[0] == 400


@pytest.mark.skipif(
    "SAGEMAKER_PYTHON" not in os.environ, reason="SAGEMAKER_PYTHON names no Python with sagemaker 2"
)
def test_the_sagemaker_sdk(server):
    client = Path(__file__).with_name("sagemaker_client.py")
    subprocess.run([os.environ["SAGEMAKER_PYTHON"], client, server.url], input=ORANGE, check=True)
