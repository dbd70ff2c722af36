"""Triton's own client against a real server process."""

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tests.serving.conftest import ONNX_TYPES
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
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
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
