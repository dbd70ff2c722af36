"""Open an onnxruntime session on the device that was asked for, and on no other."""

import contextlib
import io
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import onnxruntime

from symserve.arrays import Array
from symserve.device import Device
from symserve.errors import ModelError
from symserve.ops import driver
from symserve.ops.cpu import ACCELERATORS
from symserve.ops.custom import schemas
from symserve.ops.custom.claimants import CPU_KERNELS, NUMPY_BODIES, cuda_kernels
from symserve.ops.custom.definition import DOMAIN
from symserve.ops.engine import ENGINE_ERRORS, engine_message, session_options
from symserve.ops.execution_provider import Attachment, Claim, Provider
from symserve.ops.plugins import HOW_TO_LOAD, LIBRARIES, load_plugins
from symserve.ops.selector import CLAIMANTS, Claimant

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
OUR_CPU = Provider("SymserveCPUExecutionProvider", domain=schemas.domain)
_UNTYPED = re.compile(r"output arg \((.*?)\) type inference failed")
_UNKNOWN_OPERATOR = re.compile(r"(\S*):(\S+)\(-?\d+\) is not a registered function/op")


class Engine(onnxruntime.InferenceSession):  # type: ignore[misc]
    """A session, with the compiled groups that its runs call."""

    attachments: Sequence[Attachment] = ()
    #: Why `auto` chose its device, if it did the choosing.
    choice: str | None = None

    def run_unchecked(self, outputs: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        """`run`, less its checks in Python, which take half as long as a small model does."""
        return self._sess.run(outputs, feed, None)  # type: ignore[no-any-return]

    @property
    def claims(self) -> list[Claim]:
        return [claim for attachment in self.attachments for claim in attachment.claims]


class _Request(NamedTuple):
    model: str | bytes
    threads: int
    new_options: Callable[[], onnxruntime.SessionOptions]
    selectors: Sequence[Claimant] = ()


def open_session(
    model: str | bytes,
    device: Device,
    threads: int,
    *,
    optimize: bool = True,
    accelerate: bool = False,
    selectors: bool = True,
    adjust: Callable[[onnxruntime.SessionOptions], None] = lambda options: None,
) -> tuple[Engine, Device]:
    """The session, and the device that it runs on. selectors: whether users' own take part."""
    load_plugins()

    def new_options() -> onnxruntime.SessionOptions:
        adjust(options := session_options(threads, optimize=optimize))
        return options

    request = _Request(model, threads, new_options, [*CLAIMANTS.values()] if selectors else ())
    choice = None
    if device.kind != "cpu":
        try:
            engine = _open_on_gpu(request, device.id)
            engine.choice = "the GPU can run it" if device.kind == "auto" else None
            return engine, Device("cuda", device.id)
        except ModelError as error:
            if device.kind == "cuda":
                raise ModelError(f"cannot use {device}: {error}") from error.__cause__
            choice = str(error)
    engine = _open_on_cpu(request, ACCELERATORS if accelerate else ())
    engine.choice = choice
    return engine, Device("cpu")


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


def _open_on_cpu(request: _Request, accelerators: Sequence[Claimant]) -> Engine:
    options = request.new_options()
    if OUR_CPU.obstacle() and not request.selectors:
        return _open(request.model, options, [CPU])
    claimants = [*request.selectors, NUMPY_BODIES, CPU_KERNELS, *accelerators]
    with OUR_CPU.attached(options, claimants, request.threads) as attachment:
        engine = _open(request.model, options)
        engine.attachments = [attachment]
    return engine


def _open_on_gpu(request: _Request, index: int) -> Engine:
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
            engine = _open(request.model, options)
        except ModelError as plain:
            raise plain if OUR_CPU.obstacle() else error from error.__cause__
    if CUDA not in engine.get_providers():  # onnxruntime may only log this, and take the CPU
        raise ModelError("the CUDA or cuDNN libraries did not load")
    if any(claim.provider == our_cuda(index).name for claim in engine.claims):
        _check_kernels(index)
    return engine


def _open_with_ours(request: _Request, index: int) -> Engine:
    """Providers choose in this order. Ours for CUDA follows onnxruntime's, whose allocator, stream
    and copies then serve both, as they serve TensorRT's provider."""
    options, claimants = request.new_options(), [*request.selectors, NUMPY_BODIES]
    with OUR_CPU.attached(options, claimants, request.threads) as on_host:
        _add_cuda(options, index)
        with our_cuda(index).attached(options, [cuda_kernels(index)], request.threads) as on_gpu:
            engine = _open(request.model, options)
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

    self_check(lambda model: _open_with_ours(_Request(model, 1, lambda: session_options(1)), index))


def _open(
    model: str | bytes, options: onnxruntime.SessionOptions, providers: list[str] | None = None
) -> Engine:
    try:
        for library in LIBRARIES:
            options.register_custom_ops_library(str(library))
        return Engine(model, options, providers, enable_fallback=False)
    except ENGINE_ERRORS as error:
        cause = engine_message(error)
    if untyped := _UNTYPED.search(cause):
        cause += f" (if {untyped[1]!r} comes from a custom operator, the model must state its type)"
    if not (unknown := _UNKNOWN_OPERATOR.search(cause)):
        raise ModelError(f"onnxruntime cannot load it: {cause}")
    domain, name = unknown.groups()
    if domain == DOMAIN and (obstacle := OUR_CPU.obstacle()):
        raise ModelError(f"it needs the custom operator {name}, but {obstacle}")
    name = name if domain == DOMAIN else f"{domain}:{name}"
    raise ModelError(f"it needs the operator {name}, which is not loaded; {HOW_TO_LOAD}")
