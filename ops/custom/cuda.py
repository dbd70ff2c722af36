"""Run a kernel on the stream and in the memory of onnxruntime's CUDA provider."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from symserve.errors import ModelError
from symserve.ops.abi import Api
from symserve.ops.custom import cubin
from symserve.ops.custom.binding import Binding
from symserve.ops.custom.kernel import Kernel
from symserve.ops.driver import Gpu
from symserve.ops.program import Address, Call, Planner, Program, Shape, python_step


class CudaKernel(Planner):
    def __init__(self, binding: Binding, gpu: int) -> None:
        self._binding, self._gpu = binding, Gpu.numbered(gpu)

    def plan(self, shapes: Sequence[Shape], threads: int) -> Program:
        kernel = Kernel(self._binding, shapes)
        image = partial(cubin.cubin, kernel, self._gpu.capability)
        function = self._gpu.function(kernel.identity, image, cubin.ENTRY)
        launch = partial(self._launch, kernel, function, len(shapes))
        return Program(kernel.output_shapes, [python_step(launch)])

    def _launch(self, kernel: Kernel, function: int, first_output: int, call: Call) -> None:
        gpu, stream = self._gpu, Api.KernelContext_GetGPUComputeStream.get(call.context)
        if not stream:  # on another stream, the inputs might not be ready
            raise ModelError("onnxruntime gave it no CUDA stream")
        with gpu.current(), gpu.spare_word() as trouble, ExitStack() as unread:
            addresses = [Address.tensor(i).in_frame(call.frame) for i in self._binding.sources]
            for target, output in zip(self._binding.targets, kernel.outputs, strict=True):
                size = output.size * output.dtype.itemsize
                addresses.append(
                    unread.enter_context(gpu.memory(size))
                    if target is None
                    else Address.tensor(first_output + target).in_frame(call.frame)
                )
                gpu.clear(addresses[-1], size, stream)
            gpu.clear(trouble, 8, stream)
            words = [trouble, kernel.count, *cubin.arguments(kernel, addresses)]
            gpu.launch(function, kernel.count, words, stream)
            if position := int(gpu.read(trouble, np.empty((), np.int64), stream)):
                copies = [
                    gpu.read(address, np.empty(tensor.shape, tensor.dtype), stream)
                    for address, tensor in zip(addresses, kernel.tensors, strict=True)
                ]
                kernel.explain(position - 1, copies)
