"""The server's part of `interfaces`: each kind of request, many models, and a scrape."""

import gzip
import io
import json
import statistics
import sys
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import onnx
import prometheus_client

from benchmarks.load import COUNTER, check, fetch, rate, started
from benchmarks.models import milliseconds, on_cores, plain_session, timed
from benchmarks.networks import RANDOM, answer, build, cnn, mlp, request_for
from benchmarks.servers import INFER, MOSEC
from benchmarks.tables import figure, print_head, print_row
from symserve import convert
from tests.photos import photo, saved

MODELS = 100
JSON = {"Content-Type": "application/json"}


class Case(NamedTuple):
    title: str
    body: bytes
    headers: dict
    #: For SageMaker's route: reads its reply.
    read: object = None
    #: The earlier case to show it beside, if mosec's worker cannot take it.
    like: str = ""


def wide():
    return build("(float[N, 4] x) => (float[N, 100000] y) { y = MatMul(x, w) }", w=(4, 100_000)), (
        1,
        4,
    )


def serve(path):
    return started([sys.executable, "-m", "symserve", "serve", path], "--host", "")


def tensor_cases(x):
    flat = Case("JSON", *request_for(x, binary=False))
    nested = {"name": "x", "shape": x.shape, "datatype": "FP32", "data": x.tolist()}
    np.savetxt(csv := io.BytesIO(), x.reshape(len(x), -1), "%.17g", ",")
    np.save(npy := io.BytesIO(), x)

    def sagemaker(kind, body, media_type, read, like):
        headers = dict.fromkeys(["Content-Type", "Accept"], media_type)
        return Case(f"SageMaker {kind}", body, headers, read, like)

    return [
        flat,
        Case("binary", *request_for(x, binary=True)),
        Case("nested JSON", json.dumps({"inputs": [nested]}).encode(), JSON),
        Case("gzip", gzip.compress(flat.body), JSON | {"Content-Encoding": "gzip"}, like="JSON"),
        sagemaker("JSON", json.dumps(x.tolist()).encode(), "application/json", json.load, "JSON"),
        sagemaker("CSV", csv.getvalue(), "text/csv", partial(np.loadtxt, delimiter=","), "JSON"),
        sagemaker("NPY", npy.getvalue(), "application/x-npy", np.load, "binary"),
    ]


def each_request(url, body, headers, connections=1, **options):
    return 1000 / rate(url, body, headers, connections, 1, **options)


def show(title, ours, beside, theirs):
    print_row(title, figure(ours), beside, figure(theirs), f"{theirs / ours:.2f}x")


def tensors(file, title, network, rows, kinds=slice(None)):
    model, shape = network()
    onnx.save(model, file)
    x = RANDOM.normal(size=(rows, *shape[1:])).astype(np.float32)
    expected, times = answer(model, x), {}
    cases = tensor_cases(x)[kinds]
    with serve(file) as root, MOSEC.start(MOSEC.install(), file, 1) as mosec:
        for url in (root + INFER, mosec):
            check(url, cases[0].body, cases[0].headers, expected)
        each_request(root + INFER, cases[0].body, cases[0].headers)  # the monitor starts here
        for kind, body, headers, read, like in cases:
            urls = [root + ("/invocations" if read else INFER), *([] if like else [mosec])]
            for url in urls:
                if read:
                    values = np.ravel(read(io.BytesIO(fetch(url, body, headers))))
                    np.testing.assert_allclose(values, expected.ravel(), atol=1e-4)
                else:
                    check(url, body, headers, expected)
            times[kind], *theirs = (each_request(url, body, headers) for url in urls)
            beside = (f"its own {like}", times[like]) if like else ("mosec", *theirs)
            show(f"{title}, {kind}", times[kind], *beside)


def images(file):
    onnx.save(cnn()[0], file)
    session = plain_session(file, 1)
    onnx.save(convert(file, preprocessing={"scale": 1 / 255}), file)

    def floor(data):
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
        x = cv2.resize(pixels, (224, 224)).transpose(2, 0, 1)[None] / np.float32(255)
        return session.run(None, {"x": x})[0]

    with serve(file) as root:
        for kind, width, height in (("JPEG", 640, 480), ("JPEG", 4000, 3000), ("PNG", 640, 480)):
            data = saved(photo(width, height), kind)
            request = f"{root}/predictions/model", data, {"Content-Type": f"image/{kind.lower()}"}
            np.testing.assert_allclose(json.loads(fetch(*request)), floor(data)[0], atol=1e-2)
            with on_cores(1):
                (least,) = milliseconds([partial(timed, partial(floor, data))], 3)
            title = f"CNN, a {width}x{height} {kind}"
            show(title, each_request(*request), "OpenCV and onnxruntime, no HTTP", least)


def requests(folder, _):
    print_head("One request at a time", "ms", "Beside", "ms", "Ratio")
    file = folder / "model.onnx"
    tensors(file, "MLP", mlp, 1)
    tensors(file, "MLP, 2,000 rows", mlp, 2000)
    tensors(file, "CNN", cnn, 1)
    tensors(file, "A reply of 100,000 numbers", wide, 1, slice(2))
    images(file)


def many_models(folder, rounds):
    models = [mlp()[0] for _ in range(MODELS)]
    for number, model in enumerate(models):
        onnx.save(model, folder / f"m{number:04}.onnx")
    x = RANDOM.normal(size=(1, 64)).astype(np.float32)
    request = request_for(x, binary=False)
    print_head(f"{MODELS} MLPs in one server", "ms", "Beside", "ms", "Ratio")
    with serve(folder) as root:
        url = f"{root}/v2/models/m{COUNTER}/infer"
        for number, model in enumerate(models):
            check(url.replace(COUNTER, f"{number:04}"), *request, answer(model, x))
        runs = [
            [each_request(url, *request, 32, cycle=cycle) for cycle in (MODELS, 1)]
            for _ in range(rounds)
        ]
        spread, one = map(statistics.median, zip(*runs, strict=True))
        show("A request to each in turn, 32 connections", spread, "all to one model", one)

        scrape = partial(fetch, f"{root}/metrics")
        series = sum(not line.startswith(b"#") for line in scrape().splitlines())
        registry = prometheus_client.CollectorRegistry()
        gauge = prometheus_client.Gauge("plain", "", ["model", "le"], registry=registry)
        for number in range(series):
            gauge.labels(*divmod(number, MODELS)).set(number)
        plain = partial(prometheus_client.generate_latest, registry)
        ours, theirs = milliseconds([partial(timed, each) for each in (scrape, plain)], rounds)
        show(f"A scrape of {series:,} series", ours, "prometheus_client, as many gauges", theirs)
