"""An onnxruntime plugin provider, whose choice of nodes and whose compilers are Python."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import onnxruntime

import symserve
from symserve.errors import ModelError
from symserve.ops import abi, shim
from symserve.ops.abi import Api, EpApi, address_of, put, returning, word
from symserve.ops.engine import ENGINE_ERRORS, engine_message
from symserve.ops.graph import Group, Node, Reading, read_group, read_nodes
from symserve.ops.program import OnArrays, Planner, Program, PythonFunction, Shape, blaming
from symserve.ops.selector import Claimant, Partition

if TYPE_CHECKING:
    from symserve.ops.dispatch import Runner, Scratch

_CPU_DEVICE, _GPU, _NVIDIA = 0, 1, 0x10DE
_REFUSALS: tuple[type[Exception], ...] = (OSError, *ENGINE_ERRORS)
_registering = threading.Lock()


class Claim(NamedTuple):
    """A group that one of our providers runs."""

    provider: str
    selector: str
    #: The operator, the name and the first output of each node.
    nodes: list[tuple[str, str, str]]


class Attachment:
    """A provider's part in one session. It holds the compiled groups, so the session holds it."""

    def __init__(self, provider: str, claimants: Sequence[Claimant], threads: int) -> None:
        self._provider, self._claimants, self._threads = provider, claimants, threads
        self.claims: list[Claim] = []
        self.error: BaseException | None = None
        #: The groups that are not yet compiled, by the names of their results.
        self._promised: dict[frozenset[str], list[Claimant]] = {}
        self._runners: list[Runner] = []
        self._unstarted: dict[str, list[Runner]] = {}
        self._scratch: Scratch | None = None

    def choose(self, graph: int, support: int) -> None:
        with Reading() as reading:
            nodes = read_nodes(graph, reading)
            partition = Partition(nodes, [node for node in nodes if node.is_assigned])
            for claimant in (c for c in self._claimants if len(nodes) <= c.largest_graph):
                options = abi.OrtNodeFusionOptions(abi.VERSION, not claimant.is_operator)
                with blaming(claimant.name):
                    groups = partition.claim(claimant.selector)
                for group in groups:
                    self._promised.setdefault(_results(group), []).append(claimant)
                    handles = (ctypes.c_size_t * len(group))(*(node.handle for node in group))
                    add = EpApi.EpGraphSupportInfo_AddNodesToFuse
                    add(support, handles, len(group), ctypes.byref(options))

    def compile(self, graph: int, fused_node: int) -> None:
        from symserve.ops.dispatch import Runner, Scratch  # loads LLVM

        self._scratch = self._scratch or Scratch()
        with Reading() as reading:
            group = read_group(graph, fused_node, reading)
            claimant = self._promised[_results(group.nodes)].pop(0)
            first = group.nodes[0]
            label = f"{first.op_type} {first.name!r}" if claimant.is_operator else claimant.name
            with blaming(label := label.removesuffix(" ''")):
                planner = _Labelled(_as_planner(claimant.compile(group), group), label)
            members = [(n.op_type, n.name, next(filter(None, n.outputs)).name) for n in group.nodes]
        self.claims.append(Claim(self._provider, claimant.name, members))
        self._runners.append(Runner(planner, len(group.inputs), self._threads, self._scratch))
        name = abi.text(Api.Node_GetName.get(fused_node))
        self._unstarted.setdefault(name, []).append(self._runners[-1])

    def state_of(self, fused_node_name: str) -> int:
        return address_of(self._unstarted[fused_node_name].pop(0).state)

    def check(self) -> None:
        """onnxruntime only logs a failure to choose, and carries on without us."""
        if self.error is None and (lost := [c[0].name for c in self._promised.values() if c]):
            raise ModelError(f"onnxruntime did not accept a group of the selector {lost[0]}")
        if isinstance(self.error, Exception):
            raise ModelError(abi.describe(self.error)) from self.error
        if self.error:
            raise self.error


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


def _results(nodes: Sequence[Node]) -> frozenset[str]:
    return frozenset(value.name for node in nodes for value in node.outputs if value)


def _as_planner(compiled: object, group: Group) -> Planner:
    if isinstance(compiled, Planner):
        return compiled
    if not callable(compiled):
        raise ModelError(f"its compiler returned {compiled!r:.60}, which is not a function")
    return OnArrays(compiled, group)


class _Labelled(Planner):
    """Says whose error it is."""

    def __init__(self, planner: Planner, label: str) -> None:
        self._planner, self._label = planner, label

    def plan(self, shapes: Sequence[Shape], threads: int) -> Program:
        with blaming(self._label):
            program = self._planner.plan(shapes, threads)
        for step in program.steps:
            if isinstance(step.holds, PythonFunction):
                step.holds.label = self._label
        return program
