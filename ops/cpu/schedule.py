"""Plan a network for given shapes: choose each stage's kernel, and place its tensors."""

import math
from collections.abc import Mapping, Sequence

from symserve.ops.cpu import direct, elementwise, winograd
from symserve.ops.cpu.elementwise import Tensor, workers_for
from symserve.ops.cpu.formulas import Formula
from symserve.ops.cpu.network import Layer, Network
from symserve.ops.cpu.pooling import pool
from symserve.ops.cpu.product import Epilogue, aligned_zeros, panel_vectors
from symserve.ops.cpu.reorder import reorder
from symserve.ops.cpu.stages import Stage, fuse
from symserve.ops.cpu.windows import padded, parts
from symserve.ops.program import Address, Planner, Program, Shape, Step

#: A batch is run a few images at a time, so that what one layer writes is in cache for the next.
PASS_FLOATS = 8 << 20
_COPY = Formula((), (0,))


class NetworkPlanner(Planner):
    def __init__(self, network: Network) -> None:
        self._network = network
        widest = max(
            0 if layer.weights is None else layer.weights.shape[2] for layer in network.layers
        )
        self._zeros = aligned_zeros(padded(widest) + 1)

    def plan(self, shapes: Sequence[Shape], threads: int) -> Program:
        network = self._network
        sizes = network.shapes(shapes)
        results = [sizes[output] for output in network.outputs]
        ends = [*shapes, *results]
        images = part = 1
        if network.channels_last and len({shape[0] for shape in ends}) == 1:
            images = ends[0][0]
            floats = 3 * max(math.prod(shape) for shape in sizes.values())
            passes = max(1, min(images, parts(floats, PASS_FLOATS)))
            part = parts(images, passes) or 1
        steps: list[Step] = []
        scratch = 0
        for first in range(0, images, part):
            if part < images:
                sizes = network.shapes([(min(part, images - first), *s[1:]) for s in shapes])
            addresses = [
                Address.tensor(i).plus(first * math.prod(s[1:])) for i, s in enumerate(ends)
            ]
            schedule = _Schedule(network, sizes, addresses, Address.of(self._zeros), threads)
            steps += schedule.steps
            scratch = max(scratch, schedule.memory.peak)
        return Program(results, steps, 4 * scratch)


class _Memory:
    """Places in the scratch memory, in floats. Each goes into the first gap that holds it."""

    def __init__(self) -> None:
        self._spans: dict[int, tuple[int, int]] = {}
        self.peak = 0

    def take(self, tensor: int, floats: int) -> Address:
        start, floats = 0, padded(floats)
        for low, high in sorted(self._spans.values()):
            if low - start >= floats:
                break
            start = high
        self._spans[tensor] = start, start + floats
        self.peak = max(self.peak, start + floats)
        return Address.scratch(4 * start)

    def release(self, tensor: int) -> None:
        self._spans.pop(tensor, None)

    def top(self) -> int:
        return max((high for _, high in self._spans.values()), default=0)


class _Schedule:
    def __init__(
        self,
        network: Network,
        shapes: Mapping[int, Shape],
        ends: Sequence[Address],
        zeros: Address,
        threads: int,
    ) -> None:
        self._network, self._shapes, self._zeros, self._threads = network, shapes, zeros, threads
        self._ends = dict(zip([*network.inputs, *network.outputs], ends, strict=True))
        self._placed = {n: Tensor(Address.of(a), a.shape) for n, a in network.constants.items()}
        self.memory = _Memory()
        self.steps: list[Step] = []
        stages = fuse(network, shapes)
        last_use = {n: stage for stage in stages for n in (*stage.results, *stage.reads)}
        for stage in stages:
            for tensor in stage.reads:
                if tensor not in self._placed:
                    self._place(tensor)
                    self._reorder(tensor, inward=True)
            for tensor in stage.results:
                self._place(tensor)
            if math.prod(stage.shape):
                self._compute(stage)
            for tensor in self._ends.keys() & stage.results:
                self._reorder(tensor, inward=False)
            for tensor in (*stage.results, *stage.reads):
                if last_use[tensor] is stage:
                    self.memory.release(tensor)

    def _place(self, tensor: int) -> None:
        shape = self._shapes[tensor]
        if self._network.channels_last:
            shape = (shape[0], *shape[2:], padded(shape[1]))
        if tensor in self._ends and not self._network.channels_last:
            self._placed[tensor] = Tensor(self._ends[tensor], shape)
        else:
            self._placed[tensor] = Tensor(self.memory.take(tensor, math.prod(shape)), shape)

    def _reorder(self, tensor: int, *, inward: bool) -> None:
        shape = self._shapes[tensor]
        if self._network.channels_last and 0 not in shape:
            places = self._ends[tensor], self._placed[tensor].address
            workers = workers_for(math.prod(shape), self._threads)
            self.steps.append(
                reorder(workers, *places, *shape[:2], shape[2] * shape[3], inward=inward)
            )

    def _compute(self, stage: Stage) -> None:
        tensors = [self._placed[tensor] for tensor in (*stage.operands, *stage.results)]
        if stage.head is None:
            formula, shape = stage.formula(), tensors[-1].shape
            self.steps.append(elementwise.apply(formula, shape, tensors, self._threads))
        elif stage.head.operation == "Concat":
            self._concatenate(stage.head, tensors[-1])
        elif stage.head.operation == "Pool":
            self._pool(stage.head, tensors[-1])
        else:
            is_whole = tuple(operand not in self._network.constants for operand in stage.operands)
            self._convolve(stage.head, Epilogue(stage.formula(), is_whole), tensors)

    def _concatenate(self, layer: Layer, target: Tensor) -> None:
        for operand in layer.operands:
            source, channels = self._placed[operand], self._shapes[operand][1]
            shape = (*source.shape[:3], channels)
            self.steps.append(elementwise.apply(_COPY, shape, [source, target], self._threads))
            target = target._replace(address=target.address.plus(channels))

    def _pool(self, layer: Layer, target: Tensor) -> None:
        source = self._placed[layer.operands[0]]
        slide = layer.window.over(self._shapes[layer.operands[0]])
        workers = workers_for(math.prod(source.shape), self._threads)
        constants = {"kind": layer.pooling, "vectors": panel_vectors(slide.channels)}
        self.steps.append(pool(workers, source.address, slide, target.address, **constants))

    def _convolve(self, layer: Layer, epilogue: Epilogue, tensors: Sequence[Tensor]) -> None:
        assert layer.weights is not None
        job = direct.Convolution(
            self._placed[layer.operands[0]].address,
            layer.window.over(self._shapes[layer.operands[0]]),
            Address.of(layer.weights),
            layer.weights[0].size,
            padded(layer.filters),
            [tensor.address for tensor in tensors],
        )
        top = self.memory.top()
        workspace = Address.scratch(4 * top)
        step, floats = direct.convolve(job, epilogue, workspace, self._threads)
        if layer.suits_winograd and winograd.is_faster(job):
            fast, needed = winograd.convolve(job, epilogue, self._zeros, workspace, self._threads)
            self.steps.append(fast)
            step, floats = step._replace(is_rescue=True), max(floats, needed)
        self.steps.append(step)
        self.memory.peak = max(self.memory.peak, top + floats)
