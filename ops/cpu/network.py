"""A compiled group: its layers and constants, copied out of onnxruntime's graph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symserve.arrays import Array
from symserve.errors import InputError
from symserve.ops.cpu.layers import Operand, as_elementwise, channels_of, suits_winograd
from symserve.ops.cpu.product import aligned_zeros, pack
from symserve.ops.cpu.windows import Window, padded
from symserve.ops.graph import Group, Node, Value
from symserve.ops.program import Shape, broadcast


class Layer(NamedTuple):
    """Tensors are numbers. Each layer makes one."""

    #: Conv, Concat, Pool, or one of `formulas.OPERATIONS`.
    operation: str
    operands: Sequence[int]
    result: int
    window: Window = Window()
    pooling: str = ""
    #: Packed, and how many filters they are.
    weights: Array | None = None
    filters: int = 0
    suits_winograd: bool = False


class Network:
    def __init__(self, group: Group, *, channels_last: bool) -> None:
        """channels_last: whether it is a region of images, whose constants are all by channel."""
        self.channels_last = channels_last
        self.layers: list[Layer] = []
        self.constants: dict[int, Array] = {}
        self._count = 0
        numbers = {value: self._new() for value in group.inputs}
        self.inputs = list(numbers.values())
        #: As the kernels were chosen for them. onnxruntime does not hold a graph to its word.
        self._channels = [channels_of(value) for value in group.inputs]
        for node in group.nodes:
            assert node.outputs[0]
            numbers[node.outputs[0]] = self._read(node, numbers)
        self.outputs = [numbers[value] for value in group.outputs]

    def shapes(self, given: Sequence[Shape]) -> dict[int, Shape]:
        """Of every tensor, in ONNX's order of axes."""
        for shape, channels in zip(given, self._channels, strict=True):
            if self.channels_last and (len(shape) != 4 or shape[1] != channels):
                raise InputError(f"{list(shape)} is not a batch of images with {channels} channels")
        shapes = dict(zip(self.inputs, given, strict=True))
        shapes |= {n: () if self.channels_last else a.shape for n, a in self.constants.items()}
        for layer in self.layers:
            first, *others = operands = [shapes[operand] for operand in layer.operands]
            result: Shape
            if layer.operation in ("Conv", "Pool"):
                images, down, across, channels, _ = layer.window.over(first)
                result = (images, layer.filters or channels, down.results, across.results)
            elif layer.operation == "Concat":
                if any((other[0], *other[2:]) != (first[0], *first[2:]) for other in others):
                    raise InputError(f"the shapes {list(map(list, operands))} do not concatenate")
                result = (first[0], sum(shape[1] for shape in operands), first[2], first[3])
            else:
                result = broadcast(*operands)
            shapes[layer.result] = result
        return shapes

    def _read(self, node: Node, numbers: dict[Value, int]) -> int:
        def number(operand: Operand) -> int:
            if isinstance(operand, Value) and not operand.is_constant:
                return numbers[operand]
            array = operand.peek() if isinstance(operand, Value) else operand()
            return self._constant(array, channels_of(node.outputs[0]) or 0)

        if elementwise := as_elementwise(node):
            return self._add(elementwise.operation, list(map(number, elementwise.operands)))
        source, *others = (value for value in node.inputs if value)
        if node.op_type == "Concat":
            return self._add("Concat", list(map(number, [source, *others])))
        window = Window(**{k: v for k, v in node.attributes.items() if k in Window._fields})
        if node.op_type != "Conv":
            mean = "PaddedMean" if node.attributes.get("count_include_pad") else "Mean"
            kind = "Max" if "Max" in node.op_type else mean
            window = window._replace(may_overhang=True)
            return self._add("Pool", [number(source)], window=window, pooling=kind)
        weights = others[0].peek()
        result = self._add(
            "Conv",
            [number(source)],
            window=window._replace(kernel_shape=weights.shape[2:]),
            weights=pack(weights),
            filters=len(weights),
            suits_winograd=suits_winograd(weights),
        )
        return self._add("Add", [result, number(others[1])]) if others[1:] else result

    def _constant(self, array: Array, channels: int) -> int:
        stored = aligned_zeros(*([padded(channels)] if self.channels_last else array.shape))
        with np.errstate(over="ignore"):
            if self.channels_last:
                stored[:channels] = array.ravel()
            else:
                stored[...] = array
        self.constants[number := self._new()] = stored
        return number

    def _add(self, operation: str, operands: Sequence[int], **more: object) -> int:
        self.layers.append(Layer(operation, operands, self._new(), **more))  # type: ignore[arg-type]
        return self.layers[-1].result

    def _new(self) -> int:
        self._count += 1
        return self._count


def is_spatial(layer: Layer) -> bool:
    return layer.operation in ("Conv", "Pool", "Concat")
