"""A real Prometheus scrapes a real server, with the rules and the dashboard in configs/."""

import http.client
import json
import math
import re
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlencode

import onnx
import pytest

from tests.monitoring.conftest import AWKWARD
from tests.support import ROOT, serving, tensor, wait_until

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="needs prometheus and promtool",
)

RULES = ROOT / "configs/prometheus-rules.yaml"
DASHBOARD = json.loads((ROOT / "configs/grafana-dashboard.json").read_text())


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


@contextmanager
def prometheus(folder, target):
    """Gives a function from a query to its series. Alerts fire without their waiting time."""
    (folder / "rules.yaml").write_text(re.sub(r" +for: \w+\n", "", RULES.read_text()))
    settings = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "200ms"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "symserve", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def query(text):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("GET", f"/api/v1/query?{urlencode({'query': text})}")
            return json.load(connection.getresponse())["data"]["result"]

    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command.append(f"--web.listen-address=127.0.0.1:{port}")
    with (
        (log := folder / "log").open("w") as output,
        subprocess.Popen(command, cwd=folder, stderr=output) as process,
    ):
        try:
            wait_until(lambda: "Server is ready" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield query
        finally:
            process.kill()


def test_alerts_and_dashboard(digits, held_out, logarithm, tmp_path):
    (models := tmp_path / "models").mkdir()
    shutil.copy(digits, models)
    onnx.save(logarithm, models / "log.onnx")
    with (
        serving(models, "--monitor-interval", 1) as server,
        prometheus(tmp_path, f"127.0.0.1:{server.port}") as query,
    ):

        def send(images):
            request = {"inputs": [tensor("data", "FP32", images.shape, images.tolist())]}
            assert server.infer("digits", request)[0] == 200

        def firing():
            found = (series["metric"] for series in query('ALERTS{alertstate="firing"}'))
            return {(each["alertname"], each["model"], each.get("tensor")) for each in found}

        send(held_out)
        wait_until(lambda: query("symserve_tensor_drift"))
        assert server.infer("log", {"inputs": [tensor("x", "FP32", [1, 2], [1, -1])]})[0] == 200
        # The rules have now been evaluated with the ordinary traffic's score in sight.
        wait_until(firing)
        assert firing() == {("SymserveNonFinite", "log", AWKWARD)}

        send(held_out + 4)
        wait_until(lambda: ("SymserveDrift", "digits", None) in firing())
        (models / "broken.onnx").write_bytes(digits.read_bytes()[:1000])
        wait_until(lambda: ("SymserveLoadFailed", "broken", None) in firing())

        for panel in DASHBOARD["panels"]:
            for target in panel["targets"]:
                text = re.sub(r"\$\w+", ".+", target["expr"].replace("$__rate_interval", "5m"))
                values = [float(series["value"][1]) for series in query(text)]
                assert any(map(math.isfinite, values)), text
        for variable in DASHBOARD["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert query(series.replace("$job", ".+"))[0]["metric"][label]
        for name in set(re.findall(r"symserve_\w+", RULES.read_text())):
            assert query(name), name
        promtool("check", "metrics", input=server.request("GET", "/metrics")[2])


def test_the_rules_over_time():
    promtool("check", "rules", RULES)
    promtool("test", "rules", Path(__file__).with_name("alerts.yaml"))
