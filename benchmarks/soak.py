"""Ten minutes of steady requests to four models, one of which is replaced every six seconds.

`python -m benchmarks.soak [SECONDS]` runs it for another time. Every answer is checked.
"""

import http.client
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import onnx

from benchmarks.load import check, fetch, started
from benchmarks.networks import RANDOM, answer, build, cnn, mlp, request_for
from benchmarks.tables import print_head, print_row

SWAP_SECONDS, READINGS = 6, 10
#: Requests a second.
RATES = {"mlp": 50, "cnn": 5, "swapped": 20, "digits": 25}
DIGITS = Path(__file__).parents[1] / "examples/digits"


def wide():
    """20 MB of weights, new ones each time."""
    model = build("(float[N, 1000] x) => (float[N, 5000] y) { y = MatMul(x, w) }", w=(1000, 5000))
    return model, (1, 1000)


def lay_out(folder):
    """By model, its requests, each with the answers that count as right."""
    cases = {}
    for name, make, sizes in (
        ("mlp", mlp, range(1, 40)),
        ("cnn", cnn, [1]),
        ("swapped", wide, [1]),
    ):
        model, shape = make()
        onnx.save(model, folder / f"{name}.onnx")
        inputs = [RANDOM.normal(size=(rows, *shape[1:])).astype(np.float32) for rows in sizes]
        cases[name] = [(request_for(x, name != "mlp"), [answer(model, x)], x) for x in inputs]
    shutil.copytree(DIGITS, folder / "digits")
    with np.load(DIGITS / "expected.npz") as recorded:
        body, headers = request_for(x := recorded["in:data"], binary=False)
        cases["digits"] = [((body.replace(b'"x"', b'"data"'), headers), [recorded["out:0"]], x)]
    return cases


def send(address, name, cases, until):
    outcomes, began = Counter(), time.monotonic()
    with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        for number in count():
            time.sleep(max(0, began + number / RATES[name] - time.monotonic()))
            if time.monotonic() > until:
                break
            request, answers, _ = cases[number % len(cases)]
            connection.request("POST", f"/v2/models/{name}/infer", *request)
            reply = (response := connection.getresponse()).read()
            if response.status != 200:
                outcomes["failed"] += 1
                continue
            if head := response.getheader("Inference-Header-Content-Length"):
                values = np.frombuffer(reply[int(head) :], np.float32)
            else:
                values = json.loads(reply)["outputs"][0]["data"]
            right = any(np.allclose(values, each.ravel(), atol=1e-3) for each in answers[-2:])
            outcomes["right" if right else "wrong"] += 1
    return outcomes


def swap(file, case, until):
    _, answers, x = case
    while time.monotonic() + SWAP_SECONDS < until:
        due = time.monotonic() + SWAP_SECONDS
        answers.append(answer(model := wide()[0], x))
        onnx.save(model, file)  # in place, so the server may see it half written
        time.sleep(max(0, due - time.monotonic()))


def reading(url):
    lines = fetch(f"{url}/metrics").decode().splitlines()
    series = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    loads = series['symserve_model_loads_total{model="swapped",result="success"}']
    memory, files = series["process_resident_memory_bytes"], series["process_open_fds"]
    return float(loads) - 1, float(memory) / 1e6, len(series), float(files)


def main(seconds=600):
    with tempfile.TemporaryDirectory() as folder:
        cases = lay_out(Path(folder))
        command = [sys.executable, "-m", "symserve", "serve", folder]
        with started(command, "--host", "", SYMSERVE_LOG_LEVEL="warning") as url:
            for name, ((request, answers, _), *_) in cases.items():
                check(f"{url}/v2/models/{name}/infer", *request, answers[0])
            address, until = urlsplit(url).netloc, time.monotonic() + seconds
            with ThreadPoolExecutor(len(cases) + 1) as pool:
                clients = [pool.submit(send, address, *item, until) for item in cases.items()]
                swaps = pool.submit(swap, Path(folder, "swapped.onnx"), *cases["swapped"], until)
                print_head("Second", "Swaps", "RSS, MB", "Series", "Open files")
                for step in range(1, READINGS + 1):
                    time.sleep(seconds / READINGS)
                    cells = (step * seconds / READINGS, *reading(url))
                    print_row(*map(round, cells))
            swaps.result()
    outcomes = sum((client.result() for client in clients), Counter())
    print("\n" + ", ".join(f"{outcomes[kind]:,} {kind}" for kind in ("right", "wrong", "failed")))
    if outcomes.keys() != {"right"}:
        raise SystemExit("requests were lost")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
