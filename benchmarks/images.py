"""JPEG to labels, beside Multi Model Server with MXNet. Both are given the same archive.

The servers are on one core and wrk on another, and their answers are checked first. The peer has
its logs off and one worker, and counts with the faster of MXNet's two engines.
"""

import json
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx

import symserve
from benchmarks import multi_model_server
from benchmarks.load import ON_SERVER_CORE, fetch, rate, started
from benchmarks.models import stage
from benchmarks.tables import figure, print_head, print_row
from tests.photos import photo, saved

MODELS = {"ResNet-50": "gluon_resnet50_v1", "MobileNetV2": "gluon_mobilenetv2"}
CONNECTIONS = (1, 8)
SECONDS, ROUNDS = 4, 3
#: The usual size in ImageNet.
WIDTH, HEIGHT = 500, 375
JPEG = {"Content-Type": "image/jpeg"}


def jpeg(seed):
    return saved(photo(WIDTH, HEIGHT, seed), "JPEG")


def normalise_within(symbol):
    """The stock handler feeds pixels from 0 to 255, so the graph must scale them itself."""
    graph = json.loads(symbol.read_text())
    nodes = graph["nodes"]
    assert nodes[0]["name"] == "data"
    for edge in [*graph["heads"], *(edge for node in nodes for edge in node["inputs"])]:
        edge[0] += 2
    nodes[1:1] = [
        {"op": op, "name": op, "attrs": {"scalar": scalar}, "inputs": [[index, 0, 0]]}
        for index, (op, scalar) in enumerate([("_minus_scalar", "115"), ("_div_scalar", "58")])
    ]
    graph["arg_nodes"] = [index for index, node in enumerate(nodes) if node["op"] == "null"]
    del graph["node_row_ptr"]
    symbol.write_text(json.dumps(graph))


def check(urls, image):
    """The URLs are ours in float32 and in int8, and then the peer's."""
    replies = [json.loads(fetch(url, image, JPEG)) for url in urls]
    exact, rounded, *peers = ({b["class"]: b["probability"] for b in best} for best in replies)
    for peer in peers:
        assert list(exact) == list(peer), (exact, peer)
        np.testing.assert_allclose([*exact.values()], [*peer.values()], rtol=1e-3)
    best = next(iter(exact))
    np.testing.assert_allclose(rounded.get(best, 0), exact[best], rtol=0.15)


def compare(case, folder, python):
    """By number of connections: replies a second in float32, in int8, and from the peer."""
    stage(case, folder)
    normalise_within(folder / "model-symbol.json")
    labels = [f"class {index}" for index in range(1000)]
    archive = multi_model_server.write_archive(python, folder, [0, 3, 224, 224], labels)
    (samples := folder / "samples").mkdir()
    for seed in range(1, 17):
        (samples / f"{seed}.jpg").write_bytes(jpeg(seed))
    onnx.save(symserve.convert(archive), folder / "float32.onnx")
    onnx.save(
        symserve.convert(archive, precision="int8", calibration=samples), folder / "int8.onnx"
    )
    image = jpeg(0)

    def turn(url, connections):
        result = rate(url, image, JPEG, connections, SECONDS)
        time.sleep(0.5)  # lets a server finish the requests that wrk abandoned
        return result

    with ExitStack() as stack:
        serve = [sys.executable, "-m", "symserve", "serve"]
        servers = [
            started([*serve, folder / f"{name}.onnx"], "--host", f"/predictions/{name}")
            for name in ("float32", "int8")
        ] + [
            multi_model_server.running(
                python, archive, *ON_SERVER_CORE, OMP_NUM_THREADS="1", MXNET_ENGINE_TYPE=engine
            )
            for engine in ("ThreadedEnginePerDevice", "NaiveEngine")
        ]
        urls = [stack.enter_context(server) for server in servers]
        check(urls, image)
        for url in urls:  # Java compiles as it goes
            turn(url, max(CONNECTIONS))
        results = {}
        for connections in CONNECTIONS:
            rounds = [[turn(url, connections) for url in urls] for _ in range(ROUNDS)]
            exact, rounded, *peers = map(statistics.median, zip(*rounds, strict=True))
            results[connections] = exact, rounded, max(peers)
    return results


def main():
    python, ratios = multi_model_server.install(), {}
    print_head("Model", "Connections", "Multi Model Server", "Symserve", "Ratio", "int8", "Ratio")
    for name, case in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            results = compare(case, Path(folder), python)
        for connections, (*ours, peer) in results.items():
            cells = [cell for each in ours for cell in (figure(each), f"{each / peer:.2f}x")]
            print_row(name, connections, figure(peer), *cells)
        *ours, peer = results[max(CONNECTIONS)]
        for precision, each in zip(("float32", "int8"), ours, strict=True):
            ratios[f"JPEG, {name}, {precision} (Multi Model Server)"] = each / peer
    return ratios
