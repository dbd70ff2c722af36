"""An onnxruntime plugin provider, whose choice of nodes and whose compilers are Python."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import onnxruntime

import symserve
from symserve.errors import ModelError
from symserve.ops import abi, shim
from symserve.ops.abi import Api, EpApi, address_of, put, returning, word
from symserve.ops.attachment import Attachment
from symserve.ops.engine import ENGINE_ERRORS, engine_message
from symserve.ops.selector import Claimant

_CPU_DEVICE, _GPU, _NVIDIA = 0, 1, 0x10DE
_REFUSALS: tuple[type[Exception], ...] = (OSError, *ENGINE_ERRORS)
_registering = threading.Lock()


class Provider:
    """It is registered once, and shared by all sessions. Nothing of it is ever released."""

    def __init__(
        self, name: str, *, gpu: int | None = None, domain: Callable[[str], int] | None = None
    ) -> None:
        """gpu: where its nodes' tensors lie. domain: the schemas that it adds to a session."""
        self.name, self._gpu, self._domain = name, gpu, domain
        # onnxruntime builds a session on the thread that asked for it.
        self._building: ContextVar[Attachment] = ContextVar(name)
        self._devices: list[Any] | str | None = None

    def obstacle(self) -> str | None:
        """Why it cannot be used here, if it cannot."""
        with _registering:
            if self._devices is None:
                with abi.signals_deferred():
                    self._devices = self._register()
        return self._devices if isinstance(self._devices, str) else None

    @contextmanager
    def attached(
        self, options: onnxruntime.SessionOptions, claimants: Sequence[Claimant], threads: int
    ) -> Iterator[Attachment]:
        """Build the session from these options within the block."""
        if obstacle := self.obstacle():
            raise ModelError(f"{self.name} cannot load: {obstacle}")
        attachment = Attachment(self.name, claimants, threads)
        token = self._building.set(attachment)
        try:
            with abi.signals_deferred():
                options.add_provider_for_devices(self._devices, {})
                yield attachment
        except ModelError:
            if attachment.error is None:
                raise
        finally:
            self._building.reset(token)
        attachment.check()

    def _register(self) -> list[Any] | str:
        if sys.platform != "linux" or sys.maxsize < 1 << 32:
            return "Symserve's providers need 64-bit Linux"
        major, minor = map(int, onnxruntime.__version__.split(".")[:2])
        if major != 1 or minor < abi.VERSION:  # to ask it for a later interface is a crash
            return f"onnxruntime {onnxruntime.__version__} lacks version {abi.VERSION} of the C API"

        def create(_name: int, base: int, _logger: int, out: int, _room: int, count: int) -> None:
            abi.bind(base)
            put(out, address_of(abi.forever(self._factory())))
            put(count, 1)

        try:
            exports = {"CreateEpFactories": abi.callback(create), "ReleaseEpFactory": abi.nothing()}
            key = self.name if self._gpu is None else f"{self.name}:{self._gpu}"
            onnxruntime.register_execution_provider_library(key, shim.library(**exports))
        except _REFUSALS as error:
            return engine_message(error)
        # Each GPU has a provider of this name, and the newest is listed last.
        return [each for each in onnxruntime.get_ep_devices() if each.ep_name == self.name][-1:]

    def _factory(self) -> abi.OrtEpFactory:
        def offer(factory: int, hardware: int, count: int, out: int, _room: int, made: int) -> None:
            devices = (word(hardware, index) for index in range(count))
            cpu = next(d for d in devices if Api.HardwareDevice_Type.raw(d) & 0xFF == _CPU_DEVICE)
            # In a container onnxruntime may find no GPU. Only the memory says where nodes run.
            put(out, device := EpApi.CreateEpDevice.get(factory, cpu, None, None))
            put(made, 1)
            if self._gpu is not None:
                memory = Api.CreateMemoryInfo_V2.get(b"Cuda", _GPU, _NVIDIA, self._gpu, 0, 0, 0)
                EpApi.EpDevice_AddAllocatorInfo(device, memory)

        def list_domains(_self: int, out: int, _count: int) -> None:
            if self._domain:
                put(out, self._domain(self.name))

        ep = address_of(abi.forever(self._ep()))
        return abi.OrtEpFactory(
            GetName=returning(self.name),
            GetVendor=returning("Symserve"),
            GetVendorId=abi.nothing(),
            GetVersion=returning(symserve.__version__),
            GetSupportedDevices=offer,
            CreateEp=lambda _self, _devices, _facts, _count, _options, _logger, out: put(out, ep),
            ReleaseEp=abi.nothing(),
            CreateAllocator=lambda _self, _memory, _options, out: put(out, 0),
            ReleaseAllocator=abi.nothing(),
            CreateDataTransfer=lambda _self, out: put(out, 0),
            IsStreamAware=abi.nothing(),
            CreateSyncStreamForDevice=lambda _self, _device, _options, out: put(out, 0),
            GetNumCustomOpDomains=lambda _self, out: put(out, bool(self._domain)),
            GetCustomOpDomains=list_domains,
        )

    def _ep(self) -> abi.OrtEp:
        def choose(_self: int, graph: int, support: int) -> None:
            self._for_session(Attachment.choose, graph, support)

        def compile_(_self: int, graphs: int, nodes: int, count: int, out: int, _: int) -> None:
            for index in range(count):
                self._for_session(Attachment.compile, word(graphs, index), word(nodes, index))
                put(out, compute_info(), index)

        def create_state(_self: int, context: int, out: int) -> None:
            name = abi.text(EpApi.NodeComputeContext_NodeName.raw(context))
            put(out, self._for_session(Attachment.state_of, name))

        @cache
        def compute_info() -> int:
            from symserve.ops.dispatch import compute_function

            info = abi.OrtNodeComputeInfo(
                CreateState=create_state, Compute=compute_function(), ReleaseState=abi.nothing()
            )
            return address_of(abi.forever(info))

        return abi.OrtEp(
            GetName=returning(self.name),
            GetCapability=choose,
            Compile=compile_,
            ReleaseNodeComputeInfos=abi.nothing(),
        )

    def _for_session(self, method: Callable[..., Any], *arguments: object) -> Any:
        attachment = self._building.get()
        try:
            return method(attachment, *arguments)
        except BaseException as error:
            attachment.error = attachment.error or error
            raise
