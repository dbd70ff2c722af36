"""Open a session on a GPU, or say what stands in the way."""

import contextlib
import io
from functools import cache

import onnxruntime

from symserve.errors import ModelError
from symserve.ops import driver
from symserve.ops.custom.claimants import NUMPY_BODIES, cuda_kernels
from symserve.ops.engine import ENGINE_ERRORS, engine_message, session_options
from symserve.ops.execution_provider import Provider
from symserve.ops.loading import CUDA, OUR_CPU, Engine, Request, load


@cache
def our_cuda(index: int) -> Provider:
    return Provider("SymserveCUDAExecutionProvider", gpu=index)


def cuda_obstacle(index: int = 0) -> str | None:
    """Why onnxruntime's CUDA provider cannot start on this GPU, if it cannot."""
    try:
        _add_cuda(onnxruntime.SessionOptions(), index)
    except ModelError as error:
        return str(error)
    return None


def has_cudnn() -> bool:
    """Once `cuda_obstacle` has found none."""
    return driver.loads("libcudnn.so.9", "cudnn64_9.dll")


def open_on_gpu(request: Request, index: int) -> Engine:
    if obstacle := cuda_obstacle(index):
        raise ModelError(obstacle)
    if not has_cudnn():  # onnxruntime may miss it only at the first convolution
        raise ModelError("cuDNN 9 did not load, which `pip install symserve[cuda]` brings")
    try:
        engine = _open_with_ours(request, index)
    except ModelError as error:
        if request.selectors:
            raise
        try:  # a model of standard operators does not need our providers
            _add_cuda(options := request.new_options(), index)
            engine = load(request.model, options)
        except ModelError as plain:
            raise plain if OUR_CPU.obstacle() else error from error.__cause__
    if CUDA not in engine.get_providers():  # onnxruntime may only log this, and take the CPU
        raise ModelError("the CUDA or cuDNN libraries did not load")
    if any(claim.provider == our_cuda(index).name for claim in engine.claims):
        _check_kernels(index)
    return engine


def _open_with_ours(request: Request, index: int) -> Engine:
    """Providers choose in this order. Ours for CUDA follows onnxruntime's, whose allocator, stream
    and copies then serve both, as they serve TensorRT's provider."""
    options, claimants = request.new_options(), [*request.selectors, NUMPY_BODIES]
    with OUR_CPU.attached(options, claimants, request.threads) as on_host:
        _add_cuda(options, index)
        with our_cuda(index).attached(options, [cuda_kernels(index)], request.threads) as on_gpu:
            engine = load(request.model, options)
            engine.attachments = [on_host, on_gpu]
    return engine


def _add_cuda(options: onnxruntime.SessionOptions, index: int) -> None:
    if CUDA not in onnxruntime.get_available_providers():
        raise ModelError("this onnxruntime was built without CUDA")
    if obstacle := driver.gpu_obstacle(index):
        raise ModelError(obstacle)
    _preload_libraries()
    try:
        # TF32 would silently round float32 products to 10 bits.
        options.add_provider(CUDA, {"device_id": str(index), "use_tf32": "0"})
    except ENGINE_ERRORS as error:
        raise ModelError(
            "the CUDA or cuDNN libraries did not load, which `pip install symserve[cuda]` "
            f"brings ({engine_message(error)})"
        ) from None


@cache
def _preload_libraries() -> None:
    """pip puts them where the system's loader does not look."""
    with contextlib.redirect_stdout(io.StringIO()):  # it prints what it misses
        onnxruntime.preload_dlls()


@cache
def _check_kernels(index: int) -> None:
    from symserve.ops.custom.self_check import self_check

    self_check(lambda model: _open_with_ours(Request(model, 1, lambda: session_options(1)), index))
