"""Triton's own client against a real server process."""

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tests.serving.conftest import MODELS, ONNX_TYPES, one, saved
from tests.support import DIGITS, SHARED_MODELS, needs_shared, serving


def connect(server):
    return triton.InferenceServerClient(f"127.0.0.1:{server.port}")


def given(name, array, datatype, **options):
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(
        array, **options
    )


def assert_gets_mxnets_values(server, name, recording):
    with connect(server) as client, np.load(recording) as recorded:
        result = client.infer(name, [given("data", recorded["in:data"], "FP32")])
        np.testing.assert_allclose(result.as_numpy("softmax_output"), recorded["out:0"], atol=1e-5)


def test_the_example_checkpoint(server):
    assert_gets_mxnets_values(server, "digits", DIGITS / "expected.npz")


@needs_shared
def test_a_checkpoint_found_in_the_wild():
    with serving(SHARED_MODELS / "mnist_lenet") as server:
        for recording in ("io.npz", "io2.npz"):
            assert_gets_mxnets_values(
                server, "mnist_lenet", SHARED_MODELS / "mnist_lenet" / recording
            )


def test_health_and_metadata(server):
    with connect(server) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("digits", "1")
        assert not client.is_model_ready("absent")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert client.get_model_metadata("digits") == {
            "name": "digits",
            "versions": ["1"],
            "platform": "onnx_onnxv1",
            "inputs": [{"name": "data", "datatype": "FP32", "shape": [-1, 1, 8, 8]}],
            "outputs": [{"name": "softmax_output", "datatype": "FP32", "shape": [-1, 10]}],
        }


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("datatype", ONNX_TYPES)
def test_extreme_values_of_every_datatype_come_back(server, datatype, binary):
    dtype = np.dtype(triton_to_np_dtype(datatype))
    if dtype.kind in "Ob":
        values = ["", "é\0\n".encode()] if dtype.kind == "O" else [True, False]
    else:
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        values = [limits.min, limits.max, getattr(limits, "smallest_subnormal", 0)]
    array = np.array([[v.encode() if isinstance(v, str) else v for v in values]], dtype)
    with connect(server) as client:
        output = triton.InferRequestedOutput("y", binary_data=binary)
        result = client.infer(
            datatype, [given("x", array, datatype, binary_data=binary)], outputs=[output]
        )
    returned = [v.encode() if isinstance(v, str) else v for v in result.as_numpy("y")[0].tolist()]
    assert returned == array[0].tolist()


def test_json_and_binary_tensors_mix_in_any_order(server):
    a, b = np.int32([[5, 7]]), np.int32([[1, 2]])
    outputs = [
        triton.InferRequestedOutput("gap", binary_data=False),
        triton.InferRequestedOutput("sum"),
    ]
    with connect(server) as client:
        inputs = [given("b", b, "INT32"), given("a", a, "INT32", binary_data=False)]
        result = client.infer("pair", inputs, outputs=outputs, request_id="42")
    assert result.get_response()["id"] == "42"
    assert [result.as_numpy(name).tolist() for name in ("gap", "sum")] == [[[4, 5]], [[6, 9]]]


def test_errors_reach_the_client(server):
    with (
        connect(server) as client,
        pytest.raises(InferenceServerException, match=r"400.*expected \[N, 1, 8, 8\]"),
    ):
        client.infer("digits", [given("data", np.zeros((1, 64), np.float32), "FP32")])


def test_all_defaults_on_a_fixed_shape(server):
    array = np.arange(16, dtype=np.int32)[None]
    with connect(server) as client:
        result = client.infer("sixteen", [given("x", array, "INT32")])
    np.testing.assert_array_equal(result.as_numpy("y"), -array, strict=True)


def test_the_configuration_leaves_out_the_batch_axis_only_if_there_is_one(server):
    with connect(server) as client:
        digits, fixed = client.get_model_config("digits"), client.get_model_config("sixteen", "1")
        assert client.get_model_config("BYTES")["input"][0]["data_type"] == "TYPE_STRING"
    assert digits["max_batch_size"] > 0
    assert digits["input"][0]["dims"] == [1, 8, 8]
    assert digits["output"] == [{"name": "softmax_output", "data_type": "TYPE_FP32", "dims": [10]}]
    assert (fixed["max_batch_size"], fixed["input"][0]["dims"]) == (0, [1, 16])


def test_statistics_count_rows_runs_and_failures(server):
    def counts():
        (stats,) = client.get_inference_statistics("UINT16")["model_stats"]
        times = stats["inference_stats"]
        by_rows = {each["batch_size"]: each["compute_infer"] for each in stats["batch_stats"]}
        return np.array(
            [stats["inference_count"], stats["execution_count"], by_rows.get(3, {}).get("count", 0)]
            + [times[name]["count"] for name in ("success", "fail", "queue", "cache_hit")]
        )

    with connect(server) as client:
        before = counts()
        for _ in range(2):
            client.infer("UINT16", [given("x", np.zeros((3, 1), np.uint16), "UINT16")])
        server.infer("UINT16", {})
        assert (counts() - before).tolist() == [6, 2, 2, 2, 1, 2, 0]
        assert len(client.get_inference_statistics()["model_stats"]) == len(MODELS) + 1


def classes(server, name, output, tensor, count, binary=True):
    wanted = [triton.InferRequestedOutput(output, binary_data=binary, class_count=count)]
    with connect(server) as client:
        texts = client.infer(name, [tensor], outputs=wanted).as_numpy(output)
    return texts.astype(str).tolist()


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(("datatype", "point"), [("UINT8", ""), ("FP32", ".0")])
def test_classification_is_by_row_and_highest_first(server, datatype, point, binary):
    scores = np.array([[0, 5, 5, 4], [9, 0, 1, 2]], triton_to_np_dtype(datatype))
    found = classes(server, datatype, "y", given("x", scores, datatype), 2, binary)
    assert found == [[f"5{point}:1", f"5{point}:2"], [f"9{point}:0", f"2{point}:3"]]


def test_classification_without_a_batch_axis_is_flat(server):
    scores = np.arange(16, dtype=np.int32)[None]
    found = classes(server, "sixteen", "y", given("x", scores, "INT32"), 99)
    assert found == [f"{-index}:{index}" for index in range(16)]


def test_classification_names_the_labels(server):
    labels = (DIGITS / "synset.txt").read_text().splitlines()
    with np.load(DIGITS / "expected.npz") as recorded:
        data, scores = given("data", recorded["in:data"], "FP32"), recorded["out:0"]
    for (text,), row in zip(
        classes(server, "digits", "softmax_output", data, 1), scores, strict=True
    ):
        value, index, label = text.split(":")
        assert (int(index), label) == (row.argmax(), labels[row.argmax()])
        assert float(value) == pytest.approx(row.max(), abs=1e-5)


@pytest.mark.parametrize("size", [2, 20_000, 1_500_000])
@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression_both_ways(server, coding, size):
    array = np.arange(size, dtype=np.float32)[None]
    with connect(server) as client:
        result = client.infer(
            "FP32",
            [given("x", array, "FP32")],
            request_compression_algorithm=coding,
            response_compression_algorithm=coding,
        )
    np.testing.assert_array_equal(result.as_numpy("y"), array)
    headers = server.request("POST", "/FP32/predict", "[[1]]", {"Accept-Encoding": coding})[1]
    assert headers["content-encoding"] == coding


def test_model_control_is_off_by_default(server):
    with connect(server) as client:
        assert {each["state"] for each in client.get_model_repository_index()} == {"READY"}
        for action in (client.load_model, client.unload_model):
            with pytest.raises(InferenceServerException, match=r"403.*model_control"):
                action("digits")


def test_unloading_and_loading(tmp_path):
    (path,), key = saved(tmp_path, "scalar"), {"Authorization": "Bearer k"}
    options = {"key": "k", "env": {"SYMSERVE_MODEL_CONTROL": "true"}}
    with serving(path, "--no-watch", **options) as server, connect(server) as client:
        for _ in range(2):
            assert server.infer("scalar", one("FP32", [], [1]))[0] == 200
        client.unload_model("scalar", headers=key)
        assert not client.is_model_ready("scalar", headers=key)
        assert server.infer("scalar", one("FP32", [], [1]))[0] == 503
        assert b"scalar" not in server.request("GET", "/metrics")[2]
        with pytest.raises(InferenceServerException, match=r"400.*own files"):
            client.load_model("scalar", headers=key, config="{}", files={"file:1/model.onnx": b"x"})
        with pytest.raises(InferenceServerException, match="404"):
            client.load_model("../scalar", headers=key)
        client.load_model("scalar", headers=key)
        path.write_text("not a model")
        with pytest.raises(InferenceServerException, match="400") as refusal:
            client.load_model("scalar", headers=key)
        assert str(tmp_path) not in str(refusal.value)
        assert server.metric("symserve_model_load_failed", model="scalar") == 1
        assert server.infer("scalar", one("FP32", [], [1]))[1]["outputs"][0]["data"] == [-1]
