"""The graph that onnxruntime shows to a provider, after its own first optimizations.

Types, attributes and constants are read on demand, and only while the call that was given the
graph lasts: a selector or a compiler copies what it needs.
"""

import ctypes
import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from symserve.arrays import Array
from symserve.errors import ModelError
from symserve.ops import abi
from symserve.ops.abi import Api

_INT, _INTS, _FLOAT, _FLOATS, _STRING, _STRINGS, _GRAPH, _TENSOR = range(1, 9)


class Reading:
    """Whether onnxruntime's graph is still there. Reading it afterwards would be a crash."""

    is_open = True

    def __enter__(self) -> "Reading":
        return self

    def __exit__(self, *_: object) -> None:
        self.is_open = False

    def checked(self, handle: int) -> int:
        if not self.is_open:
            raise ModelError("a node or value was used after its group was compiled")
        return handle


class Value:
    def __init__(self, name: str, handle: int, reading: Reading) -> None:
        self.name, self._handle, self._reading = name, handle, reading
        self.producer: Node | None = None
        self.consumers: list[Node] = []

    def __repr__(self) -> str:
        return f"Value({self.name!r})"

    @cached_property
    def dtype(self) -> np.dtype[Any] | None:
        """None if it is not a tensor of a type that NumPy has."""
        return abi.DTYPES.get(Api.GetTensorElementType.get(self._type)) if self._type else None

    @cached_property
    def shape(self) -> tuple[int | str | None, ...] | None:
        """As far as it is known ahead. A name or None is a free axis."""
        if not (self._type and Api.TensorTypeAndShape_HasShape.raw(self._type) & 1):
            return None
        rank = Api.GetDimensionsCount.get(self._type)
        sizes, names = (ctypes.c_int64 * rank)(), (ctypes.c_size_t * rank)()
        Api.GetDimensions(self._type, sizes, rank)
        Api.GetSymbolicDimensions(self._type, names, rank)
        pairs = zip(sizes, names, strict=True)
        return tuple(size if size >= 0 else abi.text(name) or None for size, name in pairs)

    @cached_property
    def is_constant(self) -> bool:
        return not self.producer and bool(self._ask(Api.ValueInfo_IsConstantInitializer))

    @property
    def is_graph_output(self) -> bool:
        return bool(self._ask(Api.ValueInfo_IsGraphOutput))

    def constant(self) -> Array:
        """A copy of a constant's contents."""
        return self.peek().copy()

    def peek(self) -> Array:
        """A constant's contents where they lie, which is freed with the graph."""
        if not self.is_constant:
            raise ModelError(f"{self.name!r} is not a constant")
        return abi.tensor_view(self._ask(Api.ValueInfo_GetInitializerValue))

    @property
    def _type(self) -> int:
        described = self._ask(Api.GetValueInfoTypeInfo)
        return described and Api.CastTypeInfoToTensorInfo.get(described)

    def _ask(self, question: Api) -> int:
        return question.get(self._reading.checked(self._handle))


class Node:
    def __init__(self, op_type: str, handle: int = 0, reading: Reading | None = None) -> None:
        self.op_type, self._handle, self._reading = op_type, handle, reading or Reading()
        #: None for one that is omitted.
        self.inputs: list[Value | None] = []
        self.outputs: list[Value | None] = []
        #: The nodes that feed it, through a subgraph of its own too, and those that it feeds.
        self.producers: list[Node] = []
        self.consumers: list[Node] = []
        #: For selectors to remember what they have worked out.
        self.notes: dict[object, Any] = {}

    def __repr__(self) -> str:
        return f"Node({self.op_type!r})"

    @property
    def handle(self) -> int:
        return self._reading.checked(self._handle)

    @cached_property
    def name(self) -> str:
        return abi.text(Api.Node_GetName.get(self.handle))

    @cached_property
    def domain(self) -> str:
        """Empty for a standard operator."""
        return abi.text(Api.Node_GetDomain.get(self.handle))

    @cached_property
    def since_version(self) -> int:
        return Api.Node_GetSinceVersion.get(self.handle)

    @property
    def is_assigned(self) -> bool:
        """Whether a provider before this one took it."""
        return bool(abi.text(Api.Node_GetEpName.get(self.handle)))

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """With the operator's defaults. Lists are tuples, and a subgraph is None."""
        handles = abi.listed(Api.Node_GetNumAttributes, Api.Node_GetAttributes, self.handle)
        return {abi.text(Api.OpAttr_GetName.get(h)): _attribute(h) for h in handles}


class Group(NamedTuple):
    """Nodes that will run as one."""

    #: Each stands after those that feed it.
    nodes: Sequence[Node]
    #: What each run receives, in order. Constants are among them only for a custom operator.
    inputs: Sequence[Value]
    #: What each run must produce, in order.
    outputs: Sequence[Value]


def read_nodes(graph: int, reading: Reading) -> list[Node]:
    """In topological order."""
    values: dict[str, Value] = {}

    def value(handle: int) -> Value | None:
        name = handle and abi.text(Api.GetValueInfoName.get(handle))
        if name and name not in values:
            values[name] = Value(name, handle, reading)
        return values[name] if name else None

    nodes = []
    for handle in abi.listed(Api.Graph_GetNumNodes, Api.Graph_GetNodes, graph):
        node = Node(abi.text(Api.Node_GetOperatorType.get(handle)), handle, reading)
        node.inputs, node.outputs = (list(map(value, side)) for side in _ends(handle))
        implicit = abi.listed(Api.Node_GetNumImplicitInputs, Api.Node_GetImplicitInputs, handle)
        for source in dict.fromkeys(filter(None, [*node.inputs, *map(value, implicit)])):
            source.consumers.append(node)
        for result in filter(None, node.outputs):
            result.producer = node
        nodes.append(node)
    for node in nodes:
        fed = (consumer for result in node.outputs if result for consumer in result.consumers)
        node.consumers = list(dict.fromkeys(fed))
        for consumer in node.consumers:
            consumer.producers.append(node)
    return _in_order(nodes)


def read_group(graph: int, fused_node: int, reading: Reading) -> Group:
    nodes = read_nodes(graph, reading)
    values = {value.name: value for node in nodes for value in node.inputs + node.outputs if value}
    inputs, outputs = (
        [values[abi.text(Api.GetValueInfoName.get(handle))] for handle in side]
        for side in _ends(fused_node)
    )
    return Group(nodes, inputs, outputs)


def boundary(nodes: Iterable[Node]) -> tuple[list[Value], list[Value]]:
    """The values that would enter these nodes at run time, and those that would leave them."""
    inside = dict.fromkeys(nodes)
    read = dict.fromkeys(value for node in inside for value in node.inputs if value)
    made = [value for node in inside for value in node.outputs if value]
    return (
        [v for v in read if v.producer not in inside and not v.is_constant],
        [v for v in made if v.is_graph_output or any(c not in inside for c in v.consumers)],
    )


def _ends(node: int) -> tuple[list[int], list[int]]:
    return (
        abi.listed(Api.Node_GetNumInputs, Api.Node_GetInputs, node),
        abi.listed(Api.Node_GetNumOutputs, Api.Node_GetOutputs, node),
    )


def _in_order(nodes: list[Node]) -> list[Node]:
    """onnxruntime lists nodes as they were added, and its rewrites add theirs at the end."""
    places = {node: place for place, node in enumerate(nodes)}
    waiting = Counter(consumer for node in nodes for consumer in node.consumers)
    ready, ordered = [places[node] for node in nodes if not waiting[node]], []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for consumer in ordered[-1].consumers:
            waiting[consumer] -= 1
            if not waiting[consumer]:
                heapq.heappush(ready, places[consumer])
    return ordered


def _attribute(handle: int) -> Any:
    kind = Api.OpAttr_GetType.get(handle)
    if kind == _TENSOR:
        tensor = Api.OpAttr_GetTensorAttributeAsOrtValue.get(handle)
        try:
            return abi.tensor_view(tensor).copy()
        finally:
            Api.ReleaseValue.raw(tensor)
    if not _INT <= kind < _GRAPH:
        return None
    size = ctypes.c_size_t()
    # Given no room, it fails and says how much it needs.
    Api.ReleaseStatus.raw(Api.ReadOpAttr.raw(handle, kind, None, 0, ctypes.byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
    Api.ReadOpAttr.get(handle, kind, buffer, size.value)
    if kind in (_STRING, _STRINGS):
        text = buffer.raw.decode(errors="surrogateescape")
        return text if kind == _STRING else tuple(text.split("\0")[:-1])
    numbers = np.frombuffer(buffer.raw, np.int64 if kind <= _INTS else np.float32).tolist()
    return numbers[0] if kind in (_INT, _FLOAT) else tuple(numbers)
