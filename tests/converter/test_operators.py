"""Every lowering against values recorded from MXNet by `tests/recorder`.

SYMSERVE_RECORDED names another folder of recordings, such as those of a fresh seed.
"""

import json
import os
import re
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import symserve
from symserve.ops.providers import open_session
from tests.support import count

RECORDED = Path(os.environ.get("SYMSERVE_RECORDED", Path(__file__).parents[1] / "recorded"))
#: ONNX cannot express these, or some of their settings. All others need only plain onnxruntime.
INEXPRESSIBLE = {
    *("_linalg_syevd", "_npi_eig", "_npi_eigh", "_npi_eigvals", "_npi_eigvalsh", "_npi_svd"),
    *("_npi_pinv", "_npi_pinv_scalar_rcond", "_npi_norm"),
}
UNRELIABLE = "MXNet's own result is unreliable"


@cache
def archive(family):
    return zipfile.ZipFile(RECORDED / f"{family}.zip")


CASES = [
    f"{path.stem}/{name.removesuffix('/case.json')}"
    for path in sorted(RECORDED.glob("*.zip"))
    for name in archive(path.stem).namelist()
    if name.endswith("/case.json")
]


class Case:
    def __init__(self, key, scratch):
        family, name = key.split("/")
        files = archive(family)
        files.extractall(scratch, [f for f in files.namelist() if f.startswith(f"{name}/")])
        self.folder = scratch / name
        self.facts = json.loads((self.folder / "case.json").read_text())
        with np.load(self.folder / "io.npz") as arrays:
            self.inputs = {key[3:]: arrays[key] for key in arrays if key.startswith("in:")}
            self.outputs = [arrays[f"out:{i}"] for i in range(len(arrays) - len(self.inputs))]

    def convert(self, shape_of, **options):
        return symserve.convert(
            self.folder / "model-symbol.json",
            shapes={name: shape_of(array) for name, array in self.inputs.items()},
            dtypes={name: array.dtype for name, array in self.inputs.items()},
            **options,
        )

    def assert_matches(self, model):
        onnx.checker.check_model(model, full_check=True)
        if self.facts["op"] in INEXPRESSIBLE and len(model.opset_import) > 1:
            session, _ = open_session(model.SerializeToString(), symserve.Device("cpu"), 1)
        else:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        results = session.run(None, {i.name: self.inputs[i.name] for i in model.graph.input})
        for got, expected, declared in zip(results, self.outputs, model.graph.output, strict=True):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            dims = zip(declared.type.tensor_type.shape.dim, got.shape, strict=True)
            assert all(dim.dim_param or dim.dim_value == size for dim, size in dims)
            np.testing.assert_allclose(
                got.astype(float), expected.astype(float), self.facts["rtol"], self.facts["atol"]
            )


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    return Case(request.param, tmp_path)


def test_matches_mxnet(case):
    try:
        model = case.convert(np.shape)
    except symserve.ConversionError as error:
        if UNRELIABLE in str(error):
            pytest.skip("a fault of MXNet's, which is refused rather than copied")
        raise
    case.assert_matches(model)
    case.assert_matches(case.convert(np.shape, optimize=False))
    if len(set(names := case.facts["outputs"])) == len(names):
        assert [output.name for output in model.graph.output] == names


def test_matches_mxnet_with_every_axis_free(case):
    """The converter sees no sizes here, so one size tests its arithmetic for all."""
    try:
        model = case.convert(lambda array: [None] * array.ndim)
    except symserve.ConversionError as error:
        if re.search(f"needs a fixed size|{UNRELIABLE}", str(error)):
            pytest.skip("needs fixed sizes")
        raise
    declared = {i.name: i.type.tensor_type.shape.dim for i in model.graph.input}
    for name, dims in declared.items():
        sizes = zip(dims, case.inputs[name].shape, strict=True)
        if any(dim.dim_value not in (0, size) for dim, size in sizes):
            pytest.skip("the graph also takes other sizes, and inference chose one of those")
    case.assert_matches(model)


@pytest.mark.parametrize("key", [key for key in CASES if key.startswith("layout/")])
def test_onnxruntime_finds_no_further_transpose_to_remove(key, tmp_path):
    model = Case(key, tmp_path).convert(np.shape)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "theirs.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    assert count(model, "Transpose") <= count(onnx.load(tmp_path / "theirs.onnx"), "Transpose")
