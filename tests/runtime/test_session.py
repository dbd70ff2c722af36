import numpy as np
import onnx
import pytest

from symserve import Device, InputError, ModelError, Session
from symserve.runtime import session as session_module
from tests.support import DIGITS, model

PAIR = "(float[N, 2] x) => (float[N, 2] z, float[N, 2] a) { z = Neg(x) a = Abs(x) }"


def test_outputs_come_in_the_graphs_order(tmp_path):
    onnx.save(model(PAIR), tmp_path / "pair.onnx")
    for source in (model(PAIR), tmp_path / "pair.onnx", str(tmp_path / "pair.onnx")):
        outputs = Session(source, threads=1).run({"x": [[1, -2]]})
        assert [(k, v.tolist()) for k, v in outputs.items()] == [("z", [[-1, 2]]), ("a", [[1, 2]])]


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_an_empty_input_to_a_recurrent_model_is_refused_and_does_not_end_the_process(op, gates):
    weights = f"<float[1, {gates}, 1] w = {{{','.join('1' * gates)}}}>"
    text = f"""(float[T, N, 1] x) => (float[T, 1, N, 1] y) {weights} {{
        y = {op}<hidden_size = 1>(x, w, w)
    }}"""
    session = Session(model(text))
    assert session.run({"x": np.ones((3, 2, 1))})["y"].shape == (3, 1, 2, 1)
    for shape in [(3, 0, 1), (0, 2, 1)]:
        with pytest.raises(InputError, match="'x' is empty"):
            session.run({"x": np.ones(shape)})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"'x' is missing; expected float32 \[N, 2\]"),
        ({"y": [[1, 2]]}, "no input 'y'; expected 'x'"),
        ({"x": [1, 2]}, r"shape \[2\]; expected \[N, 2\]"),
        ({"x": [[1, 1e39]]}, r"1e\+39, which does not fit float32"),
        ({"x": [["1", "2"]]}, "expected float32"),
        ({"x": [[1, 2], [3]]}, "not a regular array"),
    ],
)
def test_bad_inputs_are_named(inputs, message):
    with pytest.raises(InputError, match=message):
        Session(model(PAIR)).run(inputs)


@pytest.mark.parametrize("value", [256, -1, 1.5, np.nan, np.inf])
def test_integers_are_never_wrapped_or_rounded(value):
    session = Session(model("(uint8[1] x) => (uint8[1] y) { y = Identity(x) }"))
    assert session.run({"x": [255.0]})["y"] == 255
    with pytest.raises(InputError, match="does not fit uint8"):
        session.run({"x": [value]})


def test_scalars_are_told_from_unknown_ranks():
    session = Session(model("(float x, float[] any) => (float[] y) { y = Add(x, any) }"))
    assert session.run({"x": 1, "any": [[1, 2]]})["y"].tolist() == [[2, 3]]
    with pytest.raises(InputError, match=r"expected \[\]"):
        session.run({"x": [1, 2], "any": 1})


def test_a_model_that_only_some_values_suit_still_loads():
    text = "(float[N] x) => (float[5, 7] y) <int64[2] s = {5, 7}> { y = Reshape(x, s) }"
    session = Session(model(text))
    assert session.example_shapes is None
    assert session.run({"x": np.zeros(35)})["y"].shape == (5, 7)


def test_warm_up_gives_up_on_an_endless_loop(monkeypatch):
    monkeypatch.setattr(session_module, "WARM_UP_SECONDS", 0.2)
    endless = """(float[1] x) => (float[1] y) <bool go = {1}> {
        y = Loop(, go, x) <body = body (int64 i, bool on, float[1] a) => (bool more, float[1] b) {
            more = Identity(on)
            b = Sin(a)
        }>
    }"""
    assert Session(model(endless)).example_shapes is None


def test_unreadable_files_are_named(tmp_path):
    whole = model(PAIR).SerializeToString()
    (tmp_path / "half.onnx").write_bytes(whole[: len(whole) // 2])
    for name, message in (("half.onnx", "cannot load"), ("absent.onnx", "no such file")):
        with pytest.raises(ModelError, match=f"{name}: .*{message}"):
            Session(tmp_path / name)


def test_a_newer_format_is_refused():
    newer = model(PAIR)
    onnx.helper.set_model_props(newer, {"symserve": '{"format_version": 2}'})
    with pytest.raises(ModelError, match="upgrade Symserve"):
        Session(newer)


def test_format_1_still_opens():
    session = Session(DIGITS.parents[1] / "tests/formats/1.onnx")
    recorded = np.load(DIGITS / "expected.npz")
    with recorded:
        result = session.run({"data": recorded["in:data"]})["softmax_output"]
        np.testing.assert_allclose(result, recorded["out:0"], atol=1e-5)
    assert session.metadata.example_shapes == {"data": (1, 1, 8, 8)}
    assert session.metadata.labels[7] == "seven"


def test_devices_are_spelled_as_in_mxnet():
    assert Device.parse("GPU:1") == Device.parse("cuda:1") == Device("cuda", 1)
    with pytest.raises(ModelError, match="unknown device"):
        Device.parse("tpu")
