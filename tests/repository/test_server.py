"""`symserve serve`, as a real process."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from symserve.runtime.cpus import usable_cpus
from tests.repository.files import adder, put, put_digits
from tests.support import DIGITS, assert_one_error, serving, symserve_command, tensor, wait_until

QUICK = {"SYMSERVE_WATCH_SECONDS": "0.01"}
CONTROLLED = {"key": "secret", "env": {"SYMSERVE_MODEL_CONTROL": "true"}}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def zeros(rows=1):
    return json.dumps({"inputs": [tensor("x", "FP32", [rows], [0] * rows)]}).encode()


def added(server, name):
    status, reply = server.infer(name, zeros())
    assert status == 200, reply
    return reply["outputs"][0]["data"][0]


def megabytes(server):
    return server.metric("process_resident_memory_bytes") / 1e6


def series(server):
    lines = server.request("GET", "/metrics")[2].decode().splitlines()
    return [line for line in lines if not line.startswith("#")]


@contextmanager
def traffic(server, name, clients=3):
    """Yields the set of (version, answer) so far. Any request that fails, fails the test."""
    seen, stop = set(), threading.Event()

    def client():
        with server.connect() as connection:
            while not stop.wait(0.001):
                connection.request("POST", f"/v2/models/{name}/infer", zeros(), server.headers)
                reply = json.load(connection.getresponse())
                assert "outputs" in reply, reply
                seen.add((reply["model_version"], reply["outputs"][0]["data"][0]))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield seen
        finally:
            stop.set()
            for each in running:
                each.result()


def test_a_hundred_swaps_lose_no_request(root):
    put(root / "a/1/model.onnx", 100)
    with serving(root, "--threads", 1, env=QUICK) as server, traffic(server, "a") as seen:
        for swap in range(1, 101):  # mostly over the old file, and now and then as a new version
            version = swap // 10 + 1
            put(root / f"a/{version}/model.onnx", 100 * version + swap % 10)
            wait_until(lambda: (str(version), 100 * version + swap % 10) in seen)  # noqa: B023
    assert all(int(version) == answer // 100 for version, answer in seen)


@on_linux
def test_memory_and_series_level_off_over_fifty_loads(root):
    put(root / "small.onnx", 1)
    put(root / "large.onnx", adder(2, size=5_000_000))
    with serving(root, "--threads", 1, **CONTROLLED) as server:

        def cycle():
            assert server.request("POST", "/v2/repository/models/large/load")[0] == 200
            assert added(server, "large") == 2
            loaded = megabytes(server)
            assert server.request("POST", "/v2/repository/models/large/unload")[0] == 200
            return loaded

        for _ in range(5):
            loaded = cycle()
        wait_until(lambda: megabytes(server) < loaded - 15)
        memory, count = megabytes(server), len(series(server))
        for _ in range(45):
            cycle()
        wait_until(lambda: megabytes(server) < memory + 10)
        assert len(series(server)) == count
        (root / "large.onnx").unlink()
        wait_until(lambda: not any("large" in line for line in series(server)))


def test_probes_answer_while_a_conversion_hangs_and_sigterm_ends_it(root, cache, tmp_path):
    put(root / "a.onnx", 1)
    put_digits(root / "b")
    marker = tmp_path / "converter.pid"
    stall = f"""import os, sys
if sys.argv[0].endswith("conversions.py"):
    open({str(marker)!r}, "w").write(str(os.getpid()))
    sum(range(10**11))  # holds the GIL
"""
    plugin = put(tmp_path / "stall.py", stall.encode())
    with serving(root, "--plugin", plugin, ready=False) as server:
        wait_until(lambda: marker.exists() and marker.read_text())
        assert server.get("/v2/health/live")[0] == 200
        assert server.request("GET", "/ping")[0] == 503
        status, _, body = server.request("GET", "/v2/health/ready")
        assert (status, b"'b': loading" in body) == (503, True)
        assert (added(server, "a"), server.infer("b", zeros())[0]) == (1, 503)
    with pytest.raises(ProcessLookupError):
        os.kill(int(marker.read_text()), 0)


def test_half_a_file_fails_readiness_with_the_reason_and_no_path(root, cache):
    put(root / "a.onnx", adder(1).SerializeToString()[:50])
    put(root / "b/1/b.mar", b"PK\3\4")
    with serving(root, "--log-format", "json", ready=False) as server:
        wait_until(lambda: server.log.count("did not load") == 2)
        status, _, ready = server.request("GET", "/v2/health/ready")
        assert status == 503
        for body in (ready, server.request("POST", "/v2/repository/index")[2]):
            assert b"a.onnx is not a complete ONNX file" in body
            assert b"b/1/b.mar: not a complete zip" in body
            assert root.parent.name.encode() not in body
    records = list(map(json.loads, server.lines))
    assert all(record.keys() == {"time", "level", "logger", "message"} for record in records)
    assert any(r["level"] == "ERROR" and str(root / "a.onnx") in r["message"] for r in records)


@on_linux
@pytest.mark.parametrize("cores", [1, 2])
def test_threads_follow_the_affinity_and_rest_when_idle(root, cores):
    for name in "abcde":
        put(root / f"{name}.onnx", 1)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        threads = usable_cpus()
        with serving(root) as server:
            assert [added(server, name) for name in "abcde"] == [1] * 5
            wait_until(lambda: server.log.count(f"threads {threads},") == 5)
            # For each model its pool, its queue's thread and its monitor's; and a few for loading.
            running = list(Path(f"/proc/{server.process.pid}/task").iterdir())
            assert len(running) <= 5 * (cores + 1) + 8

            def rests():
                before = server.metric("process_cpu_seconds_total")
                time.sleep(0.3)
                return server.metric("process_cpu_seconds_total") - before < 0.05

            wait_until(rests)
    finally:
        os.sched_setaffinity(0, allowed)
    assert "affinity" not in server.log


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_start_up_names_the_device_and_prints_a_curl_line_that_works(root, cache):
    folder = put_digits(root / "it's $(a) name")
    with serving(folder, "--output", "fc", key="secret") as server:
        wait_until(lambda: "\ncurl " in server.log)
        assert re.search(r"name: version 1, (cpu|cuda:0) \(chosen by auto, as ", server.log)
        line = re.search("^curl .*", server.log, re.MULTILINE)[0]
        variables = os.environ | {"API_KEY": "secret", "no_proxy": "*"}
        reply = subprocess.run(line, shell=True, env=variables, capture_output=True).stdout
        assert json.loads(reply)["outputs"][0]["name"] == "fc_output"


def test_takes_its_paths_and_settings_from_a_file(root):
    put(root / "a.onnx", 1)
    put(root / "line\nbreak.onnx", 2)
    file = put(root.parent / "symserve.yaml", b"paths: models\nmodels: {a: {threads: 3}}")
    with serving("--config", file, "--no-monitor", "--no-accelerate", "--no-watch") as server:
        wait_until(lambda: "line\\nbreak: version 1" in server.log)
        assert re.search("^a: .* threads 3", server.log, re.MULTILINE)
        assert (added(server, "a"), added(server, "line%0Abreak")) == (1, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing: No such file"),
        (["models/a.onnx", "--static"], "is ONNX already"),
        (["models/a.onnx", "models/b/a.onnx"], "would be served under the same name"),
        ([DIGITS, "--config", "typo.yaml"], "no model 'digts' to configure; did you mean 'digits'"),
        ([DIGITS, "--monitor-interval", 0], "interval must be at least 1"),
        ([DIGITS, "--device", "cuda:99"], "cannot use cuda:99"),
    ],
)
def test_mistakes_stop_it_at_the_start(arguments, message, root):
    put(root / "a.onnx", 1)
    put(root / "b/a.onnx", 1)
    put(root.parent / "typo.yaml", b"models: {digts: {threads: 1}}")
    assert_one_error(symserve_command("serve", "--port", 0, *arguments, cwd=root.parent), message)
