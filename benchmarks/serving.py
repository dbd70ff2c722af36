"""Requests a second beside mosec: servers on one core, wrk on another, answers checked first."""

import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from benchmarks.peers import peer_python

SECONDS, ROUNDS = 3, 3
SERVER_CORE, CLIENT_CORE = sorted(os.sched_getaffinity(0))[:2]
RANDOM = np.random.default_rng(0)
#: Model, binary or not, and connections.
WORK = [
    ("MLP", False, 32),
    ("MLP", True, 32),
    ("MLP", False, 1),
    ("CNN", False, 32),
    ("CNN", True, 32),
]


def build(text, **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> model {text}')
    for name, shape in shapes.items():
        weight = RANDOM.normal(0, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def mlp():
    text = (
        "(float[N, 64] x) => (float[N, 10] y) { a = Gemm(x, w, b) r = Relu(a) y = Gemm(r, v, c) }"
    )
    return build(text, w=(64, 128), b=128, v=(128, 10), c=10), (1, 64)


def cnn():
    conv = "Conv<strides = [2, 2], pads = [1, 1, 1, 1]>"
    layers = " ".join(
        f"c{i} = {conv}({x}, w{i}) r{i} = Relu(c{i})" for i, x in enumerate(["x", "r0", "r1"])
    )
    head = "p = GlobalAveragePool(r2) f = Flatten(p) y = MatMul(f, v)"
    text = f"(float[N, 3, 224, 224] x) => (float[N, 10] y) {{ {layers} {head} }}"
    weights = {"w0": (16, 3, 3, 3), "w1": (32, 16, 3, 3), "w2": (64, 32, 3, 3), "v": (64, 10)}
    return build(text, **weights), (1, 3, 224, 224)


def request_for(x, binary):
    tensor = {"name": "x", "shape": x.shape, "datatype": "FP32"}
    if not binary:
        body = json.dumps({"inputs": [tensor | {"data": x.ravel().tolist()}]}).encode()
        return body, {"Content-Type": "application/json"}
    tensor["parameters"] = {"binary_data_size": x.nbytes}
    head = json.dumps({"parameters": {"binary_data_output": True}, "inputs": [tensor]}).encode()
    return head + x.tobytes(), {"Inference-Header-Content-Length": str(len(head))}


def check(url, body, headers, expected):
    """Waits for the server to start, too."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for attempts_left in reversed(range(100)):
        try:
            reply = opener.open(urllib.request.Request(url, body, headers), timeout=10).read()
            break
        except OSError:
            if not attempts_left:
                raise
            time.sleep(0.2)
    if b"binary_data_size" in reply:
        values = np.frombuffer(reply[-expected.nbytes :], np.float32)
    else:
        values = json.loads(reply)["outputs"][0]["data"]
    np.testing.assert_allclose(values, expected.ravel(), atol=1e-4)


@contextmanager
def started(command, host_flag, path, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pinned = ["taskset", "-c", SERVER_CORE, *command, host_flag, "127.0.0.1", "--port", port]
    with subprocess.Popen(
        list(map(str, pinned)), env=os.environ | environment, stdout=subprocess.DEVNULL
    ) as process:
        try:
            yield f"http://127.0.0.1:{port}{path}"
        finally:
            process.terminate()


def rate(url, script, connections):
    command = [
        "taskset",
        "-c",
        CLIENT_CORE,
        "wrk",
        "-t1",
        f"-c{connections}",
        f"-d{SECONDS}s",
        "--timeout",
        "10s",
        "-s",
        script,
        url,
    ]
    report = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout
    if "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(f"some requests to {url} failed:\n{report}")
    time.sleep(1)  # lets a server finish the requests that wrk abandoned
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])


def compare(folder, mosec, name, binary, connections):
    model, shape = {"MLP": mlp, "CNN": cnn}[name]()
    onnx.save(model, file := folder / "model.onnx")
    x = RANDOM.normal(size=shape).astype(np.float32)
    body, headers = request_for(x, binary)
    (folder / "body").write_bytes(body)
    lines = [f'wrk.headers["{key}"] = "{value}"' for key, value in headers.items()]
    lines += ['wrk.method = "POST"', f'wrk.body = io.open([[{folder / "body"}]], "rb"):read("*a")']
    (script := folder / "request.lua").write_text("\n".join(lines))

    ours = [sys.executable, "-m", "symserve", "serve", file]
    theirs = [mosec, Path(__file__).with_name("mosec_server.py"), "--log-level", "error"]
    with ExitStack() as servers:
        urls = [servers.enter_context(started(ours, "--host", "/v2/models/model/infer"))] + [
            servers.enter_context(
                started(theirs, "--address", "/inference", MODEL=str(file), BATCH=batch)
            )
            for batch in ("1", "16")
        ]
        (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
        for url in urls:
            check(url, body, headers, expected)
        rounds = [[rate(url, script, connections) for url in urls] for _ in range(ROUNDS)]
    symserve, *settings = map(statistics.median, zip(*rounds, strict=True))
    return symserve, max(settings)


def main():
    if not shutil.which("wrk"):
        raise SystemExit("the serving benchmark needs wrk (Debian: apt-get install wrk)")
    mosec = peer_python(
        "mosec", "mosec==0.9.8", f"onnxruntime=={onnxruntime.__version__}", "orjson"
    )
    print("| Work | Connections | Symserve | mosec | Ratio |\n| --- | --- | --- | --- | --- |")
    for name, binary, connections in WORK:
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = compare(Path(folder), mosec, name, binary, connections)
        work = f"{name}, {'binary' if binary else 'JSON'}"
        print(
            f"| {work} | {connections} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f}x |",
            flush=True,
        )
