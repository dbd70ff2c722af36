"""Fold BatchNormalization into the weights of the layer before it.

x -> Conv(W, b) -> BatchNormalization -> y      becomes      x -> Conv(W * s, b * s + t) -> y
"""

import numpy as np
import onnx_ir as ir

from symserve.converter.params import Array


class FoldBatchNorm(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        norms = [node for node in model.graph.all_nodes() if node.op_type == "BatchNormalization"]
        return ir.passes.PassResult(model, sum(_fold(model.graph, norm) for norm in norms) > 0)


def _fold(graph: ir.Graph, norm: ir.Node) -> bool:
    source, *statistics = norm.inputs
    layer = source.producer() if source else None
    if not (source and layer and layer.op_type in ("Conv", "Gemm") and layer.graph is norm.graph):
        return False
    constants = [v.const_value if v else None for v in (*statistics, *layer.inputs[1:])]
    if len(source.uses()) > 1 or source.is_graph_output() or None in constants:
        return False
    gamma, beta, mean, variance, weight, *bias = (c.numpy() for c in constants if c is not None)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance.astype(float) + norm.attributes.get_float("epsilon", 1e-5))
        shift = beta + (sum(bias) - mean.astype(float)) * scale
        scale = scale.astype(np.result_type(weight, np.float32))
        folded: list[Array] = [weight * scale.reshape(-1, *[1] * (weight.ndim - 1)), shift]
        folded = [array.astype(weight.dtype, copy=False) for array in folded]
    if not all(np.isfinite(array).all() for array in folded):
        return False
    layer.resize_inputs(3)
    for index, (array, role) in enumerate(zip(folded, ("weight", "bias"), strict=True), 1):
        old = layer.inputs[index]
        value = ir.val(f"{norm.name}/{role}", const_value=ir.Tensor(array))
        graph.register_initializer(value)
        layer.replace_input_with(index, value)
        if old and old.name and not old.uses():
            del graph.initializers[old.name]
    assert norm.graph is not None
    ir.convenience.replace_all_uses_with(norm.outputs[0], source, replace_graph_outputs=True)
    source.name = norm.outputs[0].name
    norm.graph.remove(norm, safe=True)
    return True
