"""The names that MXNet's Monitor gives to what each node reads, such as `conv0_data`."""

from collections.abc import Iterable

from symserve.converter.outputs import edge_name
from symserve.converter.registry import lowering_of, needed_inputs, output_names
from symserve.converter.symbol import Node

#: The operators whose lowering does not tell MXNet's names. Further operands are `arg<index>`.
_BY_NAMES = {
    "": "Concat concat Crop ElementWiseSum UpSampling add_n khatri_rao stack",
    "a indices": "batch_take take",
    "data": "Dropout GridGenerator L2Normalization LRN MakeLoss MultiBoxPrior Pad pad Pooling "
    "Pooling_v1 SliceChannel split split_v2 SwapAxis swapaxes col2im depth_to_space diag flip "
    "im2col image_normalize image_to_tensor index_array log_softmax moments quadratic "
    "ravel_multi_index repeat reverse space_to_depth squeeze tile unravel_index",
    "data gamma beta moving_mean moving_var": "BatchNormWithReLU",
    "data label data_lengths label_lengths": "CTCLoss",
    "data min_range max_range": "dequantize quantize requantize",
    "data offset mask weight bias": "ModulatedDeformableConvolution",
    "data offset weight bias": "DeformableConvolution",
    "data parameters state state_cell sequence_length": "RNN",
    "data shape_like": "slice_like",
    "indices": "one_hot",
    "queries_keys_values": "interleaved_matmul_selfatt_qk",
    "input0": "softmin",
    "lhs rhs": "batch_dot dot",
    "old_tensor index_vector new_tensor": "index_copy",
}
_NAMES = {op: names.split() for names, ops in _BY_NAMES.items() for op in ops.split()}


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
    op = node.op.removeprefix("_contrib").removeprefix("_")
    if op == "UpSampling" and node.attrs.get("sample_type") == "bilinear":
        return ["data", "weight"]
    if op in _NAMES:
        return _NAMES[op]
    parameters = entry.inputs if (entry := lowering_of(node)) else []
    names = [each.name for each in parameters if each.kind is not each.VAR_POSITIONAL]
    if op.startswith("linalg_"):
        return [name.upper() for name in names]
    # Most operators of one operand give it no name.
    return ["input0"] if len(parameters) == len(names) == len(node.inputs) == 1 else names
