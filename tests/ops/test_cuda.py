"""Compile for a GPU, simulate one, and mock one. Tests marked `gpu` need a real one."""

import importlib.util
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import symserve
from symserve import Device, InputError, ModelError, Session
from symserve.ops import driver, gpu
from symserve.ops.custom import cubin
from tests.ops import mock_gpu
from tests.ops.samples import (
    PICK,
    PICKED,
    PLACES,
    X,
    define_pick,
    define_twice,
    model,
    python,
    unary,
)

OURS = "SymserveCUDAExecutionProvider"
PLAIN = model("(float[N,3] x) => (float[N,3] y) { y = Neg(x) }")
needs_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda"
)
needs_gpu_wheel = pytest.mark.skipif(
    gpu.CUDA not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"
)


@pytest.fixture
def mock_driver(monkeypatch):
    mock, compile_ = mock_gpu.Driver(), cubin.cubin

    def remembered(kernel, capability):
        mock.kernels[len(mock.kernels) + 1] = kernel
        return compile_(kernel, capability)

    monkeypatch.setattr(driver, "library", lambda: mock)
    monkeypatch.setattr(cubin, "cubin", remembered)
    yield mock
    driver.Gpu.numbered.cache_clear()
    gpu._check_kernels.cache_clear()


@pytest.fixture
def mock(mock_driver, monkeypatch):
    def add(options, index):
        options.add_provider_for_devices(mock_gpu.devices(index), {})

    monkeypatch.setattr(gpu, "CUDA", mock_gpu.NAME)
    monkeypatch.setattr(gpu, "_add_cuda", add)
    monkeypatch.setattr(gpu, "has_cudnn", lambda: True)
    return mock_driver


@pytest.fixture(params=["mock", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    if request.param == "mock":
        request.getfixturevalue("mock")


@needs_compiler
@pytest.mark.usefixtures("any_gpu")
def test_kernels_run_among_standard_operators_and_report_their_errors():
    define_pick()
    session = Session(model(PICK), "gpu")
    assert {OURS, gpu.CUDA} <= set(session.providers)
    assert [claim.provider for claim in session.claims] == [OURS]
    np.testing.assert_allclose(session.run({"x": X, "at": PLACES})["y"], PICKED, 1e-5)
    with pytest.raises(InputError, match="pick: IndexError: index 3 is out of bounds"):
        session.run({"x": X, "at": PLACES + 1})
    with pytest.raises(InputError, match="pick: ValueError: a place is negative"):
        session.run({"x": X, "at": -PLACES})
    assert session.run({"x": X[:0], "at": PLACES[:0]})["y"].shape == (0,)


@needs_compiler
def test_only_the_models_own_ends_pass_through_the_host(mock):
    define_pick()
    session = Session(model(PICK), "cuda:1")
    mock_gpu.copies.clear()
    launches, allocated = mock.launches, set(mock.allocated)
    np.testing.assert_allclose(session.run({"x": X, "at": PLACES})["y"], PICKED, 1e-5)
    assert mock_gpu.copies == {"h2d": 2, "d2h": 1}
    assert (mock.launches, mock.allocated, mock.depth) == (launches + 1, allocated, 0)
    mock.refusal = 701
    with pytest.raises(InputError, match="cuLaunchKernel failed: too many resources"):
        session.run({"x": X, "at": PLACES})


@needs_compiler
def test_a_gpu_that_miscomputes_is_refused_but_only_for_kernels(mock):
    define_pick()
    mock.is_idle = True
    with pytest.raises(ModelError, match="cannot use cuda:0: a trial kernel gave wrong results"):
        Session(model(PICK), "cuda")
    session = Session(model(PICK), "auto")
    assert (session.device, session.device_choice) == (
        Device(),
        "a trial kernel gave wrong results",
    )
    assert Session(PLAIN, "auto").device == Device("cuda")


@needs_compiler
def test_a_kernel_that_only_the_cpu_can_run_is_refused_at_load(mock):
    @symserve.operator("allocates")(lambda x: x).kernel
    def _(index, x, y):
        y[index] = np.sort(x[index[0]])[index[1]]

    with pytest.raises(ModelError, match=r"allocates: .*cannot compile its kernel for CUDA"):
        Session(unary("allocates"), "cuda")


def test_onnxruntime_falling_back_to_the_cpu_is_an_error(mock, monkeypatch):
    monkeypatch.setattr(gpu, "_add_cuda", lambda options, index: None)
    with pytest.raises(ModelError, match="libraries did not load"):
        Session(PLAIN, "cuda")


def test_a_standard_model_does_without_our_cuda_provider(mock, monkeypatch):
    assert OURS in Session(PLAIN, "cuda").providers
    monkeypatch.setattr(gpu.our_cuda(0), "_devices", "it is out of order")
    assert (Session(PLAIN, "cuda").run({"x": X})["y"] == -X).all()
    define_pick()
    with pytest.raises(ModelError, match="it is out of order"):
        Session(model(PICK), "cuda")


@pytest.mark.usefixtures("any_gpu")
def test_selectors_and_numpy_bodies_run_on_the_host():
    class Sines(symserve.Selector):
        def select(self, node):
            return node.op_type == "Sin"

    symserve.compiles(Sines)(lambda group: np.cos)
    define_twice()
    text = """(float[N,3] x) => (float[N,3] y) <float[N,3] b> {
        a = Neg(x) b = symserve.twice(a) c = Neg(b) d = Sin(c) y = Neg(d) }"""
    session = Session(model(text), "cuda")
    np.testing.assert_allclose(session.run({"x": X})["y"], -np.cos(2 * X), 1e-6)


@pytest.mark.gpu
def test_products_are_not_rounded_to_tf32():
    x = np.full((256, 256), 1 + 2**-14, "f")
    text = "(float[256,256] x, float[256,256] w) => (float[256,256] y) { y = MatMul(x, w) }"
    assert (Session(model(text), "cuda").run({"x": x, "w": np.eye(256)})["y"] == x).all()


@needs_gpu_wheel
def test_onnxruntime_is_asked_for_that_gpu_with_tf32_off(mock_driver):
    asked = []
    gpu._add_cuda(SimpleNamespace(add_provider=lambda *a: asked.append(a)), 1)
    assert asked == [("CUDAExecutionProvider", {"device_id": "1", "use_tf32": "0"})]
    with pytest.raises(ModelError, match="cannot use cuda:2: the number of visible GPUs is 2"):
        Session(PLAIN, "cuda:2")


@needs_gpu_wheel
@pytest.mark.skipif(not driver.gpu_obstacle(), reason="needs a machine without a GPU")
def test_an_unusable_gpu_is_an_error_unless_auto(request):
    with pytest.raises(ModelError, match=r"cannot use cuda:0: .*NVIDIA.* driver"):
        Session(PLAIN, "cuda")
    session = Session(PLAIN, "auto")
    assert session.device == Device("cpu")
    assert "driver" in session.device_choice
    request.getfixturevalue("mock_driver")
    with pytest.raises(ModelError, match=r"libraries did not load.*symserve\[cuda\]"):
        Session(PLAIN, "cuda")


def kernels():
    """Every kernel that we ship or show, with inputs and the first output that they should give."""
    import runpy

    from symserve.ops.custom.kernel import Kernel
    from symserve.ops.custom.self_check import look_up

    normalize = runpy.run_path("examples/kernel/plugin.py")["normalize"]
    rows = X / np.sqrt((X**2).sum(1, keepdims=True) + 0.5)
    settings = {"scale": (2, 3), "exp": True, "shift": 0.0}
    for operator, attributes, inputs, expected in (
        (look_up, {"scale": 0.5}, [X[0], PLACES[None]], X[0][PLACES[None]] / 2),
        (normalize, {"eps": 0.5}, [X], rows),
        (define_pick(), settings, [-X, PLACES, np.float32([4])], -PICKED),
    ):
        given = [symserve.TensorType(array.shape, array.dtype) for array in inputs]
        binding = SimpleNamespace(operator=operator, body=operator.body, attributes=attributes)
        binding.wanted, ends = [0], (given, operator.results(given, attributes))
        binding.types = lambda _shapes, ends=ends: ends
        yield Kernel(binding, []), inputs, expected


@needs_compiler
def test_every_kernel_compiles_to_a_cubin(tmp_path, monkeypatch):
    monkeypatch.setenv("SYMSERVE_CACHE_DIR", str(tmp_path))
    for (kernel, *_), capability in zip(kernels(), [(7, 5), (9, 0), (12, 0)], strict=True):
        image = cubin.cubin(kernel, capability)
        assert image.startswith(b"\x7fELF")
        assert b".text.launch\0" in image


def simulate():
    global cuda  # the simulator swaps it for one that knows the thread
    from numba import cuda

    for kernel, inputs, expected in kernels():
        span = kernel.span()

        @cuda.jit
        def launch(count, *arguments, span=span):
            if (index := cuda.grid(1)) < count:
                span(index, index + 1, *arguments)

        outputs = [np.zeros(tensor.shape, tensor.dtype) for tensor in kernel.outputs]
        launch[-(-kernel.count // 4), 4](kernel.count, *inputs, *outputs, *kernel.numbers)
        np.testing.assert_allclose(outputs[0], expected, 1e-5)
        print("ran")


@needs_compiler
def test_every_kernel_runs_in_the_simulator():
    script = "from tests.ops.test_cuda import simulate; simulate()"
    assert python(script, NUMBA_ENABLE_CUDASIM=1, NUMBA_DISABLE_JIT=1).split() == ["ran"] * 3
