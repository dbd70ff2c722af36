"""One node of a custom operator, and how its tensors meet those of the group that holds it."""

import inspect
from collections.abc import Sequence

import numpy as np

from symserve.arrays import Array
from symserve.errors import ModelError
from symserve.ops.custom.definition import OPERATORS, TensorType
from symserve.ops.graph import Group, Value
from symserve.ops.program import Shape, listed


class Binding:
    def __init__(self, group: Group) -> None:
        (node,) = group.nodes
        self.operator = operator = OPERATORS[node.op_type]
        if operator.body is None:
            raise ModelError("it has no body: give it one with its `kernel` or `numpy` decorator")
        self.body = operator.body
        self.attributes = operator.parsed(node.attributes)
        inputs, outputs = ([v for v in side if v] for side in (node.inputs, node.outputs))
        if inputs != node.inputs[: len(inputs)]:
            raise ModelError("only its last inputs may be omitted")
        inspect.signature(operator.rule).bind(*inputs, **self.attributes)
        if len(outputs) != len(operator.outputs):
            raise ModelError(f"it has {len(operator.outputs)} outputs, not {len(outputs)}")
        #: Places among the group's inputs, which list a repeated one once.
        self.sources = [group.inputs.index(value) for value in inputs]
        #: Places among the group's outputs. None for a result that nothing reads.
        self.targets = [group.outputs.index(v) if v in group.outputs else None for v in outputs]
        #: The reverse of `targets`.
        self.wanted = [outputs.index(value) for value in group.outputs]
        self._dtypes = list(map(_dtype, inputs))
        self._ahead = [value.shape for value in group.inputs]
        self._stated = [(_dtype(value), value.shape) for value in outputs]

    def types(self, shapes: Sequence[Shape]) -> tuple[list[TensorType], list[TensorType]]:
        """Of the operator's inputs and outputs, given the shapes of the group's inputs."""
        places = zip(self.sources, self._dtypes, strict=True)
        inputs = [TensorType(shapes[place], dtype) for place, dtype in places]
        outputs = self.operator.results(inputs, self.attributes)
        for result, (dtype, shape) in zip(outputs, self._stated, strict=True):
            sizes = [size if isinstance(size, int) else None for size in shape or ()]
            stated, is_comparable = TensorType(sizes, dtype), shape and None not in result.shape
            if result.dtype != dtype or (is_comparable and not stated.admits(result.shape)):
                raise ModelError(f"its rule gives {result}, but the model expects {stated}")
        return inputs, outputs

    def likely_shapes(self) -> list[Shape] | None:
        """Any that suit, by which to compile a kernel, and find its faults, as the model loads."""
        if any(shape is None for shape in self._ahead):
            return None
        shapes = [tuple(n if isinstance(n, int) else 1 for n in s or ()) for s in self._ahead]
        try:
            self.types(shapes)
        except Exception:  # the rule refuses these, and may accept the real ones
            return None
        return shapes

    def on_arrays(self, *arrays: Array) -> list[Array]:
        """Run a NumPy body."""
        _, expected = self.types([array.shape for array in arrays])
        inputs = [
            arrays[place].copy() if self.sources.count(place) > 1 else arrays[place]
            for place in self.sources
        ]
        results = list(map(np.asarray, listed(self.body(*inputs, **self.attributes))))
        if len(results) != len(expected):
            raise ModelError(f"it returned {len(results)} arrays, not {len(expected)}")
        for result, kind in zip(results, expected, strict=True):
            if not kind.admits(result.shape):
                raise ModelError(f"it returned shape {list(result.shape)}; its rule gives {kind}")
        return [results[place] for place in self.wanted]


def _dtype(value: Value) -> np.dtype[np.generic]:
    if value.dtype is None:
        raise ModelError(f"{value.name!r} is not a tensor of numbers")
    return value.dtype
