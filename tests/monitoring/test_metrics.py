"""The monitor's metrics, from a real server."""

import math
import re

import onnx
import pytest

from tests.monitoring.conftest import AWKWARD
from tests.support import serving, tensor, wait_until

PLUGIN = '''
import symserve

@symserve.statistic
def spread(array):
    """The range of the values."""
    return array.max() - array.min()
'''


def infer(server, *values):
    status, reply = server.infer("log", {"inputs": [tensor("x", "FP32", [1, 2], values)]})
    assert status == 200
    return reply["outputs"][0]["data"]


@pytest.fixture
def path(logarithm, tmp_path):
    onnx.save(logarithm, tmp_path / "log.onnx")
    return tmp_path / "log.onnx"


def test_by_default_a_nan_is_traced_and_the_answer_is_unchanged(path):
    with serving(path) as server:
        assert infer(server, 0.5, 0.5) == [0, 0]
        assert infer(server, 0.5, -1) == [0, "NaN"]
        wait_until(lambda: server.metric("symserve_tensor_nonfinite_total", tensor=AWKWARD) == 1)
        assert server.metric("symserve_first_nonfinite_timestamp_seconds", tensor=AWKWARD)
        assert server.metric("symserve_tensor_nonfinite_total", tensor="a") == 0
        assert server.metric("symserve_nonfinite_batches_total", model="log") == 1


def test_interval_pattern_and_a_registered_statistic(path, tmp_path):
    (plugin := tmp_path / "spread.py").write_text(PLUGIN)
    flags = "--monitor-interval", 2, "--monitor-pattern", "a"
    with serving(path, *flags, env={"SYMSERVE_PLUGINS": str(plugin)}) as server:
        for values in ((1, 1), (1, 1), (3, 4), (1, 1)):
            infer(server, *values)
        wait_until(lambda: server.metric("symserve_monitor_samples_total") == 2)
        expected = {"rms": math.sqrt(50), "mean_abs": 7, "min": 6, "max": 8, "spread": 2}
        found = {name: server.metric(f"symserve_tensor_{name}", tensor="a") for name in expected}
        assert found == pytest.approx(expected)
        assert b"<script" not in server.request("GET", "/metrics")[2]


def test_only_a_scrape_with_a_key_gets_statistics_of_values(digits, held_out, tmp_path):
    (plugin := tmp_path / "spread.py").write_text(PLUGIN)

    def scraped(key):
        status, _, text = server.request("GET", "/metrics", None, {"Authorization": key})
        assert status == 200
        return set(re.findall(r"(?m)^symserve_tensor_(\w+)", text.decode()))

    with serving(digits, key="right", env={"SYMSERVE_PLUGINS": str(plugin)}) as server:
        images = tensor("data", "FP32", held_out.shape, held_out.tolist())
        assert server.infer("digits", {"inputs": [images]})[0] == 200
        wait_until(lambda: scraped(""))
        for_alerts = {"drift", "nonfinite_total"}
        values = {"rms", "mean", "mean_abs", "min", "max", "zero_ratio", "spread"}
        assert scraped("Bearer right") == for_alerts | values
        assert scraped("") == scraped("Bearer wrong") == for_alerts


def test_monitoring_can_be_turned_off(path):
    with serving(path, "--no-monitor") as server:
        assert infer(server, 0.5, -1) == [0, "NaN"]
        assert server.metric("symserve_nonfinite_batches_total") == 0
        assert server.get("/status?model=log&version=1")[1]["details"]["monitor"] is None
