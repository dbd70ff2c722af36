"""Small models and a real server, for tests."""

import http.client
import json
import re
import subprocess
import sys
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


class Server:
    def __init__(self, process):
        self.process = process
        banner = process.stdout.readline()
        assert banner.startswith("Serving on"), banner + process.stdout.read()
        self.port = int(re.search(r"127\.0\.0\.1:(\d+)", banner)[1])

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def request(self, method, path, body=None, headers=None):
        with self.connect() as connection:
            connection.request(method, path, body, headers or {})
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
def serving(*arguments, constants=()):
    """`constants` are assignments such as "serving.server.KEEP_ALIVE_SECONDS = 1"."""
    lines = ["import symserve.cli, symserve.serving.server", *(f"symserve.{c}" for c in constants)]
    script = "; ".join([*lines, "symserve.cli.main()"])
    command = [sys.executable, "-c", script, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield Server(process)
            process.terminate()
            log = process.communicate(timeout=60)[0]
            assert "Traceback" not in log, log
            assert process.returncode == 0
        finally:
            process.kill()


def tensor(name, datatype, shape, data):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}
