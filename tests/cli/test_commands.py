import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import symserve
from symserve.cli import commands
from symserve.converter import writer
from tests.checkpoints import Sketch
from tests.support import DIGITS, ROOT, assert_one_error, symserve_command

with np.load(DIGITS / "expected.npz") as file:
    RECORDED = dict(file)
LAYERS = ROOT / "tests/formats/layers.npz"


@pytest.fixture
def cli(tmp_path):
    return lambda *arguments: symserve_command(*arguments, cwd=tmp_path)


def test_help_loads_no_engine():
    probe = "import sys, symserve.cli; assert not {'numpy', 'onnxruntime'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", probe], check=True)


def test_convert_writes_what_the_python_api_returns(cli, tmp_path):
    result = cli(
        "convert", DIGITS / "digits-symbol.json", "--shape", "data=(1, 1, H, 8)", "--output", "fc"
    )
    assert "float32 [N, 1, H, 8]" in result.stdout
    assert "digits-0030.params" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["digits.onnx"]
    written = onnx.load(tmp_path / "digits.onnx")
    expected = symserve.convert(DIGITS, shapes={"data": (1, 1, "H", 8)}, outputs=["fc"])
    for model in (written, expected):
        del model.graph.value_info[:]
    assert written == expected


def test_a_failure_leaves_the_old_output(cli, tmp_path):
    shutil.copytree(DIGITS, tmp_path / "broken")
    params = tmp_path / "broken/digits-0030.params"
    params.write_bytes(params.read_bytes()[:1000])
    (tmp_path / "out.onnx").write_text("precious")
    assert_one_error(cli("convert", "broken", "-o", "out.onnx"), "digits-0030.params", "truncated")
    assert (tmp_path / "out.onnx").read_text() == "precious"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken", "out.onnx"]


def test_a_result_that_does_not_run_is_not_written(cli, tmp_path):
    s = Sketch()
    s.add("Reshape", s.variable(), shape=(1031, 1033))
    s.save(tmp_path)
    assert_one_error(cli("convert", "model", "--shape", "data=N,A,B"), "does not run", "--shape")
    assert not (tmp_path / "model.onnx").exists()


def test_outputs_that_cannot_or_must_not_be_written(cli, tmp_path):
    shutil.copytree(DIGITS, tmp_path / "d")
    assert_one_error(cli("convert", "d", "-o", "absent/x.onnx"), "cannot write")
    assert_one_error(cli("convert", "d", "-o", "d"), "not a regular file")
    assert_one_error(cli("convert", "d", "-o", "d/digits-0030.params"), "refusing to overwrite")
    assert_one_error(cli("convert", "nothing"), "no such file")


def test_a_model_past_protobufs_limit_uses_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_FILE_BYTES", 1000)
    commands(["convert", str(DIGITS), "-o", str(tmp_path / "big.onnx")], standalone_mode=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["big.onnx", "big.onnx.data"]
    assert (
        "inner layers"
        in symserve_command("verify", tmp_path / "big.onnx", "--expected", LAYERS).stdout
    )


def test_inspect_a_checkpoint_and_its_conversion(cli):
    cli("convert", DIGITS)
    for source, op in ((DIGITS, "Convolution"), ("digits.onnx", "Conv")):
        report = json.loads(cli("inspect", source, "--json").stdout)
        assert report["inputs"] == [{"name": "data", "dtype": "float32", "shape": ["N", 1, 8, 8]}]
        assert next(x for x in report["layers"] if x["op"] == op)["outputs"][0]["shape"] == [
            "N",
            16,
            8,
            8,
        ]
        assert report["obstacles"] == []
    assert (
        f"{16 * 9 + 32 * 16 * 9 + 4 * (16 + 32) + 10 * 129:,} parameters"
        in cli("inspect", DIGITS).stdout
    )


def test_inspect_shows_shapes_up_to_an_obstacle_and_names_as_text(cli, tmp_path):
    s = Sketch()
    s.add("DepthDot", s.dense(s.variable(), 3, 2, "fc\x1b[2J"))
    text = cli("inspect", s.save(tmp_path)).stdout
    assert "float32 [N, 2]" in text
    assert "unsupported operator DepthDot" in text
    assert "fc\\x1b[2J" in text


@pytest.mark.parametrize("model", [DIGITS, ROOT / "tests/formats/1.onnx"])
@pytest.mark.parametrize("form", ["x.npy", "x.npz", "recording.npz", "list.json", "NAMED.JSON"])
def test_run_takes_inputs_in_every_form(cli, tmp_path, model, form):
    data = RECORDED["in:data"]
    np.save(tmp_path / "x.npy", data.astype(float))
    np.savez(tmp_path / "x.npz", data=data)
    np.savez(tmp_path / "recording.npz", **RECORDED)
    (tmp_path / "list.json").write_text(json.dumps(data.astype(int).tolist()))
    (tmp_path / "NAMED.JSON").write_text(json.dumps({"data": data.tolist()}), "utf-8-sig")
    assert cli("run", model, "--inputs", form, "-o", "out.npz").returncode == 0
    with np.load(tmp_path / "out.npz") as written:
        np.testing.assert_allclose(written["softmax_output"], RECORDED["out:0"], atol=1e-5)


def test_run_prints_json_for_a_sample_request(cli):
    printed = json.loads(cli("run", DIGITS, "--inputs", DIGITS / "request.json").stdout)
    assert np.argmax(printed["softmax_output"][0]) == 7


@pytest.mark.parametrize(
    ("name", "content"), [("a.npy", ""), ("a.npz", "PK"), ("a.json", "[[1], []]"), ("a.csv", "1,2")]
)
def test_run_names_a_bad_input_file(cli, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert_one_error(cli("run", DIGITS, "--inputs", name), name)


def test_verify_passes_mxnets_own_values(cli):
    result = cli("verify", DIGITS, "--expected", LAYERS)
    assert (result.returncode, "softmax_output" in result.stdout) == (0, True)


@pytest.mark.parametrize("wrong", [0.01, np.nan])
def test_verify_fails_on_one_wrong_value(cli, tmp_path, wrong):
    scores = RECORDED["out:0"].copy()
    scores[3, 3] += wrong
    np.savez(tmp_path / "wrong.npz", **RECORDED | {"out:0": scores})
    result = cli("verify", DIGITS, "--expected", "wrong.npz")
    assert (result.returncode, "DIFFERS" in result.stdout) == (1, True)


@pytest.mark.parametrize(("second", "status"), [([0.9, 2, 2, 3, 3], 0), ([0.9, 2, 2, 3, 4], 1)])
def test_verify_lets_tied_detections_swap(cli, tmp_path, second, status):
    s = Sketch()
    s.add("_contrib_box_nms", s.variable(), score_index=0, coord_start=1)
    boxes = np.float32([[[0.9, 2, 2, 3, 3], [0.9, 0, 0, 1, 1]]])
    swapped = np.float32([[boxes[0, 1], second]])
    np.savez(tmp_path / "tied.npz", **{"in:data": boxes, "out:0": swapped})
    assert cli("verify", s.save(tmp_path), "--expected", "tied.npz").returncode == status


def test_verify_names_the_first_layer_that_diverges(cli, tmp_path):
    graph = json.loads((DIGITS / "digits-symbol.json").read_text())
    next(node for node in graph["nodes"] if node["name"] == "relu2")["attrs"]["act_type"] = "tanh"
    (tmp_path / "changed-symbol.json").write_text(json.dumps(graph))
    result = cli(
        "verify", "changed", "--params", DIGITS / "digits-0030.params", "--expected", LAYERS
    )
    assert result.returncode == 1
    assert "first layer that diverges is relu2_output" in result.stdout


def test_the_recorder_stands_alone(cli, tmp_path):
    (tmp_path / "record.py").write_text(cli("recorder").stdout)
    usage = subprocess.check_output(
        [sys.executable, "-IS", tmp_path / "record.py", "--help"], text=True
    )
    assert "--layers" in usage
