"""Which provider runs which nodes of a model, found by loading it."""

from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from symserve.device import Device
from symserve.ops.providers import open_session


@dataclass
class Placed:
    name: str
    op: str


@dataclass
class Placement:
    provider: str
    #: What chose the group, if it is one of ours.
    selector: str | None
    nodes: list[Placed]


def placements(file: Path, device: Device, accelerate: bool) -> list[Placement]:
    """Each group of ours, then the rest by provider, after onnxruntime's first optimizations."""

    def record(options: onnxruntime.SessionOptions) -> None:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        # Later rewrites come after the choice, and so does packing the weights.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.disable_prepacking", "1")

    engine, _ = open_session(str(file), device, 1, accelerate=accelerate, adjust=record)
    ours = [
        Placement(c.provider, c.selector, [Placed(name or made, op) for op, name, made in c.nodes])
        for c in engine.claims
    ]
    others: dict[str, list[Placed]] = {}
    for part in engine.get_provider_graph_assignment_info():
        if all(part.ep_name != claim.provider for claim in engine.claims):
            nodes = (Placed(node.name, node.op_type) for node in part.get_nodes())
            others.setdefault(part.ep_name, []).extend(nodes)
    return ours + [Placement(provider, None, nodes) for provider, nodes in others.items()]
