"""What the passes share: reading nodes, and changing a graph without losing track of its layers."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from symserve.arrays import Array
from symserve.converter.passes.permutation import Permutation, compose, identity, reverse

#: A name is a free axis, and None one of which nothing is known.
Dims: TypeAlias = tuple[int | str | None, ...]

_OWN_SUFFIXES = re.compile(r"(/([A-Z]\w*(:\d+)?|transposed|inner)){1,3}$")
#: The shape that these state is that of what they contain.
_CONTAINERS = (ir.SequenceType, ir.OptionalType)


def op_of(node: ir.Node | None) -> str | None:
    """The operator, if it is a standard one."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else None


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def first(node: ir.Node) -> ir.Value:
    value = node.inputs[0]
    assert value is not None
    return value


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def set_attribute(node: ir.Node, name: str, value: Any) -> None:
    node.attributes.add(ir.convenience.convert_attribute(name, value))


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and not value.is_graph_input()


def contents(value: ir.Value | None) -> Array | None:
    tensor = value.const_value if value is not None and is_constant(value) else None
    return None if tensor is None else tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of one element."""
    array = contents(value)
    return array.item() if array is not None and array.size == 1 else None


def dims(value: ir.Value | None) -> Dims | None:
    if value is None or value.shape is None or isinstance(value.type, _CONTAINERS):
        return None
    return tuple(dim if isinstance(dim, int) else dim.value for dim in value.shape)


def certain_dims(value: ir.Value | None) -> Dims | None:
    """After no turn at all, what a loop has stacked may lack its stated sizes."""
    return None if value is None or op_of(value.producer()) in ("Loop", "Scan") else dims(value)


def same_dims(a: Dims | None, b: Dims | None) -> bool:
    return a is not None and a == b and None not in a


def feeder(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The node of one of these kinds that makes the value, if the value has no other reader."""
    if value is None or (node := value.producer()) is None or op_of(node) not in ops:
        return None
    readers = value.consumers()
    alone = len(readers) == 1 and readers[0].graph is node.graph and not value.is_graph_output()
    return node if alone else None


def reshape_codes(source: Dims, target: Dims) -> list[int] | None:
    """The target as a constant that Reshape takes, if its free axes allow one."""
    codes = [
        dim if isinstance(dim, int) else 0 if dim and source[i : i + 1] == (dim,) else -1
        for i, dim in enumerate(target)
    ]
    # Beside an empty axis, -1 has no answer. Only an axis that the input sets is never empty.
    copied = [str(dim) for dim, code in zip(target, codes, strict=True) if code == 0]
    risky = -1 in codes and any("size:" in dim or "unk__" in dim for dim in copied)
    return None if 0 in target or codes.count(-1) > 1 or risky else codes


class Editor:
    """A value's `meta["layers"]` maps each source layer that it holds to the transposition that
    gives the layer's own layout. The methods here keep that true.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.graphs = list(model.graphs())
        self._has_subgraphs = len(self.graphs) > 1
        self._names = {
            value.name
            for graph in self.graphs
            for value in (
                *graph.inputs,
                *graph.initializers.values(),
                *(output for node in graph for output in node.outputs),
            )
        } | {node.name for node in self.nodes()}
        self._numbers: dict[str, int] = {}

    def nodes(self, *ops: str) -> Iterator[ir.Node]:
        """In order, subgraphs included. The graph may be edited meanwhile."""
        # Looking into every node for subgraphs costs more than most passes do.
        nodes = self.graph.all_nodes() if self._has_subgraphs else self.graph
        for node in [node for node in nodes if not ops or node.op_type in ops]:
            if node.graph is not None and (not ops or op_of(node) is not None):
                yield node

    def unique(self, stem: str | None) -> str:
        name = stem = stem or "value"
        while name in self._names:
            self._numbers[stem] = self._numbers.get(stem, 0) + 1
            name = f"{stem}_{self._numbers[stem]}"
        self._names.add(name)
        return name

    def constant(self, values: ArrayLike, stem: str | None, dtype: Any = None) -> ir.Value:
        array = np.asarray(values, dtype)
        value = ir.val(self.unique(stem), const_value=ir.Tensor(array))
        self.graph.register_initializer(value)
        return value

    def add(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        *,
        before: ir.Node | None = None,
        like: ir.Value,
        shape: Dims | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """A new node. Its result has the type of `like`, and its shape unless one is given.

        By default it stands right after the making of its first input.
        """
        source = inputs[0] or like
        stem = _OWN_SUFFIXES.sub("", (source.name if before is None else before.name) or "")
        name = self.unique(f"{stem}/{op}")
        known = dims(like) if shape is None else shape
        result = ir.Value(
            name=self.unique(f"{name}:0"),
            type=None if like.dtype is None else ir.TensorType(like.dtype),
            shape=None if known is None else ir.Shape(known),
        )
        node = ir.node(op, inputs, attributes, outputs=[result], name=name)
        if before is not None:
            before.prepend(node)
        elif (producer := source.producer()) is not None:
            producer.append(node)
        else:
            (source.graph or self.graph)[0].prepend(node)
        return result

    def set_input(
        self, node: ir.Node, index: int, new: ir.Value | ArrayLike, dtype: Any = None
    ) -> None:
        """Rewire one input, to a value or to a new constant."""
        old = operand(node, index)
        if not isinstance(new, ir.Value):
            new = self.constant(new, f"{node.name or node.op_type}/input{index}", dtype)
        node.resize_inputs(max(index + 1, len(node.inputs)))
        node.replace_input_with(index, new)
        self.discard_if_unused(old)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Use `new` for the equal value `old`, and remove what only `old` needed."""
        self.inherit_layers(new, old)
        old.replace_all_uses_with(new)
        self.discard_if_unused(old)

    def absorb(self, node: ir.Node, follower: ir.Node) -> None:
        """`node` has been changed to compute the result of `follower`, which goes."""
        result, old = node.outputs[0], follower.outputs[0]
        result.meta.pop("layers", None)
        self.replace(old, result)
        result.name, result.shape = old.name, old.shape

    def inherit_layers(
        self, new: ir.Value, old: ir.Value, order: Permutation | None = None
    ) -> None:
        """`old` is `new`, transposed by `order` if one is given."""
        for layer, axes in old.meta.pop("layers", {}).items():
            combined = axes if order is None else compose(order, axes or identity(len(order)))
            new.meta.setdefault("layers", {})[layer] = combined

    def note_transposed(self, value: ir.Value, order: Permutation) -> None:
        """The value's producer has been changed to make it transposed by `order`."""
        self.inherit_layers(value, value, reverse(order))
        value.name = self.unique(f"{value.name}/transposed")
        if (shape := dims(value)) is not None:
            value.shape = ir.Shape([shape[axis] for axis in order])

    def discard_if_unused(self, value: ir.Value | None) -> None:
        """At once, so that a replaced weight is freed, and counts of readers stay true."""
        pending = [value]
        while pending:
            value = pending.pop()
            if value is None or _is_needed(value):
                continue
            node = value.producer()
            if node is None and value.is_initializer() and value.graph and value.name:
                del value.graph.initializers[value.name]
                value.const_value = None
            elif node is not None and node.graph is not None:
                has_body = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
                if not has_body and not any(map(_is_needed, node.outputs)):
                    pending += node.inputs
                    node.graph.remove(node, safe=True)


def _is_needed(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output() or value.is_graph_input()
