"""The names that MXNet's Monitor gives to what each node reads, such as `conv0_data`."""

import re
from collections.abc import Iterable

from symserve.converter.outputs import edge_name
from symserve.converter.registry import LOWERINGS, needed_inputs, output_names
from symserve.converter.symbol import Node

_FAMILY = re.compile(r"^_(contrib|sparse|np[ix]?)?_?")
#: Where a lowering's parameters are not MXNet's own names. Further operands are numbered.
_NAMES = {
    "BatchNormWithReLU": "data gamma beta moving_mean moving_var",
    "CTCLoss": "data label data_lengths label_lengths",
    "DeformableConvolution": "data offset weight bias",
    "ModulatedDeformableConvolution": "data offset mask weight bias",
    "RNN": "data parameters state state_cell sequence_length",
    "slice_like": "data shape_like",
    **dict.fromkeys(("add_n", "ElementWiseSum", "Crop", "khatri_rao"), ""),
    **dict.fromkeys(("batch_dot", "dot"), "lhs rhs"),
    **dict.fromkeys(("batch_take", "take"), "a indices"),
    **dict.fromkeys(("dequantize", "quantize", "requantize"), "data min_range max_range"),
}


def operands_of(nodes: Iterable[Node]) -> dict[str, dict[str, str]]:
    """As `Metadata.operands`. A name that several nodes share means the first of them."""
    found: dict[str, dict[str, str]] = {}
    owners: dict[str, Node] = {}
    for node in nodes:
        if node.is_variable:
            continue
        for name in output_names(node):
            owners.setdefault(name, node)
        if owners[layer := output_names(node)[0]] is node:
            names = _operand_names(node)
            found[layer] = {
                f"{node.name}_{names[index] if index < len(names) else f'arg{index}'}": source
                for index, edge in enumerate(needed_inputs(node))
                if owners.get(source := edge_name(edge), edge.node) is edge.node
            }
    return found


def _operand_names(node: Node) -> list[str]:
    op = _FAMILY.sub("", node.op)
    if op == "UpSampling":
        return ["data", "weight"] if node.attrs.get("sample_type") == "bilinear" else []
    if op in _NAMES:
        return _NAMES[op].split()
    names = [p.name for p in LOWERINGS[node.op].inputs if p.kind is not p.VAR_POSITIONAL]
    return [name.upper() for name in names] if op.startswith("linalg_") else names
