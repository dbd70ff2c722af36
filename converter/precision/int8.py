"""Quantize to int8, in ONNX's standard QDQ form, which engines fuse into integer kernels.

Relu(Conv(x, w, b))      becomes      DQ(Q(Conv(DQ(Q(x)), DQ(w8), DQ(b32))))

onnxruntime's own quantizer loops in Python over every channel, which is too slow for a search.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symserve.arrays import Array
from symserve.converter.agreement import Runner
from symserve.converter.passes.editor import (
    Editor,
    attribute,
    contents,
    feeder,
    first,
    is_constant,
    op_of,
    operand,
    scalar,
)
from symserve.converter.samples import Feed
from symserve.ops.standard import names

#: Their results stay float32.
_DENSE = names("Gemm MatMul")
_WEIGHTED = _DENSE | {"Conv"}
#: Quantized only among convolutions, where that saves leaving int8 and coming back.
_FOLLOWING = names("Add AveragePool Clip Concat GlobalAveragePool MaxPool Relu")
#: Without VNNI, x86 adds pairs of products in 16 bits. Weights of 7 bits cannot saturate that, so
#: the file gives the same results on any processor.
_LARGEST_WEIGHT = 64
#: Half of an int32, which must hold the sum of the products too.
_LARGEST_BIAS = 2**30
_TINY, _HUGE = float(np.finfo(np.float32).tiny), 1e38


class Grid(NamedTuple):
    """256 evenly spaced numbers, of which one is 0."""

    scale: float
    zero: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "Grid | None":
        """None for a mask, which holds infinities, or numbers too far apart."""
        if not (abs(low) < _HUGE and abs(high) < _HUGE):
            return None
        scale = (max(high, 0) - min(low, 0)) / 255
        return cls(scale, round(-min(low, 0) / scale)) if scale >= _TINY else cls(1, 0)


def calibrate(model: ir.Model, samples: Sequence[Feed]) -> None:
    """Note on each value, in `meta["grid"]`, the grid that spans what it holds on those samples."""
    edit, watched = Editor(tapped := model.clone()), _watched(model)
    ends = len(tapped.graph.outputs)
    for value in _watched(tapped):
        for op in ("ReduceMin", "ReduceMax"):
            tapped.graph.outputs.append(edit.add(op, [value], like=value, shape=(), keepdims=0))
    runner = Runner(tapped, threads=0)
    seen = np.array([runner.run([sample])[0][ends:] for sample in samples], np.float32)
    lows, highs = np.fmin.reduce(seen[:, ::2]).tolist(), np.fmax.reduce(seen[:, 1::2]).tolist()
    for value, low, high in zip(watched, lows, highs, strict=True):
        value.meta["grid"] = Grid.spanning(low, high)


def _watched(model: ir.Model) -> list[ir.Value]:
    nodes = (node for node in model.graph if op_of(node) in _WEIGHTED | _FOLLOWING)
    values = dict.fromkeys(value for node in nodes for value in (*_data(node), node.outputs[0]))
    return [v for v in values if v.dtype == ir.DataType.FLOAT and not is_constant(v)]


def to_int8(edit: Editor, nodes: Collection[str]) -> None:
    quantizer = _Quantizer(edit)
    for node in list(edit.graph):
        if node.graph is not None and node.name in nodes and quantizer.suits(node):
            quantizer.quantize(node, nodes)


class _Quantizer:
    def __init__(self, edit: Editor) -> None:
        self._edit = edit
        #: The values that have been rounded, and those of them that quantized nodes make.
        self._grids: dict[ir.Value, Grid] = {}
        self._results: set[ir.Value] = set()
        self._weights: dict[Hashable, ir.Value] = {}

    def suits(self, node: ir.Node) -> bool:
        op, data = op_of(node), _data(node)
        follows = op in _FOLLOWING and any(value in self._results for value in data)
        if not follows and _channel_axis(node) is None:
            return False
        return all(map(self._grid, data if op in _DENSE else [*data, node.outputs[0]]))

    def quantize(self, node: ir.Node, allowed: Collection[str]) -> None:
        for value in dict.fromkeys(_data(node)):
            if value not in self._grids:
                self._round(node, value, self._grid(value))
        grid = self._grids[first(node)]
        if (axis := _channel_axis(node)) is not None:
            self._quantize_weights(node, axis, grid.scale)
        if node.op_type == "MaxPool":  # it picks numbers that are on the grid already
            self._results.add(self._round(node, node.outputs[0], grid))
        elif node.op_type not in _DENSE:
            own = self._absorb_clamp(node, allowed) or self._grid(node.outputs[0])
            self._results.add(self._round(node, node.outputs[0], own))

    def _absorb_clamp(self, node: ir.Node, allowed: Collection[str]) -> Grid | None:
        """Remove a Relu or Clip that alone reads the result. Its grid then does the clamping."""
        if not feeder(node.outputs[0], node.op_type):
            return None
        (reader,) = node.outputs[0].consumers()
        grid = self._grid(reader.outputs[0])
        if not (grid and reader.name in allowed and _saturation_replaces(reader, grid)):
            return None
        self._edit.absorb(node, reader)
        return grid

    def _grid(self, value: ir.Value) -> Grid | None:
        if (array := contents(value)) is not None:
            return Grid.spanning(float(array.min(initial=0)), float(array.max(initial=0)))
        return self._grids.get(value) or value.meta.get("grid")

    def _round(self, node: ir.Node, value: ir.Value, grid: Grid | None) -> ir.Value:
        """For all its readers: a residual block errs less if both its paths see the same input."""
        assert grid is not None
        edit = self._edit
        # A constant may also be another node's weight or setting.
        readers = [use for use in value.uses() if not is_constant(value) or use.node is node]
        scale = edit.constant(grid.scale, f"{value.name}/scale", np.float32)
        zero = edit.constant(grid.zero, f"{value.name}/zero", np.uint8)
        codes = edit.add("QuantizeLinear", [value, scale, zero], like=value)
        codes.type = ir.TensorType(ir.DataType.UINT8)
        rounded = edit.add("DequantizeLinear", [codes, scale, zero], like=value)
        for reader, index in readers:
            reader.replace_input_with(index, rounded)
        edit.inherit_layers(rounded, value)
        self._grids[rounded] = grid
        return rounded

    def _quantize_weights(self, node: ir.Node, axis: int, data_scale: float) -> None:
        weight, bias = contents(node.inputs[1]), contents(operand(node, 2))
        assert weight is not None
        others = tuple(each for each in range(weight.ndim) if each != axis)
        scales = np.abs(weight).max(others) / _LARGEST_WEIGHT
        if bias is not None:  # a channel with faint weights may still have a strong bias
            scales = np.maximum(scales, np.abs(bias) / data_scale / _LARGEST_BIAS)
        scales = np.where(scales * min(data_scale, 1) >= _TINY, scales, 1)
        self._store(node, 1, weight, np.expand_dims(scales, others), np.int8, axis)
        if bias is not None:
            self._store(node, 2, bias, scales * data_scale, np.int32, 0)

    def _store(
        self, node: ir.Node, index: int, array: Array, scales: Array, dtype: type, axis: int
    ) -> None:
        edit, old = self._edit, node.inputs[index]
        assert old is not None
        if (key := (old, axis, scales.tobytes())) not in self._weights:
            inputs = [
                edit.constant(np.rint(array / scales), f"{old.name}/quantized", dtype),
                edit.constant(scales.ravel(), f"{old.name}/scale", np.float32),
                edit.constant(np.zeros(scales.size), f"{old.name}/zero", dtype),
            ]
            stored = edit.add("DequantizeLinear", inputs, before=node, like=old, axis=axis)
            self._weights[key] = stored
        edit.set_input(node, index, self._weights[key])


def _data(node: ir.Node) -> list[ir.Value]:
    """The inputs that are neither weights nor settings."""
    inputs = node.inputs if node.op_type in ("Add", "Concat") else node.inputs[:1]
    return [value for value in inputs if value is not None]


def _channel_axis(node: ir.Node) -> int | None:
    """Where a layer's weight has its output channels, if it can be scaled by them."""
    weight = contents(node.inputs[1]) if op_of(node) in _WEIGHTED else None
    if weight is None or weight.dtype != np.float32 or not weight.size:
        return None
    axis = 0 if node.op_type == "Conv" or attribute(node, "transB") else 1
    if node.op_type in _DENSE and weight.ndim != 2:
        return None
    bias = contents(operand(node, 2))
    # An integer kernel adds the bias to the bare sum of products.
    unscaled = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    fits = bias is None or (
        unscaled and bias.shape == (weight.shape[axis],) and np.isfinite(bias).all()
    )
    return axis if fits and np.isfinite(weight).all() else None


def _saturation_replaces(node: ir.Node, grid: Grid) -> bool:
    """Whether it is a clamp whose bounds the grid's own ends already keep."""
    if op_of(node) != "Clip":
        return op_of(node) == "Relu"
    low, high = scalar(operand(node, 1)), scalar(operand(node, 2))
    if low is None or high is None:
        return False
    slack = grid.scale / 2
    return low - slack <= -grid.zero * grid.scale and (255 - grid.zero) * grid.scale <= high + slack
