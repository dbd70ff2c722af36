import numpy as np
import onnx
import onnx.reference
import pytest
from PIL import Image

import symserve
from symserve import ConversionError, Session
from symserve.converter import agreement, build
from symserve.converter.options import Options
from tests.checkpoints import Sketch
from tests.support import DIGITS, count, model, symserve_command

SAMPLES = DIGITS / "samples.npz"
with np.load(DIGITS / "held_out.npz") as held_out:
    IMAGES, LABELS = held_out["data"], held_out["label"]


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(agreement, "_TIMING_SECONDS", 0)


def accuracy(proto):
    return (Session(proto).run({"data": IMAGES})["softmax_output"].argmax(1) == LABELS).mean()


def weights(proto, dtype):
    arrays = map(onnx.numpy_helper.to_array, proto.graph.initializer)
    return [array for array in arrays if array.dtype == dtype and array.ndim > 1]


def notes(path, **options):
    return "\n".join(build(path, Options(**options)).notes)


def test_float32_stays_float32():
    assert {t.data_type for t in symserve.convert(DIGITS).graph.initializer} == {1, 7}


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_under_a_point_is_lost_on_labelled_data_that_calibration_did_not_see(precision):
    lower = symserve.convert(DIGITS, precision=precision, calibration=SAMPLES)
    onnx.checker.check_model(lower, full_check=True)
    assert len(weights(lower, precision)) == 3
    assert accuracy(lower) > accuracy(symserve.convert(DIGITS)) - 0.01
    assert {node.domain for node in lower.graph.node} == {""}


def test_int8_weights_cannot_saturate_without_vnni():
    lower = symserve.convert(DIGITS, precision="int8", calibration=SAMPLES)
    largest = max(np.abs(array.astype(int)).max() for array in weights(lower, "int8"))
    assert 2 * 255 * largest < 2**15  # VPMADDUBSW adds two products in 16 signed bits


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_layer_names_still_lead_to_their_values(precision, tmp_path):
    onnx.save(
        symserve.convert(DIGITS, precision=precision, calibration=SAMPLES), tmp_path / "m.onnx"
    )
    layers = DIGITS.parents[1] / "tests/formats/layers.npz"
    result = symserve_command(
        "verify", tmp_path / "m.onnx", "--expected", layers, "--tolerance", 0.3
    )
    assert "inner layers that the model keeps match" in result.stdout


def test_the_command_reports_agreement_and_speed(tmp_path):
    result = symserve_command(
        "convert", DIGITS, "--precision", "INT8", "--calibration", SAMPLES, cwd=tmp_path
    )
    for fragment in ("on 50 samples:", "top-1 agreement", "cosine", "largest error", "x the speed"):
        assert fragment in result.stdout
    assert result.stderr == ""


def test_too_few_samples_to_hold_out_is_said(tmp_path):
    np.save(tmp_path / "few.npy", IMAGES[:3])
    assert "3 samples that calibration also saw" in notes(
        DIGITS, precision="int8", calibration=tmp_path / "few.npy"
    )


def test_float16_leaves_sensitive_operators_and_constants_alone(tmp_path):
    text = """(float[N, 2] x) => (float[N, 2] y, float[N, 2] z)
        <float[2, 2] w = {1, 2, 3, 4}, float tiny = {1e-12}, float[2] mask = {0, -1e18}> {
        a = MatMul(x, w) r = Relu(a) b = Add(r, tiny) y = Log(b) c = Add(a, mask) z = Softmax(c) }"""
    onnx.save(model(text), tmp_path / "m.onnx")
    lower = symserve.convert(tmp_path / "m.onnx", precision="float16")
    results = Session(lower).run({"x": [[-1, -1]]})
    assert len(weights(lower, "float16")) == 1
    np.testing.assert_allclose(results["y"], np.log([[1e-12, 1e-12]]), rtol=1e-5)
    assert results["z"].tolist() == [[1, 0]]


def lowered(body, precision, folder):
    constants = """<float[2, 2] w = {1, 2, 3, 4}, float[3, 2] tied = {1, 2, 3, 4, 5, 6}, float one = {1},
        float[2, 2, 2] stack = {1, 2, 3, 4, 5, 6, 7, 8}, float[2] mask = {0, -3.4e38}>"""
    proto = model(f"(float[N, 2] x) => (float[] y) {constants} {{ {body} }}")
    proto.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(proto, folder / "m.onnx")
    np.save(folder / "x.npy", np.random.default_rng(0).normal(size=(64, 2)))
    return symserve.convert(folder / "m.onnx", precision=precision, calibration=folder / "x.npy")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("precision", ["float16", "int8"])
@pytest.mark.parametrize(
    "rest",
    [
        "y = MatMul(a, stack)",
        "b = Gemm<transB = 1>(a, tied) y = MatMul(b, tied)",
        "y = Gemm<transB = 1>(a, tied, one)",
        "b = Add(a, mask) c = Sub(a, mask) d = Concat<axis = 1>(b, c) e = Tanh(d) y = Concat<axis = 1>(a, e)",
    ],
)
def test_awkward_layers_do_not_stop_the_others(rest, precision, tmp_path):
    assert weights(lowered(f"a = MatMul(x, w) {rest}", precision, tmp_path), precision)


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_a_model_that_would_stay_float32_is_refused(precision, tmp_path):
    with pytest.raises(ConversionError, match="none of its layers"):
        lowered("a = com.microsoft.Gelu(x) y = MatMul(a, w)", precision, tmp_path)


def test_float16_without_samples_does_not_overflow_on_raw_pixels(tmp_path):
    text = """(float[N, 1, 4, 4] x) => (float[N, 1, 4, 4] y)
        <float[1, 1, 1, 1] w = {2}, float[1, 1, 1, 1] v = {1000}> { a = Conv(x, w) r = Relu(a) y = Conv(r, v) }"""
    onnx.save(model(text), tmp_path / "m.onnx")
    lower = Session(symserve.convert(tmp_path / "m.onnx", precision="float16"))
    assert lower.run({"x": np.full((1, 1, 4, 4), 255)})["y"].max() == 255 * 2 * 1000


@pytest.fixture
def lopsided(tmp_path):
    """Its second layer reads one huge feature, beside which 8 bits lose all the others."""
    s = Sketch()
    layer = s.add("tanh", s.dense(s.variable(), 8, 8, "first"))
    layer = s.add("Concat", layer, s.variable("huge"), dim=1)
    layer = s.dense(layer, 9, 8, "fragile")
    list(s.weights.values())[-2][:, -1] = 0
    s.dense(s.add("tanh", layer), 8, 1, "last")
    random = np.random.default_rng(0)
    np.savez(
        tmp_path / "x.npz", data=random.normal(size=(64, 8)), huge=random.normal(0, 1e4, (64, 1))
    )
    return s.save(tmp_path), {"precision": "int8", "calibration": tmp_path / "x.npz"}


def test_the_most_sensitive_layer_stays_float(lopsided):
    path, options = lopsided
    assert notes(path, **options).endswith("kept in float32, from: fragile/Gemm")
    assert len(weights(symserve.convert(path, **options), "int8")) == 2


def test_a_limit_that_no_layer_meets_is_a_refusal(lopsided):
    path, options = lopsided
    with pytest.raises(ConversionError, match="loses too much"):
        symserve.convert(path, **options, max_error=1e-6)


def test_a_folder_of_images_calibrates_like_the_same_arrays(tmp_path):
    (folder := tmp_path / "images/nested").mkdir(parents=True)
    (folder / "notes.txt").write_text("not an image")
    (folder / "._0.png").write_text("left by macOS")
    for index, pixels in enumerate(IMAGES[:12, 0]):
        Image.fromarray(pixels * 15 + 5).convert("RGB").save(folder / f"{index:02}.PNG")
    np.save(tmp_path / "same.npy", IMAGES[:12])
    from_images = symserve.convert(
        DIGITS,
        precision="int8",
        calibration=folder.parent,
        preprocessing={"resize": (8, 8), "mean": 5, "std": 15},
    )
    from_arrays = symserve.convert(DIGITS, precision="int8", calibration=tmp_path / "same.npy")
    assert count(from_images, "QuantizeLinear")
    assert list(from_images.graph.initializer) == list(from_arrays.graph.initializer)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES}, "no array named 'data'"),
        ({"data": IMAGES[:, 0, 0]}, r"has shape \[300, 8\]"),
        ({"data": IMAGES[:0]}, "at least one"),
        ({"data": IMAGES * np.nan}, "finite numbers"),
    ],
)
def test_bad_samples(arrays, message, tmp_path):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ConversionError, match=message):
        symserve.convert(DIGITS, precision="int8", calibration=tmp_path / "bad.npz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "--calibration"),
        ({"calibration": SAMPLES}, "--precision"),
        ({"precision": "int4"}, "one of"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(ConversionError, match=message):
        symserve.convert(DIGITS, **options)


def run_plain(proto, x):
    return onnx.reference.ReferenceEvaluator(proto).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv(x, w, b)",
        "a = Conv(x, faint, b) y = Relu(a)",
        "a = Conv(x, w) y = Clip(a, one, two)",
        "a = Conv(x, w) y = Clip(a, zero, two)",
        "a = Conv(x, w) r = Relu(a) y = Sub(r, a)",
        "a = Conv(x, w) p = MaxPool<kernel_shape = [2, 2]>(a) r = Relu(p) y = Add(r, one)",
        "a = Conv(x, w, b) c = Conv(x, w) y = Concat<axis = 1>(a, c, x)",
    ],
)
def test_int8_means_to_onnx_what_it_means_to_the_integer_kernels(body, tmp_path):
    constants = """<float[2, 1, 1, 1] w = {1, -2}, float[2, 1, 1, 1] faint = {1e-12, 1},
        float[2] b = {3, -1}, float zero = {0}, float one = {1}, float two = {2}>"""
    proto = model(f"(float[N, 1, 4, 4] x) => (float[] y) {constants} {{ {body} }}")
    onnx.save(proto, tmp_path / "m.onnx")
    np.save(
        tmp_path / "x.npy", x := np.random.default_rng(0).normal(size=(7, 1, 4, 4)).astype("f4")
    )
    lower = symserve.convert(tmp_path / "m.onnx", precision="int8", calibration=tmp_path / "x.npy")
    assert weights(lower, "int8")
    for actual in (run_plain(lower, x), Session(lower).run({"x": x})["y"]):
        np.testing.assert_allclose(actual, run_plain(proto, x), atol=0.08)


def test_the_search_crosses_branches_and_values_of_no_known_type(tmp_path):
    text = """(float[N, 2] x) => (float[] y, float[] early)
        <float[2, 2] w = {1, 2, 3, 4}, float[2, 2] lopsided = {0, 0, 1, 1}, float[2] gain = {1e5, 1},
         float zero = {0}> {
        early = MatMul(x, w) g = com.microsoft.Gelu(x) a = MatMul(early, w) h = Tanh(g)
        s = Mul(a, gain) b = MatMul(s, lopsided) m = ReduceMax<keepdims = 0>(x) up = Greater(m, zero)
        c = MatMul(early, w)
        d = If(up) <then_branch = t() => (float[] p) { p = Add(b, c) },
                    else_branch = e() => (float[] q) { q = Sub(b, early) }>
        y = Add(d, h) }"""
    (proto := model(text)).opset_import.add(domain="com.microsoft", version=1)
    next(node for node in proto.graph.node if node.output == ["b"]).name = "fragile"
    onnx.save(proto, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(64, 2)))
    options = {"precision": "int8", "calibration": tmp_path / "x.npy", "optimize": False}
    assert notes(tmp_path / "m.onnx", **options).endswith("from: fragile")


def test_large_weights_pass_through_an_upgrade_unchanged(tmp_path):
    proto = model("(float[N, 200] x) => (float[N, 200] y) { a = MatMul(x, w) y = MatMul(a, v) }")
    proto.opset_import[0].version = 11
    w, v = np.random.default_rng(0).normal(size=(2, 200, 200)).astype("f4")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    proto.graph.initializer.append(onnx.helper.make_tensor("v", 1, v.shape, v.ravel()))
    onnx.save(proto, tmp_path / "m.onnx")
    converted = symserve.convert(tmp_path / "m.onnx", tune=False)
    assert [value.name for value in converted.graph.input] == ["x"]
    np.testing.assert_array_equal(weights(converted, "f4"), [w, v])
