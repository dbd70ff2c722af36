"""Small models and a real server, for tests."""

import http.client
import json
import os
import re
import ssl
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import onnx.parser
import pytest
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[1]
DIGITS = ROOT / "examples/digits"
SHARED_MODELS = ROOT.parent / "shared/conformance/models"
needs_shared = pytest.mark.skipif(not SHARED_MODELS.is_dir(), reason="needs ../shared")

#: Its time is proportional to the value of its input, about a microsecond a turn.
SLOW = """(int64[1] turns) => (float[1] y) {
    one = Constant<value = float[1] {1}>()
    y = Loop(turns, , one) <body = body (int64 i, bool go, float[1] x) => (bool more, float[1] z) {
        more = Identity(go)
        z = Sin(x)
    }>
}"""


def model(text, opset=21):
    """From ONNX's text form, without its header."""
    imports = f'["" : {opset}, "ai.onnx.ml" : 3]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> test {text}")


def count(model, op):
    return sum(node.op_type == op for node in model.graph.node)


def symserve_command(*arguments, cwd=None):
    command = [sys.executable, "-m", "symserve", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=120)


def assert_one_error(result, *fragments):
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    assert result.stderr.count("\n") == 1
    for fragment in fragments:
        assert fragment in result.stderr


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition was not met in time"
        time.sleep(0.01)


class Server:
    def __init__(self, process, key=None, certificate=None):
        self.process, self.headers = process, {"Authorization": f"Bearer {key}"} if key else {}
        self.tls = certificate and ssl.create_default_context(cafile=certificate)
        self.lines, self.finished = [], threading.Event()
        threading.Thread(target=self._read_output, daemon=True).start()
        wait_until(lambda: self._address() or self.finished.is_set())
        assert self._address(), self.log
        self.url, self.port = self._address()[1], int(self._address()[2])

    @property
    def log(self):
        """All that the server has printed so far."""
        return "".join(self.lines)

    def _address(self):
        return re.search(r"Serving on (https?://127\.0\.0\.1:(\d+))", self.log)

    def _read_output(self):
        for line in self.process.stdout:
            self.lines.append(line)
        self.finished.set()

    def wait_until_ready(self):
        def settled():
            assert self.process.poll() is None, self.log
            assert " did not load" not in self.log, self.log
            return self.request("GET", "/v2/health/ready")[0] == 200

        wait_until(settled, 120)

    def connect(self):
        kind = http.client.HTTPSConnection if self.tls else http.client.HTTPConnection
        options = {"context": self.tls} if self.tls else {}
        return closing(kind("127.0.0.1", self.port, timeout=60, **options))

    def request(self, method, path, body=None, headers=None):
        with self.connect() as connection:
            connection.request(method, path, body, self.headers | (headers or {}))
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def get(self, path):
        status, _, body = self.request("GET", path)
        return status, json.loads(body)

    def infer(self, name, request):
        body = request if isinstance(request, bytes) else json.dumps(request)
        status, headers, reply = self.request("POST", f"/v2/models/{name}/infer", body)
        assert headers["content-type"] == "application/json"
        return status, json.loads(reply, parse_constant=pytest.fail)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("GET", "/metrics")[2].decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextmanager
def serving(*arguments, constants=(), ready=True, key=None, certificate=None, env=None, **limits):
    """A real server, by default once it is ready.

    constants: assignments such as "runtime.batching.MAX_BATCH_ROWS = 1".
    certificate: a file with a TLS certificate for 127.0.0.1 and its key.
    """
    lines = ["import symserve.cli, symserve.serving.server", *(f"symserve.{c}" for c in constants)]
    script = "; ".join([*lines, "symserve.cli.main()"])
    command = [sys.executable, "-c", script, "serve", "--port", "0", *map(str, arguments)]
    settings = {"api_keys": key, "tls_cert": certificate}
    settings |= {f"limits_{name}": value for name, value in limits.items()}
    variables = {f"SYMSERVE_{name.upper()}": str(v) for name, v in settings.items() if v}
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | variables | (env or {}),
    ) as process:
        server = None
        try:
            server = Server(process, key, certificate)
            if ready:
                server.wait_until_ready()
            yield server
            process.terminate()
            assert server.finished.wait(60)
            assert "Traceback" not in server.log, server.log
            assert process.wait(60) == 0, server.log
        finally:
            process.kill()
            if server:
                server.finished.wait(10)


def tensor(name, datatype, shape, data):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}
