"""`symserve baseline`, and the score against what it records."""

import shutil

import numpy as np
import onnx
import pytest

import symserve
from symserve.metadata import Metadata
from symserve.monitor_settings import MonitorSettings
from symserve.runtime.monitoring.drift import MAX_SCORE, WINDOW_SAMPLES, Drift, baseline_of
from symserve.runtime.monitoring.sampler import Sampler
from symserve.runtime.monitoring.summary import Totals
from tests.support import DIGITS, ROOT, assert_one_error, model, symserve_command, wait_until


def scores(path, images, rows):
    session = symserve.Session(path, threads=1)
    sampler = Sampler("digits", session, MonitorSettings(interval=1), by_rows=True)
    batches = images.reshape(-1, rows, 1, 8, 8)
    for batch in batches:
        sampler.observe({"data": batch}, [], [])
    wait_until(lambda: sampler.findings.samples == len(batches))
    return sampler.findings.drift


def test_other_writers_are_ordinary_however_they_are_batched(digits, held_out):
    images = np.random.default_rng(0).permutation(held_out)[:60]
    singly, together = scores(digits, images, 1), scores(digits, images, 30)
    assert {"data", "relu1_output", "softmax_output"} <= singly.keys()
    assert max(singly.values()) < 1
    assert together == pytest.approx(singly, abs=1e-3)


@pytest.mark.parametrize("change", [lambda x: x + 2, lambda x: x / 2, lambda x: 16 - x])
def test_changed_inputs_drift(digits, held_out, change):
    assert scores(digits, change(held_out), 50)["data"] > 2


def test_a_change_that_only_the_layers_can_see(digits, held_out):
    on_their_side = scores(digits, held_out.transpose(0, 1, 3, 2).copy(), 50)
    assert on_their_side["data"] < 1 < on_their_side["relu2_output"]


def test_the_score_counts_standard_deviations_and_forgets():
    def sample(mean):
        return {"t": Totals.of(np.array([mean - 10.0, mean + 10.0])).statistics()}

    drift = Drift(baseline_of([sample(-1), sample(1)]))
    drift.add(sample(3), rows=31)
    assert drift.scores() == {}
    drift.add(sample(3), rows=1)
    assert drift.scores() == pytest.approx({"t": 3})
    for _ in range(WINDOW_SAMPLES):
        drift.add(sample(0), rows=1)
    assert drift.scores()["t"] < 0.1


def test_a_tensor_that_was_always_zero():
    zeros, ones = ({"t": Totals.of(np.full(2, value)).statistics()} for value in (0.0, 1.0))
    for sample, score in ((zeros, 0), (ones, MAX_SCORE)):
        drift = Drift(baseline_of([zeros] * 2))
        drift.add(sample, rows=32)
        assert drift.scores() == {"t": score}


def test_the_baseline_changes_nothing_else_in_the_file(tmp_path):
    dense = model("(float[N, 2] x) => (float[N, 999] y) { y = MatMul(x, w) }")
    dense.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((2, 999), "f4"), "w"))
    onnx.helper.set_model_props(dense, {"author": "kept"})
    onnx.save(dense, path := tmp_path / "dense.onnx", save_as_external_data=True)
    path.chmod(0o640)
    before = onnx.load(path)
    for high in (3, 5):
        np.save(tmp_path / "x.npy", np.tile([[1, 1], [high, high]], (8, 1)))
        assert symserve_command("baseline", path, "--inputs", tmp_path / "x.npy").returncode == 0
    after = onnx.load(path)
    assert (after.graph, path.stat().st_mode & 0o777) == (before.graph, 0o640)
    assert [each.key for each in after.metadata_props] == ["author", "symserve"]
    assert symserve.Session(path).metadata.baseline["y"]["mean"] == pytest.approx((6, 4))


@pytest.mark.parametrize(
    ("samples", "cause"),
    [(np.ones((3, 2)), "needs 16"), (np.ones((20, 3)), "shape"), (-np.ones((20, 2)), "NaN")],
)
def test_unfit_samples_leave_the_file_alone(samples, cause, logarithm, tmp_path):
    onnx.save(logarithm, path := tmp_path / "log.onnx")
    before = shutil.copy(path, tmp_path / "before")
    np.save(tmp_path / "x.npy", samples)
    assert_one_error(symserve_command("baseline", path, "--inputs", tmp_path / "x.npy"), cause)
    assert path.read_bytes() == before.read_bytes()


def test_a_model_with_a_custom_operator(tmp_path):
    example, path = ROOT / "examples/kernel", tmp_path / "unit.onnx"
    plugin = "--plugin", example / "plugin.py"
    np.save(tmp_path / "x.npy", np.arange(1, 65).reshape(16, 4))
    converted = symserve_command("convert", example, "-o", path, "--shape", "data=N,4", *plugin)
    result = symserve_command("baseline", path, "--inputs", tmp_path / "x.npy", *plugin)
    assert converted.stderr + result.stderr == ""
    recorded = Metadata.read({each.key: each.value for each in onnx.load(path).metadata_props})
    assert recorded.baseline["unit_output"]["mean_square"] == pytest.approx((1 / 4, 0), abs=1e-6)


def test_a_checkpoint_has_no_place_for_a_baseline():
    result = symserve_command("baseline", DIGITS, "--inputs", DIGITS / "samples.npz")
    assert_one_error(result, "symserve convert")
