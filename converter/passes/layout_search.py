"""Choose a layout for every node, so that as few bytes as possible are transposed.

The graph is seen without its Transpose nodes: each tensor has ports, one for its producer and one
for each reader, and costs one transposition for every further layout among them. A move proposes
to spread one layout outwards from such a tensor. Which nodes should take part is a minimum cut,
so the move sees through fan-outs and diamonds, and it never makes the cost worse.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import onnx_ir as ir

from symserve.converter.passes.editor import Dims, attribute, dims, first, is_constant, op_of
from symserve.converter.passes.layout_rules import Freedom, Labels, arrangement, freedom_of
from symserve.converter.passes.min_cut import source_side
from symserve.converter.passes.permutation import Permutation, compose, identity, reverse

#: What running one more node costs, in elements moved, and the size taken for a free axis.
_NODE_COST, _FREE_SIZE = 4096, 16
_MAX_NODES_IN_MOVE = 2000
_MAX_ROUNDS = 10


@dataclass(eq=False)
class Member:
    """A node, and the layout chosen for it so far."""

    node: ir.Node
    freedom: Freedom | None
    order: Permutation = ()
    ports: list[Port] = field(default_factory=list)


@dataclass(eq=False)
class Tensor:
    """A value, together with all its transpositions."""

    value: ir.Value
    shape: Dims
    #: The producer's comes first.
    ports: list[Port] = field(default_factory=list)

    @property
    def weight(self) -> int:
        return _NODE_COST + math.prod(d if isinstance(d, int) else _FREE_SIZE for d in self.shape)

    def key(self, layout: Permutation) -> Permutation:
        """Layouts with one key are the same in memory: they differ only in axes of size 1."""
        return tuple(axis for axis in layout if self.shape[axis] != 1)


@dataclass(eq=False)
class Port:
    tensor: Tensor
    member: Member | None
    #: Among the node's inputs; None for an output.
    position: int | None
    #: How the original graph transposed the tensor on its way here.
    original: Permutation
    #: None if the port cannot change.
    labels: Labels | None

    def layout(self, order: Permutation | None = None) -> Permutation:
        if self.member is None or self.labels is None:
            return self.original
        return _layout(self.original, tuple(self.labels), order or self.member.order)

    def key(self, order: Permutation | None = None) -> Permutation:
        return self.tensor.key(self.layout(order))

    def order_for(self, layout: Permutation) -> Permutation | None:
        """An order for the node under which this port has that layout, if there is one."""
        if self.member is None or self.member.freedom is None or self.labels is None:
            return None
        wanted = [self.labels[axis] for axis in compose(reverse(self.original), layout)]
        # Labels that this tensor lacks keep their places.
        supply = iter(dict.fromkeys(wanted))
        order = tuple(next(supply) if label in wanted else label for label in self.member.order)
        fits = self.key(order) == self.tensor.key(layout) and self.member.freedom.allows(order)
        return order if fits else None


class Network:
    def __init__(self, graph: ir.Graph) -> None:
        self.members: list[Member] = []
        self.tensors: dict[ir.Value, Tensor] = {}
        #: For each result of a Transpose: the tensor, and the layout in which it holds that.
        self.views: dict[ir.Value, tuple[Tensor, Permutation]] = {}
        for value in graph.inputs:
            self._produce(value, None, None)
        for node in graph.all_nodes():
            if (
                node.graph is graph
                and op_of(node) == "Transpose"
                and (view := self.view(first(node)))
            ):
                order = tuple(attribute(node, "perm", identity(len(view[1]))[::-1]))
                self.views[node.outputs[0]] = view[0], compose(view[1], order)
            else:
                self._connect(node, freedom_of(node) if node.graph is graph else None, graph)

    def improve(self) -> None:
        for _ in range(_MAX_ROUNDS):
            tried: set[tuple[Member, Permutation]] = set()
            moves = (_propose(*seed, tried) for seed in self._seeds())
            if not sum(map(_make_best_part_of, moves)):
                return

    def _seeds(self) -> Iterator[tuple[Tensor, Permutation, Permutation]]:
        for tensor in self.tensors.values():
            layouts = {port.key(): port.layout() for port in tensor.ports}
            for key in layouts:
                yield from (
                    (tensor, key, layout) for other, layout in layouts.items() if other != key
                )

    def view(self, value: ir.Value | None) -> tuple[Tensor, Permutation] | None:
        if value in self.tensors:
            return self.tensors[value], identity(len(self.tensors[value].shape))
        return self.views.get(value) if value is not None else None

    def _connect(self, node: ir.Node, freedom: Freedom | None, graph: ir.Graph) -> None:
        member = Member(node, freedom)
        self.members.append(member)
        inputs, outputs = (freedom.inputs, freedom.outputs) if freedom else ({}, [])
        member.order = tuple(
            sorted({label for each in (*inputs.values(), *outputs) for label in each})
        )
        for position, value in enumerate(node.inputs):
            if view := self.view(value):
                _attach(Port(view[0], member, position, view[1], inputs.get(position)))
        for index, value in enumerate(node.outputs if node.graph is graph else ()):
            self._produce(value, member, outputs[index] if index < len(outputs) else None)

    def _produce(self, value: ir.Value, member: Member | None, labels: Labels | None) -> None:
        if (shape := dims(value)) is not None and not is_constant(value):
            tensor = self.tensors[value] = Tensor(value, shape)
            _attach(Port(tensor, member, None, identity(len(shape)), labels))


@lru_cache(maxsize=4096)
def _layout(original: Permutation, labels: tuple[int, ...], order: Permutation) -> Permutation:
    return compose(original, arrangement(labels, order))


def _attach(port: Port) -> None:
    port.tensor.ports.append(port)
    if port.member:
        port.member.ports.append(port)


def _propose(
    tensor: Tensor, key: Permutation, layout: Permutation, tried: set[tuple[Member, Permutation]]
) -> dict[Member, Permutation]:
    """New orders for the nodes that would have to change, were `key` replaced by `layout`."""
    orders: dict[Member, Permutation] = {}
    queue, seen = deque([(tensor, key, layout)]), {(tensor, key)}
    while queue and len(orders) < _MAX_NODES_IN_MOVE:
        tensor, key, layout = queue.popleft()
        for port in tensor.ports:
            if (member := port.member) is None or member in orders or port.key() != key:
                continue
            if (order := port.order_for(layout)) is None or (member, order) in tried:
                continue
            orders[member] = order
            tried.add((member, order))
            for other in member.ports:
                if other.key(order) != other.key() and (other.tensor, other.key()) not in seen:
                    seen.add((other.tensor, other.key()))
                    queue.append((other.tensor, other.key(), other.layout(order)))
    return orders


def _make_best_part_of(orders: Mapping[Member, Permutation]) -> bool:
    tensors = {port.tensor: None for member in orders for port in member.ports}
    moving = source_side((edge for t in tensors for edge in _edges(t, orders)), "move", "stay")
    for member, order in orders.items():
        if member in moving:
            member.order = order
    return any(member in moving for member in orders)


def _edges(
    tensor: Tensor, orders: Mapping[Member, Permutation]
) -> Iterable[tuple[Hashable, Hashable, float]]:
    """A layout is paid for if a node that has it stays, or if one that would get it moves."""
    changes = [
        (p.member, p.key(), p.key(orders.get(p.member) if p.member else None)) for p in tensor.ports
    ]
    paid_anyway = {old for _, old, new in changes if old == new}
    for member, old, new in changes:
        if old not in paid_anyway:
            yield (tensor, old, "kept"), member, math.inf
        if new not in paid_anyway:
            yield member, (tensor, new, "made"), math.inf
    for key in dict.fromkeys(old for _, old, _ in changes if old not in paid_anyway):
        yield "move", (tensor, key, "kept"), tensor.weight
    for key in dict.fromkeys(new for _, _, new in changes if new not in paid_anyway):
        yield (tensor, key, "made"), "stay", tensor.weight
