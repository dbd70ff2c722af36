"""What a provider does for one session: choose groups, compile them, and keep them alive."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from symserve.errors import ModelError
from symserve.ops import abi
from symserve.ops.abi import Api, EpApi, address_of
from symserve.ops.graph import Group, Node, Reading, read_group, read_nodes
from symserve.ops.program import OnArrays, Planner, Program, PythonFunction, Shape, blaming
from symserve.ops.selector import Claimant, Partition

if TYPE_CHECKING:
    from symserve.ops.dispatch import Runner, Scratch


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
        #: The latest graph's groups that are not yet compiled, by the names of their results.
        self._promised: dict[frozenset[str], Claimant] = {}
        #: By the name of the fused node, which onnxruntime numbers through the whole model.
        self._runners: dict[str, Runner] = {}
        self._scratch: Scratch | None = None

    def choose(self, graph: int, support: int) -> None:
        # Before it inlines a model's functions, onnxruntime asks with no intent to compile.
        self._promised.clear()
        with Reading() as reading:
            nodes = read_nodes(graph, reading)
            partition = Partition(nodes, [node for node in nodes if node.is_assigned])
            for claimant in (c for c in self._claimants if len(nodes) <= c.largest_graph):
                options = abi.OrtNodeFusionOptions(abi.VERSION, not claimant.is_operator)
                with blaming(claimant.name):
                    groups = partition.claim(claimant.selector)
                for group in groups:
                    self._promised[_results(group)] = claimant
                    handles = (ctypes.c_size_t * len(group))(*(node.handle for node in group))
                    add = EpApi.EpGraphSupportInfo_AddNodesToFuse
                    add(support, handles, len(group), ctypes.byref(options))

    def compile(self, graph: int, fused_node: int) -> None:
        from symserve.ops.dispatch import Runner, Scratch  # loads LLVM

        self._scratch = self._scratch or Scratch()
        with Reading() as reading:
            group = read_group(graph, fused_node, reading)
            claimant = self._promised.pop(_results(group.nodes))
            first = group.nodes[0]
            label = f"{first.op_type} {first.name!r}" if claimant.is_operator else claimant.name
            with blaming(label := label.removesuffix(" ''")):
                planner = _Labelled(_as_planner(claimant.compile(group), group), label)
            members = [(n.op_type, n.name, next(filter(None, n.outputs)).name) for n in group.nodes]
        self.claims.append(Claim(self._provider, claimant.name, members))
        if (name := abi.text(Api.Node_GetName.get(fused_node))) in self._runners:
            raise ModelError(f"onnxruntime gave two groups the name {name}")
        self._runners[name] = Runner(planner, len(group.inputs), self._threads, self._scratch)

    def state_of(self, fused_node_name: str) -> int:
        return address_of(self._runners[fused_node_name].state)

    def check(self) -> None:
        """onnxruntime only logs a failure to choose, and carries on without us."""
        if self.error is None and (lost := [c.name for c in self._promised.values()]):
            raise ModelError(f"onnxruntime did not accept a group of the selector {lost[0]}")
        if isinstance(self.error, Exception):
            raise ModelError(abi.describe(self.error)) from self.error
        if self.error:
            raise self.error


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
