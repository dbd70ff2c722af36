"""Which nodes are worth taking from onnxruntime's own kernels."""

import math
from collections.abc import Iterable

from symserve import features
from symserve.ops.cpu.costs import REORDERING, winograd_saving
from symserve.ops.cpu.layers import (
    as_elementwise,
    channels_of,
    fits_a_region,
    result_of,
    suits_winograd,
)
from symserve.ops.graph import Node, Value, boundary
from symserve.ops.selector import Selector
from symserve.ops.standard import SPATIAL, names

#: The side of an image whose size is free, when gain is weighed against cost.
_USUAL_SIDE = 28
_FEWEST_CHANNELS = 16
_SHORTEST_CHAIN = 3
#: onnxruntime fuses these with the chains beside them, or keeps both in its blocked layout.
_LEFT_ALONE = SPATIAL | names("DequantizeLinear Erf Pow QuantizeLinear ReduceMean Resize Softmax")


class _Growing(Selector):
    """Grows through every node that it can take, and keeps the group if it pays."""

    #: Or in an unrolled network each group would first grow through all of it, and then be cut.
    most: int
    _size = 1

    def can_take(self, node: Node) -> bool:
        raise NotImplementedError

    def pays(self, nodes: list[Node]) -> bool:
        raise NotImplementedError

    def select(self, node: Node) -> bool:
        if (key := type(self)) not in node.notes:
            node.notes[key] = self.can_take(node)
        return bool(node.notes[key])

    def select_input(self, node: Node, producer: Node) -> bool:
        joins = self._size < self.most and _Growing.select(self, producer)
        self._size += joins
        return joins

    select_output = select_input  # type: ignore[assignment]

    def reset(self) -> None:
        self._size = 1

    def filter(self, candidates: list[Node]) -> Iterable[Node]:
        if self.pays(candidates) and _has_vectors():
            return candidates
        for node in candidates:  # or each of them would grow the same group again
            node.notes[type(self)] = False
        return ()


class Convolutions(_Growing):
    """Regions of images, where Winograd's method saves more than changing the layout costs."""

    most = 2048

    def select(self, node: Node) -> bool:
        return node.op_type == "Conv" and super().select(node) and _saving(node) > 0

    def can_take(self, node: Node) -> bool:
        # With less than a vector of channels on both sides, our work for each pixel dominates.
        is_thin = node.op_type == "Conv" and all(
            (channels_of(side[0]) or 0) < _FEWEST_CHANNELS for side in (node.inputs, node.outputs)
        )
        return not is_thin and fits_a_region(node)

    def pays(self, nodes: list[Node]) -> bool:
        moved = sum(math.prod(_sizes(value)) for side in boundary(nodes) for value in side)
        return sum(map(_saving, nodes)) > REORDERING * moved


class Chains(_Growing):
    """Elementwise operators in a row: one call and one pass over memory, in place of one each."""

    most = 32

    def can_take(self, node: Node) -> bool:
        return as_elementwise(node) is not None

    def pays(self, nodes: list[Node]) -> bool:
        near = (other for node in nodes for other in (node, *node.producers, *node.consumers))
        return len(nodes) >= _SHORTEST_CHAIN and all(n.op_type not in _LEFT_ALONE for n in near)


class Detection(Selector):
    """Single operators, for which onnxruntime's kernels use no vectors."""

    def select(self, node: Node) -> bool:
        if node.op_type == "RoiAlign" and result_of(node):
            channels = channels_of(node.inputs[0]) or 0
            return node.attributes["mode"] == "avg" and channels >= 8 and _has_vectors()
        if (
            node.op_type != "NonMaxSuppression"
            or node.domain
            or len([*filter(None, node.inputs)]) < 5
        ):
            return False
        limit = node.inputs[3]
        is_valid = limit and limit.is_constant and all(0 <= n <= 1 for n in limit.peek().flat)
        return bool(is_valid) and not node.attributes["center_point_box"] and _has_vectors()


class VanishingPools(Selector):
    """Pools of which a low image would leave no rows.

    onnxruntime's blocked kernel divides by their number, which ends the process. Ours refuses.
    """

    def select(self, node: Node) -> bool:
        if node.op_type not in ("AveragePool", "MaxPool") or not fits_a_region(node):
            return False
        if any(producer.op_type == "DequantizeLinear" for producer in node.producers):
            return False  # it gets an integer kernel
        attributes, height = node.attributes, ((node.inputs[0] and node.inputs[0].shape) or ())[2]
        padded = (height if isinstance(height, int) else 1) + sum(attributes.get("pads", ())[::2])
        return bool(padded + attributes.get("strides", [1])[0] <= attributes["kernel_shape"][0])


def _has_vectors() -> bool:
    return features.is_enabled("CPU_AVX2") and features.is_enabled("CPU_FMA")


def _sizes(image: Value | None) -> list[int]:
    """Channels, rows and columns."""
    return [n if isinstance(n, int) else _USUAL_SIDE for n in ((image and image.shape) or ())[1:]]


def _saving(node: Node) -> float:
    """For a single image, where it is least."""
    if node.op_type != "Conv" or not (weights := node.inputs[1]):
        return 0
    channels, *taps = _sizes(weights)
    steps = {*node.attributes.get("strides", [1]), *node.attributes.get("dilations", [1])}
    filters, rows, columns = _sizes(node.outputs[0])
    suits = taps == [3, 3] and steps == {1} and suits_winograd(weights.peek())
    return max(0, winograd_saving(1, rows, columns, channels, filters)) if suits else 0
