"""Decide what a converted model returns: the layers asked for, or the heads that need no label."""

import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches

from symserve.converter.registry import LOWERINGS, needed_inputs, output_names
from symserve.converter.symbol import Edge, Node, Symbol, ancestors
from symserve.errors import ConversionError


def edge_name(edge: Edge) -> str:
    names = output_names(edge.node)
    return names[edge.output] if edge.output < len(names) else f"{names[0]}{edge.output}"


def find_layers(symbol: Symbol, wanted: Sequence[str]) -> list[Edge]:
    """Layers by output name (`fc1_output`) or node name (`fc1`). The first of a name is meant."""
    by_output: dict[str, list[Edge]] = {}
    by_node: dict[str, list[Edge]] = {}
    for node in symbol.nodes:
        edges = [Edge(node, index) for index in range(len(output_names(node)))]
        by_node.setdefault(node.name, edges)
        for edge, name in zip(edges, output_names(node), strict=True):
            by_output.setdefault(name, [edge])
    layers = by_node | by_output
    for name in wanted:
        if name not in layers:
            similar = " or ".join(map(repr, get_close_matches(name, by_output)))
            hint = f"did you mean {similar}?" if similar else "`symserve inspect` lists them"
            raise ConversionError(f"there is no layer named {name!r}; {hint}")
    return [edge for name in wanted for edge in layers[name]]


def inference_heads(symbol: Symbol, supplied: Collection[str]) -> list[Edge]:
    """The graph's outputs, less those of a training graph that only a label could produce.

    `supplied` names the variables that are known to be weights or real inputs.
    """
    nodes = symbol.nodes
    loss_operands = {e.node for node in nodes for e in node.inputs[len(needed_inputs(node)) :]}
    fed = {node for node in nodes if node.is_variable and node.name not in supplied}
    named = {node for node in fed if re.search(r"(^|_)labels?\d*$", node.name)}
    labels = named | (fed & loss_operands)
    if labels == fed:  # an autoencoder's input is its own label
        labels = named
    labelled: dict[Node, Node] = {}  # by node, a label on which it depends
    for node in nodes:
        if node in labels:
            labelled[node] = node
        elif source := next((e.node for e in needed_inputs(node) if e.node in labelled), None):
            labelled[node] = labelled[source]
    heads = [head for head in symbol.heads if head.node not in labelled]
    if not heads:
        raise _only_losses(nodes, labelled)
    if len(heads) < len(symbol.heads):
        # SSD's training graph also exposes class scores, as a by-product of its loss.
        return [head for head in heads if _is_detection(head)] or heads
    return heads


def _is_detection(head: Edge) -> bool:
    detection = LOWERINGS.get("_contrib_MultiBoxDetection")
    return any(LOWERINGS.get(node.op, 0) is detection for node in ancestors([head], needed_inputs))


def _only_losses(nodes: list[Node], labelled: dict[Node, Node]) -> ConversionError:
    label = next(iter(labelled)).name
    layers = [node.name for node in nodes if node not in labelled and not node.is_variable]
    choose = f"choose a layer, as in --output {layers[-1]}, or " if layers else ""
    return ConversionError(
        f"every output depends on the label {label!r}; {choose}make it an input with "
        f"--shape {label}=N"
    )
