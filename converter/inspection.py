"""Describe a checkpoint or an ONNX file: its ends, its layers, and what would stop a conversion."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from symserve.converter import Conversion, assemble, errors_naming
from symserve.converter.checkpoint import read_checkpoint
from symserve.converter.onnx_source import infer_shapes
from symserve.converter.options import Options
from symserve.converter.outputs import edge_name
from symserve.converter.placement import Placement
from symserve.converter.plan import Plan
from symserve.converter.reader import read_model
from symserve.converter.registry import needed_inputs, output_names
from symserve.converter.symbol import Edge, Node
from symserve.converter.translate import obstacles
from symserve.errors import ConversionError


@dataclass
class Tensor:
    name: str
    #: None where an obstacle keeps it from being known.
    dtype: str | None = None
    shape: list[int | str | None] | None = None


@dataclass
class Layer:
    name: str
    op: str
    outputs: list[Tensor]
    parameters: int


@dataclass
class Report:
    format: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    layers: list[Layer]
    parameters: int
    obstacles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    providers: list[Placement] = field(default_factory=list)


def inspect_checkpoint(path: Path, options: Options) -> tuple[Report, Conversion | None]:
    """With the conversion so far, if nothing is in its way."""
    with errors_naming(path):
        plan = Plan(read_checkpoint(path, options.params), options)
    heads, nodes, inputs = plan.heads, plan.nodes, plan.inputs
    found, notes = plan.obstacles(), plan.notes()
    if found:
        plan.aim_at(_before_obstacles(plan))
    known, conversion = {}, None
    try:
        lowered = plan.lower()
        known, conversion = lowered.layers, None if found else assemble(plan, lowered)
    except ConversionError as error:
        found.append(str(error))

    def tensor(edge: Edge) -> Tensor:
        for dtype, shape in known.get(edge.node, [])[edge.output : edge.output + 1]:
            return Tensor(
                edge_name(edge), dtype.name, [d if isinstance(d, int) else str(d) for d in shape]
            )
        return Tensor(edge_name(edge))

    def parameters(candidates: Iterable[Node]) -> int:
        names = {node.name for node in candidates if node.is_variable} & plan.weights
        return sum(plan.checkpoint.weights[name].size for name in names)

    layers = [
        Layer(
            node.name,
            node.op,
            [tensor(Edge(node, index)) for index in range(len(output_names(node)))],
            parameters(edge.node for edge in node.inputs),
        )
        for node in nodes
        if not node.is_variable
    ]
    ends = [tensor(Edge(node)) for node in inputs], list(map(tensor, heads))
    return Report("mxnet", *ends, layers, parameters(nodes), found, notes), conversion


def _before_obstacles(plan: Plan) -> list[Edge]:
    """Every layer that can be lowered, so that at least their shapes can be shown."""
    missing, blocked = set(plan.missing), set[Node]()
    for node in plan.nodes:
        absent = node.is_variable and node.name in missing
        if absent or obstacles([node]) or any(e.node in blocked for e in needed_inputs(node)):
            blocked.add(node)
    return [Edge(node) for node in plan.nodes if node not in blocked and not node.is_variable]


def inspect_onnx(path: Path) -> Report:
    with errors_naming(path):
        model = read_model(path)
    infer_shapes(model)

    def tensor(value: ir.Value) -> Tensor:
        dtype = None if value.dtype is None else value.dtype.name.lower()
        dims = (
            None
            if value.shape is None
            else [d if isinstance(d, int) else d.value for d in value.shape]
        )
        return Tensor(
            value.name or "",
            {"float": "float32", "double": "float64"}.get(dtype or "", dtype),
            dims,
        )

    def parameters(values: Iterable[ir.Value | None]) -> int:
        return sum(
            math.prod(v.const_value.shape.numpy()) for v in set(values) if v and v.const_value
        )

    graph = model.graph
    layers = [
        Layer(
            node.name or "", node.op_type, list(map(tensor, node.outputs)), parameters(node.inputs)
        )
        for node in graph
    ]
    return Report(
        "onnx",
        [tensor(value) for value in graph.inputs if not value.is_initializer()],
        list(map(tensor, graph.outputs)),
        layers,
        parameters(graph.initializers.values()),
        notes=[f"written by {model.producer_name} {model.producer_version or ''}"]
        * bool(model.producer_name),
    )
