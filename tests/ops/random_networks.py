"""Random graphs of the operators that the CPU provider takes, with free sizes."""

import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from symserve import features

needs_kernels = pytest.mark.skipif(
    sys.platform != "linux" or not features.is_enabled("CPU_AVX2"),
    reason="the kernels need Linux and AVX2",
)


class Sketch:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.shapes, self.inputs = [], [], {}, {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def input(self, shape):
        name = f"in{len(self.inputs)}"
        self.inputs[name] = self.rng.standard_normal(shape).astype("f4")
        self.shapes[name] = tuple(shape)
        return name

    def constant(self, array):
        self.constants.append(
            numpy_helper.from_array(np.asarray(array, "f4"), f"k{len(self.constants)}")
        )
        return self.constants[-1].name

    def normal(self, *shape, scale=1.0):
        return self.constant(self.rng.standard_normal(shape) * scale)

    def add(self, op, inputs, shape=None, **attributes):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        self.shapes[name] = self.shapes[inputs[0]] if shape is None else tuple(shape)
        return name

    def slid(self, x, channels, kernel, strides=(1, 1), pads=(0,) * 4, dilations=(1, 1), **_):
        images, _, *sides = self.shapes[x]
        rooms = np.add(sides, pads[:2]) + pads[2:] - np.subtract(kernel, 1) * dilations - 1
        return images, channels, *(rooms // strides + 1).tolist()

    def conv(self, x, filters, kernel=(3, 3), bias=True, **attributes):
        channels = self.shapes[x][1]
        weights = self.normal(
            filters, channels, *kernel, scale=(channels * np.prod(kernel)) ** -0.5
        )
        shape = self.slid(x, filters, kernel, **attributes)
        return self.add("Conv", [x, weights, *[self.normal(filters)] * bias], shape, **attributes)

    def unary(self, x):
        op = self.pick("Abs", "Clip", "HardSigmoid", "LeakyRelu", "Neg", "Relu", "Sigmoid", "Tanh")
        if op == "Clip":
            return self.add(op, [x, self.pick("", self.constant(-0.5)), self.constant(1.5)])
        return self.add(op, [x], **({"alpha": 0.3} if op in ("HardSigmoid", "LeakyRelu") else {}))

    def binary(self, x, other, shape=None):
        op = self.pick("Add", "Div", "Max", "Min", "Mul", "Sub", "Sum")
        if op == "Div":
            root = self.add("Sqrt", [self.add("Add", [self.add("Abs", [x]), self.constant(1)])])
            return self.add(op, [other, root], shape or self.shapes[x])
        return self.add(op, self.pick([x, other], [other, x]), shape or self.shapes[x])

    def model(self, outputs, free=(0, 2, 3)):
        inputs = [
            helper.make_tensor_value_info(
                name,
                TensorProto.FLOAT,
                [None if axis in free else n for axis, n in enumerate(array.shape)],
            )
            for name, array in self.inputs.items()
        ]
        ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "random", inputs, ends, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def some_outputs(self):
        made = [node.output[0] for node in self.nodes]
        read = {name for node in self.nodes for name in node.input}
        return [name for name in made if name not in read or self.rng.random() < 0.1]


def images(seed, layers=7):
    s = Sketch(seed)
    widths = (3, 16, 20, 32, 48, 64, 70, 128)
    x = s.input((s.pick(1, 2, 3), s.pick(*widths[1:]), *s.rng.integers(5, 24, 2).tolist()))
    x = s.conv(x, s.pick(*widths), pads=s.pick([1] * 4, [0] * 4, [2, 0, 1, 3]))
    for _ in range(layers):
        shape = count, channels, *sides = s.shapes[x]
        alike = [n for n, other in s.shapes.items() if other[2:] == shape[2:]]
        kernel = [int(s.rng.integers(1, min(side, 4) + 1)) for side in sides]
        window = {
            "strides": s.rng.integers(1, 3, 2).tolist(),
            "pads": [int(s.rng.integers(taps)) for taps in kernel * 2],
        }
        match s.rng.integers(11):
            case 0:
                x = s.conv(x, s.pick(channels, *widths), bias=s.pick(True, False), pads=[1] * 4)
            case 1:
                x = s.conv(x, s.pick(*widths), kernel, **window)
            case 2:
                x = s.conv(x, s.pick(channels, *widths), (1, 1))
            case 3:
                x = s.conv(x, channels, pads=[2] * 4, dilations=[2, 2])
            case 4:
                more = {"count_include_pad": s.pick(0, 1)}
                op, more = s.pick(("MaxPool", {}), ("AveragePool", more))
                shape = s.slid(x, channels, kernel, **window)
                x = s.add(op, [x], shape, kernel_shape=kernel, **window, **more)
            case 5:
                gate = s.add(
                    s.pick("GlobalAveragePool", "GlobalMaxPool"), [x], (count, channels, 1, 1)
                )
                x = s.binary(x, s.unary(gate))
            case 6:
                other = s.pick(*alike)
                x = s.add(
                    "Concat", [x, other], (count, channels + s.shapes[other][1], *sides), axis=1
                )
            case 7:
                x = s.binary(x, s.pick(*[n for n in alike if s.shapes[n] == shape]))
            case 8:
                variance = s.constant(s.rng.uniform(0.5, 2, channels))
                x = s.add("BatchNormalization", [x, *(s.normal(channels) for _ in "abc"), variance])
                x = s.add("PRelu", [x, s.normal(channels, 1, 1)])
            case 9:
                x = s.add(
                    "Conv", [x, s.normal(channels, 1, 1, 1), s.normal(channels)], group=channels
                )
                x = s.binary(x, s.pick(s.normal(), s.normal(1, channels, 1, 1), s.normal(sides[1])))
            case _:
                s.add("Sin", [x])  # which we do not take
                x = s.unary(s.pick(x, s.nodes[-1].output[0]))
    return s.model(s.some_outputs()), s.inputs


def chain(seed, length=8):
    s = Sketch(seed)
    full = [s.pick(1, 2, 3, 17, 40) for _ in range(s.rng.integers(0, 5))]

    def shape():
        return [s.pick(1, size, size) for size in full][s.rng.integers(len(full) + 1) :]

    made = [s.input(full), s.input(shape())]
    for _ in range(length):
        x, other = s.pick(*made[-3:]), s.pick(*made, None)
        sizes = shape() if other is None else s.shapes[other]
        both = np.broadcast_shapes(s.shapes[x], sizes)
        made.append(s.binary(x, other or s.normal(*sizes), both) if s.pick(0, 1) else s.unary(x))
    return s.model(s.some_outputs(), free=range(4)), s.inputs
