"""Open an onnxruntime session on the device that was asked for, and on no other."""

import logging
from collections.abc import Callable, Sequence

import onnxruntime

from symserve.device import Device
from symserve.errors import ModelError
from symserve.ops.cpu import ACCELERATORS, GUARD
from symserve.ops.custom.claimants import CPU_KERNELS, NUMPY_BODIES
from symserve.ops.engine import session_options
from symserve.ops.gpu import open_on_gpu
from symserve.ops.loading import CPU, OUR_CPU, Engine, Request, load
from symserve.ops.plugins import load_plugins
from symserve.ops.selector import CLAIMANTS, Claimant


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

    request = Request(model, threads, new_options, [*CLAIMANTS.values()] if selectors else ())
    choice = None
    if device.kind != "cpu":
        try:
            engine = open_on_gpu(request, device.id)
            engine.choice = "the GPU can run it" if device.kind == "auto" else None
            return engine, Device("cuda", device.id)
        except ModelError as error:
            if device.kind == "cuda":
                raise ModelError(f"cannot use {device}: {error}") from error.__cause__
            choice = str(error)
    engine = _open_accelerated(request) if accelerate else _open_on_cpu(request, ())
    engine.choice = choice
    return engine, Device("cpu")


def _open_accelerated(request: Request) -> Engine:
    """Acceleration is never the reason why a model does not load."""
    try:
        return _open_on_cpu(request, ACCELERATORS)
    except ModelError as error:
        cause = str(error)
    engine = _open_on_cpu(request, ())
    logging.getLogger("symserve").warning("the model runs without acceleration: %s", cause)
    return engine


def _open_on_cpu(request: Request, accelerators: Sequence[Claimant]) -> Engine:
    options = request.new_options()
    if OUR_CPU.obstacle() and not request.selectors:
        return load(request.model, options, [CPU])
    claimants = [*request.selectors, NUMPY_BODIES, CPU_KERNELS, *accelerators, GUARD]
    with OUR_CPU.attached(options, claimants, request.threads) as attachment:
        engine = load(request.model, options)
        engine.attachments = [attachment]
    return engine
