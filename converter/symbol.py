"""Read MXNet's Symbol graph from its JSON form, as any release from 0.5 to 2.0 wrote it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from symserve.errors import ConversionError

MAX_NESTING = 32
_UNVERSIONED = 800  # files carry a version from 0.9.0 on
_BATCH_NORMS = ("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm")


@dataclass(eq=False, slots=True)
class Node:
    """An operator, or a variable (an input or a weight) if `op` is "null"."""

    op: str
    name: str
    attrs: dict[str, str] = field(default_factory=dict)
    inputs: list[Edge] = field(default_factory=list, repr=False)
    subgraphs: list[Symbol] = field(default_factory=list, repr=False)

    @property
    def is_variable(self) -> bool:
        return self.op == "null"


class Edge(NamedTuple):
    """One output of a node."""

    node: Node
    output: int = 0


@dataclass
class Symbol:
    #: Those that the heads need, in the order of `ancestors`.
    nodes: list[Node]
    heads: list[Edge]
    #: Saved in MXNet's NumPy mode, where tensors may have no axes and a size of 0 means empty.
    numpy_shapes: bool = False
    #: The release that saved it, such as 10901 for 1.9.1.
    version: int = _UNVERSIONED

    def variables(self) -> list[Node]:
        """In MXNet's order, by which a subgraph's variables are matched to its node's inputs."""
        return [node for node in self.nodes if node.is_variable]


def ancestors(
    heads: Iterable[Edge], inputs_of: Callable[[Node], Sequence[Edge]] = lambda node: node.inputs
) -> list[Node]:
    """The nodes that `heads` need, each after its inputs, in MXNet's depth-first order."""
    done: dict[Node, None] = {}
    entered: set[Node] = set()
    stack: list[tuple[Node | None, Iterable[Edge]]] = [(None, iter(heads))]
    while stack:
        node, edges = stack[-1]
        for edge in edges:
            if edge.node not in done:
                if edge.node in entered:
                    raise ConversionError(f"the graph has a cycle through {edge.node.name!r}")
                entered.add(edge.node)
                stack.append((edge.node, iter(inputs_of(edge.node))))
                break
        else:
            stack.pop()
            if node is not None:
                done[node] = None
    return list(done)


class _StoredNode(msgspec.Struct):
    op: str
    name: str
    inputs: list[list[int]]
    # The key has moved twice, and files from around 0.8 use two at once.
    param: dict[str, str] = {}
    attr: dict[str, str] = {}
    attrs: dict[str, str] = {}
    subgraphs: list[_StoredGraph] = []


class _StoredGraph(msgspec.Struct):
    nodes: list[_StoredNode]
    heads: list[list[int]]
    attrs: dict[str, tuple[str, Any]] = {}


def parse_symbol(data: bytes) -> Symbol:
    try:
        stored = msgspec.json.decode(data.decode("utf-8-sig"), type=_StoredGraph)
    except UnicodeDecodeError:
        raise ConversionError("not an MXNet symbol file: it is not UTF-8 text") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConversionError(f"not an MXNet symbol file: {error}") from None
    _, version = stored.attrs.get("mxnet_version", ("int", _UNVERSIONED))
    _, numpy_shapes = stored.attrs.get("is_np_shape", ("int", 0))
    if not isinstance(version, int):
        raise ConversionError(f"its mxnet_version is {version!r}, which is not a number")
    symbol = _link(stored, version, depth=0)
    symbol.numpy_shapes, symbol.version = bool(numpy_shapes), version
    return symbol


def _link(stored: _StoredGraph, version: int, depth: int) -> Symbol:
    if depth > MAX_NESTING:
        raise ConversionError(f"subgraphs nest more than {MAX_NESTING} deep")
    if not stored.heads:
        raise ConversionError("the graph has no outputs")
    nodes = [Node(raw.op, raw.name, raw.attr | raw.attrs | raw.param) for raw in stored.nodes]

    def edge(entry: list[int], reader: str) -> Edge:
        if len(entry) < 2 or not 0 <= entry[0] < len(nodes) or entry[1] < 0:
            raise ConversionError(f"{reader} refers to {entry}, which is no node's output")
        return Edge(nodes[entry[0]], entry[1])

    for node, raw in zip(nodes, stored.nodes, strict=True):
        node.inputs = [edge(entry, f"node {raw.name!r}") for entry in raw.inputs]
        node.subgraphs = [_link(subgraph, version, depth + 1) for subgraph in raw.subgraphs]
        _upgrade(node, version)
    heads = [edge(entry, "an output") for entry in stored.heads]
    return Symbol(ancestors(heads), heads)


def _upgrade(node: Node, version: int) -> None:
    """Say what an old file means in the terms of the last release, as MXNet does on loading."""
    if node.op in _BATCH_NORMS and len(node.inputs) == 3:
        node.inputs += [Edge(Node("null", f"{node.name}_moving_{s}")) for s in ("mean", "var")]
    if version < 905 and node.op in ("argmax", "argmin") and node.attrs.get("axis") == "-1":
        del node.attrs["axis"]
