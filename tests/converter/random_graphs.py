"""Draw ONNX graphs that are dense in what the passes look for."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

#: Stands for the free batch axis while a graph is drawn. No other axis gets this size.
BATCH = 7


class RandomGraph:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        # Equal sides make a wrong permutation give wrong values, rather than an error.
        sides = self.pick([(3, 3, 3), (2, 3, 4), (4, 1, 4), (2, 2, 2)])
        self.shapes = {"x": (self.pick([BATCH, BATCH, 1, 3]), *sides)}
        steps = [getattr(self, name) for name in dir(self) if name.startswith("draw_")]
        steps += [self.draw_transpose] * 6 + [self.draw_convolution, self.draw_affine] * 2
        for _ in range(self.random.integers(3, 16)):
            names = list(self.shapes)
            x = names[-1] if self.random.random() < 0.7 else self.pick(names)
            if self.shapes[x] and math.prod(self.shapes[x]) < 5000:
                self.pick(steps)(x, self.shapes[x])

    def model(self):
        def info(name):
            shape = ["N" if size == BATCH else size for size in self.shapes[name]]
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        read = {name for node in self.nodes for name in node.input}
        outputs = [name for name in self.shapes if name not in read or self.random.random() < 0.1]
        graph = helper.make_graph(
            self.nodes, "random", [info("x")], list(map(info, outputs)), self.constants
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])

    def feed(self, batch):
        shape = [batch if size == BATCH else size for size in self.shapes["x"]]
        return {"x": self.random.normal(size=shape).astype(np.float32)}

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def fixed_axis(self, shape):
        return self.pick([axis for axis, size in enumerate(shape) if size != BATCH] or [None])

    def constant(self, values, dtype=np.int64):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def weight(self, *shape, low=-1.0):
        return self.constant(self.random.uniform(low, 1.5, shape), np.float32)

    def add(self, op, inputs, shape, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        if shape is not None:
            self.shapes[name] = tuple(map(int, shape))
        return name

    def draw_transpose(self, x, shape):
        order = self.random.permutation(len(shape)).tolist()
        if len(shape) == 4 and self.random.random() < 0.6:
            order = self.pick([[0, 2, 3, 1], [0, 3, 1, 2]])
        self.add("Transpose", [x], [shape[axis] for axis in order], perm=order)

    def draw_unary(self, x, shape):
        self.add(self.pick(["Relu", "Tanh", "Neg", "Identity"]), [x], shape)

    def draw_bound(self, x, shape):
        self.add(self.pick(["Max", "Min"]), [x, self.weight()], shape)

    def draw_binary(self, x, shape):
        def fits(other):
            return len(other) <= len(shape) and all(
                a in (1, b) for a, b in zip(other[::-1], shape[::-1], strict=False)
            )

        other = self.pick([name for name, each in self.shapes.items() if fits(each)])
        self.add(self.pick(["Add", "Sub", "Max"]), list(self.random.permutation([x, other])), shape)

    def draw_affine(self, x, shape):
        axis = self.pick([1, 1, self.random.integers(len(shape))]) % len(shape)
        sizes = [size if i == axis and size != BATCH else 1 for i, size in enumerate(shape)]
        vector = self.weight(*sizes[self.pick([0, axis, len(shape)]) :], low=0.5)
        op = self.pick(["Add", "Sub", "Mul", "Div"])
        self.add(op, [vector, x] if op != "Div" and self.pick([0, 1]) else [x, vector], shape)

    def draw_batch_norm(self, x, shape):
        if len(shape) > 1 and shape[1] != BATCH:
            self.add(
                "BatchNormalization",
                [x, *(self.weight(shape[1], low=0.5) for _ in range(4))],
                shape,
            )

    def draw_convolution(self, x, shape):
        if len(shape) != 4 or BATCH in shape[1:]:
            return
        groups, size = self.pick([1, 1, shape[1]]), self.pick([1, 3])
        filters = groups * self.pick([1, 2])
        op = self.pick(["Conv", "Conv", "ConvTranspose"])
        sizes = (filters, shape[1] // groups) if op == "Conv" else (shape[1], filters // groups)
        inputs = [x, self.weight(*sizes, size, size), self.weight(filters)][: self.pick([2, 3])]
        self.add(op, inputs, (shape[0], filters, *shape[2:]), group=groups, pads=[size // 2] * 4)

    def draw_dense(self, x, shape):
        if BATCH in shape[1:] or len(shape) < 2:
            return
        width = math.prod(shape[1:])
        flat = self.add("Flatten", [x], self.pick([None, None, (shape[0], width)]))
        if self.pick([0, 1]):
            self.add("Gemm", [flat, self.weight(3, width), self.weight(3)], (shape[0], 3), transB=1)
        else:
            self.add(self.pick(["Gemm", "MatMul"]), [flat, self.weight(width, 3)], (shape[0], 3))

    def draw_matmul(self, x, shape):
        if shape[-1] != BATCH:
            op = "Gemm" if len(shape) == 2 else "MatMul"
            self.add(op, [x, self.weight(shape[-1], 3)], (*shape[:-1], 3))

    def draw_softmax(self, x, shape):
        self.add("Softmax", [x], shape, axis=int(self.random.integers(-len(shape), len(shape))))

    def draw_layer_norm(self, x, shape):
        if shape[-1] != BATCH:
            self.add("LayerNormalization", [x, self.weight(shape[-1])], shape, epsilon=0.1)

    def draw_reduction(self, x, shape):
        axes, keep = (
            self.random.permutation(len(shape))[: self.pick([1, 2])].tolist(),
            self.pick([0, 1]),
        )
        sizes = [1 if i in axes else size for i, size in enumerate(shape) if keep or i not in axes]
        self.add(
            self.pick(["ReduceMean", "ReduceMax"]), [x, self.constant(axes)], sizes, keepdims=keep
        )

    def draw_resizing(self, x, shape):
        if (axis := self.fixed_axis(shape)) is None:
            return
        size, unit = shape[axis], np.eye(len(shape), dtype=int)[axis]
        twin = self.pick([name for name, each in self.shapes.items() if each == shape])
        op, inputs, new, attributes = self.pick(
            [
                ("Concat", [x, twin], 2 * size, {"axis": axis}),
                ("Pad", [x, self.constant([*unit, *unit])], size + 2, {}),
                ("Pad", [x, self.constant([*unit, *0 * unit])], size + 1, {"mode": "edge"}),
                ("Tile", [x, self.constant(unit + 1)], 2 * size, {}),
                (
                    "Slice",
                    [x, *(self.constant([n]) for n in (-1, -99, axis, -2))],
                    (size + 1) // 2,
                    {},
                ),
                ("Gather", [x, self.constant([0, size - 1])], 2, {"axis": axis}),
            ]
        )
        if new != BATCH:
            self.add(op, inputs, (*shape[:axis], new, *shape[axis + 1 :]), **attributes)

    def draw_rank_change(self, x, shape):
        axis = int(self.random.integers(len(shape)))
        without = shape[:axis] + shape[axis + 1 :]
        if shape[axis] == 1:
            self.add("Squeeze", [x, self.constant([axis])], without)
        elif len(shape) < 5 and self.pick([0, 1]):
            self.add("Unsqueeze", [x, self.constant([axis])], (*shape[:axis], 1, *shape[axis:]))
        else:
            self.add("Gather", [x, self.constant(0)], without, axis=axis)

    def draw_reshape(self, x, shape):
        axis = int(self.random.integers(len(shape)))
        pair = shape[axis : axis + 2]
        if BATCH in pair:
            return
        size = math.prod(pair)
        new = (*shape[:axis], *self.pick([(size,), pair[::-1], (1, size)]), *shape[axis + 2 :])
        if BATCH not in shape or self.pick([0, 1]):
            target = self.constant([-1 if size == BATCH else size for size in new])
        else:  # as PyTorch writes it
            batch = self.add(
                "Gather", [self.add("Shape", [x], None), self.constant([shape.index(BATCH)])], None
            )
            target = self.add(
                "Concat", [batch if n == BATCH else self.constant([n]) for n in new], None, axis=0
            )
        self.add("Reshape", [x, target], new)
