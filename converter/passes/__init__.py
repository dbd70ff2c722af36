"""The passes over the ONNX graph, in the order in which they run."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from symserve.converter.passes.fold_batch_norm import FoldBatchNorm


def optimize(model: ir.Model) -> None:
    # Dead nodes go first as well, because a value with a second reader cannot be folded.
    for step in (RemoveUnusedNodesPass(), FoldBatchNorm(), RemoveUnusedNodesPass()):
        step(model)
