"""The inputs of a group of one node, in that node's order, whether constant or not."""

from collections.abc import Sequence

from symserve.ops.cpu.elementwise import Tensor
from symserve.ops.graph import Group
from symserve.ops.program import Address, Shape


class Operands:
    def __init__(self, group: Group) -> None:
        self._sources = [
            value.constant() if value.is_constant else group.inputs.index(value)
            for value in group.nodes[0].inputs
            if value
        ]

    def given(self, shapes: Sequence[Shape]) -> list[Tensor]:
        return [
            Tensor(Address.tensor(source), shapes[source])
            if isinstance(source, int)
            else Tensor(Address.of(source), source.shape)
            for source in self._sources
        ]
