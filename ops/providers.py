"""Open an onnxruntime session on the device that was asked for, and on no other."""

import ctypes
import sys
from collections.abc import Callable

import onnxruntime

from symserve.device import Device
from symserve.errors import ModelError
from symserve.ops.cpu import ACCELERATORS
from symserve.ops.engine import ENGINE_ERRORS, engine_message, session_options
from symserve.ops.execution_provider import Attachment, Claim, Provider
from symserve.ops.plugins import LIBRARIES, load_plugins
from symserve.ops.selector import CLAIMANTS

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
OUR_CPU = Provider("SymserveCPUExecutionProvider")


class Engine(onnxruntime.InferenceSession):  # type: ignore[misc]
    """A session, with the compiled groups that its runs call."""

    attachments: tuple[Attachment, ...] = ()

    @property
    def claims(self) -> list[Claim]:
        return [claim for attachment in self.attachments for claim in attachment.claims]


def open_session(
    model: str | bytes,
    device: Device,
    threads: int,
    *,
    optimize: bool = True,
    accelerate: bool = False,
    adjust: Callable[[onnxruntime.SessionOptions], None] = lambda options: None,
) -> tuple[Engine, Device]:
    """The session, and the device that it runs on."""
    load_plugins()

    def new_options() -> onnxruntime.SessionOptions:
        adjust(options := session_options(threads, optimize=optimize))
        return options

    if device.kind != "cpu":
        try:
            return _open_on_gpu(model, new_options(), device.id), Device("cuda", device.id)
        except ModelError:
            if device.kind == "cuda":
                raise
    options = new_options()
    if OUR_CPU.obstacle():
        return _open(model, options, [CPU]), Device("cpu")
    claimants = [*CLAIMANTS.values(), *(ACCELERATORS if accelerate else ())]
    with OUR_CPU.attached(options, claimants, threads) as attachment:
        engine = _open(model, options, None)
        engine.attachments = (attachment,)
    return engine, Device("cpu")


def has_cuda_driver() -> bool:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuInit(0) == 0)


def _open_on_gpu(model: str | bytes, options: onnxruntime.SessionOptions, index: int) -> Engine:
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
    model: str | bytes, options: onnxruntime.SessionOptions, providers: list[object] | None
) -> Engine:
    try:
        for library in LIBRARIES:
            options.register_custom_ops_library(str(library))
        return Engine(model, options, providers, enable_fallback=False)
    except ENGINE_ERRORS as error:
        raise ModelError(f"onnxruntime cannot load it: {engine_message(error)}") from None
