"""Open an onnxruntime session on the device that was asked for, and on no other."""

import ctypes
import sys

import onnxruntime

from symserve.device import Device
from symserve.errors import ModelError
from symserve.ops.engine import ENGINE_ERRORS, engine_message, session_options

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def open_session(
    model: str | bytes, device: Device, threads: int, *, optimize: bool = True
) -> tuple[onnxruntime.InferenceSession, Device]:
    """The session, and the device that it runs on."""
    options = session_options(threads, optimize=optimize)
    if device.kind == "cpu":
        return _open(model, options, [CPU]), device
    try:
        return _open_on_gpu(model, options, device.id), Device("cuda", device.id)
    except ModelError:
        if device.kind == "cuda":
            raise
        return _open(model, options, [CPU]), Device("cpu")


def has_cuda_driver() -> bool:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuInit(0) == 0)


def _open_on_gpu(
    model: str | bytes, options: onnxruntime.SessionOptions, index: int
) -> onnxruntime.InferenceSession:
    if CUDA not in onnxruntime.get_available_providers():
        raise ModelError(f"cannot use cuda:{index}: this onnxruntime was built without CUDA")
    if not has_cuda_driver():
        raise ModelError(f"cannot use cuda:{index}: there is no NVIDIA driver, or no GPU")
    # TF32 would silently round float32 products to 10 bits.
    session = _open(model, options, [(CUDA, {"device_id": index, "use_tf32": 0}), CPU])
    if CUDA not in session.get_providers():  # onnxruntime only logs this, and takes the CPU
        raise ModelError(f"cannot use cuda:{index}: the CUDA or cuDNN libraries did not load")
    return session


def _open(
    model: str | bytes, options: onnxruntime.SessionOptions, providers: list[object]
) -> onnxruntime.InferenceSession:
    try:
        return onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
    except ENGINE_ERRORS as error:
        raise ModelError(f"onnxruntime cannot load it: {engine_message(error)}") from None
