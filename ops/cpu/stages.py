"""Fuse a network's layers into stages, each of which is one pass over memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from symserve.ops.cpu.formulas import Formula
from symserve.ops.cpu.network import Layer, Network, is_spatial
from symserve.ops.program import Shape

#: Past this many layers, a formula's operands no longer fit the registers.
_LONGEST_FORMULA = 24


@dataclass
class Stage:
    """A spatial layer, elementwise ones, or a convolution and the elementwise ones after it."""

    shape: Shape
    head: Layer | None = None
    tail: list[Layer] = field(default_factory=list)
    #: What later stages or the caller read. Its other tensors never leave the registers.
    results: list[int] = field(default_factory=list)

    @property
    def layers(self) -> list[Layer]:
        return [self.head, *self.tail] if self.head else self.tail

    @property
    def operands(self) -> list[int]:
        """What the tail reads from memory."""
        made = {layer.result for layer in self.layers}
        read = dict.fromkeys(operand for layer in self.tail for operand in layer.operands)
        return [operand for operand in read if operand not in made]

    @property
    def reads(self) -> list[int]:
        return [*(self.head.operands if self.head else ()), *self.operands]

    def formula(self) -> Formula:
        """Its first operand is the result of the head, if there is one."""
        head = [self.head.result] if self.head else []
        term = [*head, *self.operands, *(layer.result for layer in self.tail)].index
        operations = ((layer.operation, tuple(map(term, layer.operands))) for layer in self.tail)
        return Formula(tuple(operations), tuple(map(term, self.results)))


def fuse(network: Network, shapes: Mapping[int, Shape]) -> list[Stage]:
    stages: list[Stage] = []
    made_in: dict[int, int] = {}
    for layer in network.layers:
        shape, place = shapes[layer.result], len(stages)
        if is_spatial(layer):
            stages.append(Stage(shape, layer))
        else:
            # All else that it needs is ready by the stage that makes its latest operand.
            latest = max((made_in[n] for n in layer.operands if n in made_in), default=place - 1)
            tensors = (shapes[n] for n in layer.operands if n not in network.constants)
            if stages and _takes(stages[latest], shape, broadcasts=set(tensors) != {shape}):
                place = latest
            else:
                stages.append(Stage(shape))
            stages[place].tail.append(layer)
        made_in[layer.result] = place
    wanted = {*network.outputs, *(tensor for stage in stages for tensor in stage.reads)}
    for stage in stages:
        stage.results = [layer.result for layer in stage.layers if layer.result in wanted]
    return [stage for stage in stages if stage.results]


def _takes(stage: Stage, shape: Shape, *, broadcasts: bool) -> bool:
    is_open = stage.head is None or (stage.head.operation == "Conv" and not broadcasts)
    return is_open and stage.shape == shape and len(stage.tail) < _LONGEST_FORMULA
