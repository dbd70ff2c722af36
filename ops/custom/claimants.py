"""The selectors by which our providers take the nodes of custom operators, one to a group."""

from collections.abc import Callable

import symserve.ops.custom.decompositions  # noqa: F401 (registers them)
from symserve.ops.custom.binding import Binding
from symserve.ops.custom.definition import DOMAIN, OPERATORS
from symserve.ops.graph import Group, Node
from symserve.ops.program import ArrayFunction, Planner
from symserve.ops.selector import Claimant, Selector


def _claimant(is_kernel: bool, compiler: Callable[[Binding], Planner | ArrayFunction]) -> Claimant:
    class Operators(Selector):
        def select(self, node: Node) -> bool:
            found = OPERATORS.get(node.op_type)
            return bool(found and found.is_kernel == is_kernel and node.domain == DOMAIN)

    def compile_(group: Group) -> Planner | ArrayFunction:
        compiled = compiler(binding := Binding(group))
        if isinstance(compiled, Planner) and (shapes := binding.likely_shapes()) is not None:
            compiled.plan(shapes, 1)
        return compiled

    return Claimant("kernel" if is_kernel else "numpy", Operators, compile_, is_operator=True)


def _for_cpu(binding: Binding) -> Planner:
    from symserve.ops.custom.cpu import CpuKernel  # loads numba

    return CpuKernel(binding)


def cuda_kernels(gpu: int) -> Claimant:
    def for_cuda(binding: Binding) -> Planner:
        from symserve.ops.custom.cuda import CudaKernel

        return CudaKernel(binding, gpu)

    return _claimant(True, for_cuda)


NUMPY_BODIES = _claimant(False, lambda binding: binding.on_arrays)
CPU_KERNELS = _claimant(True, _for_cpu)
