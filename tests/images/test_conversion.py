"""Preprocessing and labels: where they come from, and that they travel in the ONNX file."""

import json
import os
import shutil
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
import pytest

import symserve
from symserve import ConversionError, Session
from symserve.converter import build
from symserve.converter.archives import File, folder_files
from symserve.converter.handlers import fingerprint, is_stock_vision_handler
from symserve.converter.options import Options
from symserve.metadata import Metadata
from symserve.preprocessing import Preprocessing
from tests.photos import saved
from tests.support import DIGITS, ROOT, assert_one_error, model, symserve_command

STOCK = Preprocessing(interpolation="bicubic")
HANDLER = "mxnet_vision_service.py"
CHANNEL_MEANS = "(float[N, 3, 4, 4] x) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool(x) }"


def metadata(path, **options):
    proto = symserve.convert(path, **options)
    return Metadata.read({entry.key: entry.value for entry in proto.metadata_props})


@pytest.fixture
def folder(stock_folder, tmp_path):
    return shutil.copytree(stock_folder, tmp_path / "model")


def as_mar(folder, handler):
    (folder / "MANIFEST.json").unlink()
    (folder / "MAR-INF").mkdir()
    manifest = {"model": {"modelName": "model", "handler": handler}}
    (folder / "MAR-INF/MANIFEST.json").write_text(json.dumps(manifest))
    return shutil.move(shutil.make_archive(folder, "zip", folder), folder.with_suffix(".mar"))


@pytest.mark.parametrize(
    ("handler", "expected"),
    [
        ("mxnet_vision_service:handle", STOCK),
        (HANDLER, STOCK),
        ("mms.model_service.mxnet_vision_service", STOCK),
        ("mxnet_vision_service:other", None),
        ("absent:handle", None),
    ],
)
def test_the_manifest_names_the_handler(folder, handler, expected):
    assert metadata(as_mar(folder, handler)).preprocessing == expected
    assert metadata(folder).preprocessing == expected


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        (HANDLER, "\n", "  # a remark\r\n\r\n", STOCK),
        (HANDLER, "def", '\ufeff"""A docstring."""\ndef', STOCK),
        (HANDLER, "2", "1", None),
        (HANDLER, "    return", "        return", None),
        (HANDLER, "def", "print 'old'\ndef", None),
        (HANDLER, "2", "-" * 20_000 + "2", None),
        ("mxnet_utils/image.py", "1", "0", None),
    ],
    ids=range(7),
)
def test_an_edited_handler_is_the_stock_one_no_more(folder, file, old, new, expected):
    (folder / file).write_bytes((folder / file).read_text().replace(old, new).encode())
    assert metadata(folder).preprocessing == expected


def test_a_handler_of_its_own_is_reported_and_never_run(folder):
    (folder / HANDLER).write_text(f"open({str(folder / 'ran')!r}, 'w')")
    assert f"{HANDLER}, is code of its own" in "".join(build(folder, Options()).notes)
    assert not (folder / "ran").exists()


def test_fingerprints_are_the_same_under_each_python(tmp_path):
    (file := tmp_path / "a.py").write_text("class A(B):\n def f(s, a=None): return s.x(a, k='é')\n")
    assert fingerprint(File.on_disk(file)) == "014ac057220a0012"


@pytest.mark.skipif(
    "SYMSERVE_MMS_SOURCE" not in os.environ,
    reason="SYMSERVE_MMS_SOURCE names no checkout of Multi Model Server",
)
@pytest.mark.parametrize("place", ["examples/model_service_template", "mms/model_service"])
def test_the_published_handlers_are_known(place):
    files = folder_files(Path(os.environ["SYMSERVE_MMS_SOURCE"], place), "mxnet_utils")
    assert is_stock_vision_handler(files, PurePosixPath(), HANDLER)


def test_only_sagemakers_own_classifier_is_known_by_its_files(folder):
    for name in ("MANIFEST.json", "signature.json"):
        (folder / name).unlink()
    (folder / "model-shapes.json").write_text('[{"name": "data", "shape": [32, 3, 24, 32]}]')
    assert metadata(folder).preprocessing is None
    for end in ("symbol.json", "0000.params"):
        (folder / f"model-{end}").rename(folder / f"image-classification-{end}")
    assert metadata(folder).preprocessing == Preprocessing(interpolation="pillow-bicubic")
    (folder / "code").mkdir()
    (folder / "code/inference.py").touch()
    assert metadata(folder).preprocessing is None


def test_options_amend_what_came_with_the_model(folder):
    onnx.save(symserve.convert(folder, preprocessing={"mean": 3}), file := folder / "first.onnx")
    again = metadata(file, preprocessing={"softmax": True}, layout="NHWC")
    assert again.preprocessing == Preprocessing(interpolation="bicubic", mean=3, softmax=True)
    assert len(again.labels) == 12


def test_another_exporters_file_takes_them_too(tmp_path):
    onnx.save(model(CHANNEL_MEANS), tmp_path / "means.onnx")
    (tmp_path / "names.txt").write_bytes("\ufeffblue\r\ngrün\r\nred\r\n\r\n".encode())
    (tmp_path / "photo").write_bytes(saved(np.full((9, 7, 3), [255, 51, 102], np.uint8)))
    flags = [
        "--channels",
        "bgr",
        "--scale",
        "1/255",
        "--mean",
        "0,0.1,0",
        "--labels",
        "names.txt",
        "-o",
        "out.onnx",
    ]
    converted = symserve_command("convert", "means.onnx", *flags, cwd=tmp_path)
    assert "images: channels BGR, scale 0.00392157, mean 0,0.1,0\n" in converted.stdout

    def run(*arguments):
        return symserve_command("run", *arguments, "--inputs", "photo", cwd=tmp_path)

    best = json.loads(run("out.onnx").stdout)
    assert [each["class"] for each in best] == ["red", "blue", "grün"]
    assert [each["probability"] for each in best] == pytest.approx([1, 0.4, 0.1])
    assert json.loads(run("means.onnx", "--mean", "1").stdout) == {
        "y": [[[[254]], [[50]], [[101]]]]
    }
    assert_one_error(run("means.onnx"), "nothing says how an image becomes its input")


def test_labels_must_be_as_many_as_the_scores():
    with pytest.raises(ConversionError, match="2 labels for 10 scores"):
        symserve.convert(DIGITS, labels=["a", "b"])


def test_a_file_from_before_there_was_preprocessing():
    stored = Session(ROOT / "tests/formats/1.onnx").metadata
    assert (stored.preprocessing, stored.detector, len(stored.labels)) == (None, None, 10)
