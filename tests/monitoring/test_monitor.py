"""`symserve.Monitor`, against what MXNet's own reported (tests/recorder/monitor.py)."""

import json
import math
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import symserve
from tests.support import DIGITS, model

RECORDED = Path(__file__).with_name("recorded")
MODELS = {
    "digits": (DIGITS, np.load(DIGITS / "held_out.npz")["data"][:4]),
    "branches": (RECORDED / "branches-symbol.json", np.load(RECORDED / "branches.npy")),
}
#: MXNet also reports scratch space and labels, which have no part in inference.
SCRATCH = re.compile(r"[a-z\d]+_(mean|var|mask|workspace|label)")
SQUARE = "(float[N] x) => (float[N] y) { twice = Add(x, x) y = Mul(twice, twice) }"


def recorded(name, kind):
    return json.loads((RECORDED / f"{name}.json").read_text())[kind]


def fingerprint(array):
    return np.mean(array.ravel() * np.cos(np.arange(array.size)))


def watch(converted, inputs, *settings, monitor_all=False):
    session, monitor = symserve.Session(converted, threads=1), symserve.Monitor(1, *settings)
    monitor.install(session, monitor_all)
    monitor.tic()
    session.run(inputs)
    return monitor.toc(), monitor.folded


def assert_like_mxnet(rows, folded, expected, **tolerance):
    """Every name is either reported with MXNet's value, or said to be folded."""
    expected = [row for row in expected if not SCRATCH.fullmatch(row[1]) and row[1] not in folded]
    assert sorted(row[:2] for row in rows) == sorted(tuple(row[:2]) for row in expected)
    values = {name: value for _, name, value in expected}
    assert [row[2] for row in rows] == pytest.approx([values[row[1]] for row in rows], **tolerance)
    layers, wanted = ([row[1] for row in side if "_output" in row[1]] for side in (rows, expected))
    assert layers == wanted


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("optimize", [False, True])
def test_statistics_are_mxnets(name, optimize):
    path, data = MODELS[name]
    converted = symserve.convert(path, shapes={"data": data.shape}, optimize=optimize)
    rows, folded = watch(converted, {"data": data})
    assert_like_mxnet(rows, folded, recorded(name, "rms"), rel=1e-5)
    assert ("conv_output" in folded or "conv1_output" in folded) == optimize
    if not optimize:
        assert set(folded) <= {"kept_gamma"}  # which fix_gamma leaves unused

    rows, folded = watch(converted, {"data": data}, ".*", fingerprint, monitor_all=True)
    assert_like_mxnet(rows, folded, recorded(name, "all"), abs=1e-5)


def test_a_channels_last_model_shows_mxnets_layout():
    inputs = {"data": MODELS["digits"][1].transpose(0, 2, 3, 1)}
    converted = symserve.convert(DIGITS, layout="NHWC")
    found = watch(converted, inputs, ".*", fingerprint, monitor_all=True)
    assert_like_mxnet(*found, recorded("digits", "all"), abs=1e-5)
    shapes = {name: shape for _, name, shape in watch(converted, inputs, ".*", np.shape)[0]}
    assert (shapes["data"], shapes["relu1_output"]) == ((4, 1, 8, 8), (4, 16, 8, 8))


@pytest.mark.parametrize(("precision", "error"), [("float16", 2e-3), ("int8", 3e-2)])
def test_lower_precisions_stay_close(precision, error):
    converted = symserve.convert(DIGITS, precision=precision, calibration=DIGITS / "samples.npz")
    rows, folded = watch(converted, {"data": MODELS["digits"][1]})
    assert_like_mxnet(rows, folded, recorded("digits", "rms"), rel=error)
    assert {"relu2_output", "fc_output"} <= {row[1] for row in rows}


def test_every_third_batch_is_sampled_as_in_mxnet():
    session, monitor = symserve.Session(model(SQUARE)), symserve.Monitor(3)
    monitor.install(session)
    steps = []
    for _ in range(7):
        monitor.tic()
        assert session.run({"x": [1, 2]})["y"].tolist() == [4, 16]
        steps.append(sorted({step for step, _, _ in monitor.toc()}))
    assert steps == recorded("digits", "steps")
    session.run({"x": [1]})
    assert monitor.toc() == []


@pytest.mark.parametrize(("pattern", "names"), [("tw", []), ("tw.*|x", ["twice", "x"])])
def test_the_pattern_matches_whole_names(pattern, names):
    assert [row[1] for row in watch(model(SQUARE), {"x": [1]}, pattern)[0]] == names


def test_one_monitor_watches_several_sessions():
    monitor = symserve.Monitor(1, "twice")
    sessions = [symserve.Session(model(SQUARE)) for _ in range(2)]
    for session in sessions:
        monitor.install(session)
    monitor.tic()
    for value, session in enumerate(sessions, 1):
        session.run({"x": [value]})
    assert monitor.toc() == [(1, "twice", 2), (1, "twice", 4)]


def test_any_model_shows_its_weights_and_operands(tmp_path):
    dense = model("(float[N, 2] x) => (float[N, 2000] y) { y = MatMul(x, w) }")
    dense.graph.initializer.append(onnx.numpy_helper.from_array(np.full((2, 2000), 3, "f4"), "w"))
    onnx.save(dense, inline := tmp_path / "inline.onnx")
    onnx.save(dense, apart := tmp_path / "apart.onnx", save_as_external_data=True)
    for path in (inline, apart):
        rows, _ = watch(path, {"x": [[1, 1]]}, monitor_all=True)
        assert {name: value for _, name, value in rows} == pytest.approx(
            {"x": 1, "y_input0": 1, "w": 3, "y_input1": 3, "y": 6}
        )


def test_the_default_statistic_shows_nan_and_does_not_overflow():
    rows, _ = watch(model(SQUARE), {"x": [1e30, 1e30]})
    assert [row[2] for row in rows] == pytest.approx([2e30, math.inf, 1e30])
    assert all(math.isnan(row[2]) for row in watch(model(SQUARE), {"x": [1, math.nan]})[0])


def test_a_statistic_cannot_change_the_answer():
    with pytest.raises(ValueError, match="read-only"):
        watch(model(SQUARE), {"x": [1]}, "y", lambda array: array.fill(0))


def test_toc_print_names_folded_layers(capsys):
    session = symserve.Session(symserve.convert(DIGITS))
    monitor = symserve.Monitor(2, "(conv|bn)1_output")
    monitor.install(session)
    for _ in range(2):
        monitor.tic()
        session.run({"data": MODELS["digits"][1]})
        monitor.toc_print()
    assert re.fullmatch(
        r"Batch: +1 bn1_output +0\.95665\d\nBatch: +1 conv1_output +folded away\n",
        capsys.readouterr().out,
    )


def test_a_file_that_changed_after_loading_is_refused(tmp_path):
    onnx.save(model(SQUARE), path := tmp_path / "square.onnx")
    session = symserve.Session(path)
    onnx.save(model("(float[N] x) => (float[N] y) { y = Neg(x) }"), path)
    with pytest.raises(symserve.ModelError, match="has changed"):
        symserve.Monitor(1).install(session)
