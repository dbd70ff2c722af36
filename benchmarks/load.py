"""Start a server on one core, check its answers, and load it from another."""

import gzip
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

SERVER_CORE, CLIENT_CORE = sorted(os.sched_getaffinity(0))[:2]
ON_SERVER_CORE = "taskset", "-c", SERVER_CORE
START_SECONDS = 60
#: In a URL or a header, `rate` makes this count up from 0000.
COUNTER = "NNNN"

_COUNTING = """function init()
    local before, after = wrk.format():match("^(.-){counter}(.*)$")
    local n = 0
    request = function()
        n = (n + 1) % {cycle}
        return before .. string.format("%04d", n) .. after
    end
end"""


@contextmanager
def pinned(*cores):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def launched(command, host_flag, port_flag="--port", **environment):
    """Yields the process and its URL, once the port is open. The model may still be loading."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    with subprocess.Popen(
        list(map(str, [*ON_SERVER_CORE, *command, host_flag, host, port_flag, port])),
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:

        def connect():
            if process.poll() is not None:
                raise subprocess.CalledProcessError(process.returncode, command)
            socket.create_connection((host, port)).close()

        try:
            patiently(connect)
            yield process, f"http://{host}:{port}"
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # any workers that it left


@contextmanager
def started(command, host_flag, path, port_flag="--port", **environment):
    with launched(command, host_flag, port_flag, **environment) as (_, url):
        yield url + path


def megabytes(process, kind="VmRSS"):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{kind}:\s*(\d+)", status)[1]) * 1024 / 1e6


def patiently(action):
    """Tries again while a server starts."""
    began = time.monotonic()
    while True:
        try:
            return action()
        except OSError as error:
            waited = time.monotonic() - began
            if waited > START_SECONDS or getattr(error, "status", None) == 500:
                raise
            time.sleep(0.005 + waited / 100)


def fetch(url, body=None, headers=()):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url, body, dict(headers))
    with patiently(lambda: opener.open(request, timeout=START_SECONDS)) as reply:
        compressed = reply.headers["Content-Encoding"] == "gzip"
        return gzip.decompress(reply.read()) if compressed else reply.read()


def check(url, body, headers, expected):
    """Waits for the server to be ready, too."""
    reply = fetch(url, body, headers)
    if b"binary_data_size" in reply:
        values = np.frombuffer(reply[-expected.nbytes :], np.float32)
    else:
        values = json.loads(reply)["outputs"][0]["data"]
    np.testing.assert_allclose(values, expected.ravel(), atol=1e-4)


def rate(url, body, headers, connections, seconds, cycle=10_000):
    """Replies a second, when each connection sends its next request as soon as it may."""
    if not shutil.which("wrk"):
        raise SystemExit("this benchmark needs wrk (Debian: apt-get install wrk)")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "body").write_bytes(body)
        lines = [f'wrk.headers["{key}"] = "{value}"' for key, value in headers.items()]
        lines += ['wrk.method = "POST"', 'wrk.body = io.open("body", "rb"):read("*a")']
        if COUNTER in f"{url}{headers}":
            lines += ["function request() end", _COUNTING.format(counter=COUNTER, cycle=cycle)]
        Path(folder, "request.lua").write_text("\n".join(lines))
        command = f"taskset -c {CLIENT_CORE} wrk -t1 -c{connections} -d{seconds}s --timeout 10s"
        report = subprocess.check_output(
            [*command.split(), "-s", "request.lua", url], cwd=folder, text=True
        )
    if "Non-2xx" in report or "Socket errors" in report:
        raise ConnectionError(f"some requests to {url} failed:\n{report}")
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])
