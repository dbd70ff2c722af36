"""Indexing, reshaping and broadcasting of tensors with free axes, against NumPy."""

import itertools
import math

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from symserve.converter.axes import Axes, Origin
from symserve.converter.builder import Builder
from symserve.converter.kernels import IR_VERSION
from symserve.converter.sizes import product, substitute
from symserve.errors import ConversionError

seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)
#: For each axis, its size and whether the converter is kept from knowing it.
layouts = st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=4)


class Subject:
    """An input of a graph, and the array that it stands for."""

    def __init__(self, layout):
        self.g = Builder(Axes())
        self.sizes = {f"axis{i}": size for i, (size, _) in enumerate(layout)}
        shape = [
            self.g.axes.declare(name, Origin.NAMED) if free else size
            for name, (size, free) in zip(self.sizes, layout, strict=True)
        ]
        self.array = np.arange(math.prod(self.sizes.values())).reshape(*self.sizes.values())
        self.value = self.g.input(self.g.unique("x"), self.array.dtype, shape)

    def assert_gives(self, value, expected):
        assert tuple(substitute(dim, self.sizes) for dim in value.shape) == expected.shape
        self.g.output(value, self.g.unique("y"))
        model = ir.to_proto(ir.Model(self.g.graph, ir_version=IR_VERSION))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        (result,) = session.run(None, {"x": self.array})
        np.testing.assert_array_equal(result, expected, strict=True)


def fixed(*shape):
    return Subject([(size, False) for size in shape]).value


@st.composite
def indices_within(draw, size):
    if draw(st.booleans()):
        return draw(st.integers(-size, size - 1))
    low, high = sorted(draw(st.integers(0, size - 1)) for _ in range(2))
    low, high = (draw(st.sampled_from([None, bound, bound - size])) for bound in (low, high))
    step = draw(st.sampled_from([None, 1, 2, -1, -3]))
    return slice(high, low, step) if step and step < 0 else slice(low, high, step)


@seeded
@given(layouts, st.data())
def test_indexing_within_free_axes(layout, data):
    x = Subject(layout)
    key = [data.draw(indices_within(size)) for size in x.array.shape]
    skipped = data.draw(st.integers(0, len(key)))
    key[skipped : skipped + data.draw(st.integers(0, 2))] = [...]
    for _ in range(data.draw(st.integers(0, 2))):
        key.insert(data.draw(st.integers(0, len(key))), None)
    x.assert_gives(x.value[tuple(key)], x.array[tuple(key)])


@seeded
@given(arrays.array_shapes(max_dims=3, min_side=0), st.data())
def test_any_basic_index_of_fixed_axes(shape, data):
    x = Subject([(size, False) for size in shape])
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    x.assert_gives(x.value[key], x.array[key])


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("step", [1, 2, -1, -2])
def test_clamped_slices_may_exceed_their_axis(step, free):
    bounds = [None, -9, -4, -3, -1, 0, 1, 3, 9]
    spans = [slice(start, stop, step) for start, stop in itertools.product(bounds, repeat=2)]
    for size in (1, 3, 5):
        x = Subject([(size, free)])
        parts = [x.value.clamped([span]) for span in spans]
        expected = [x.array[span] for span in spans]
        assert [substitute(part.size, x.sizes) for part in parts] == list(map(len, expected))
        x.assert_gives(x.g.concat(parts, 0), np.concatenate(expected))


@seeded
@given(layouts, st.data())
def test_reshaping_to_any_grouping_of_the_axes(layout, data):
    x = Subject(layout)
    groups = [data.draw(st.integers(0, 3)) for _ in layout]
    dims = list(zip(x.value.shape, groups, strict=True))
    shape = [product(dim for dim, group in dims if group == i) for i in range(max(groups) + 1)]
    if data.draw(st.booleans()):
        shape[data.draw(st.integers(0, len(shape) - 1))] = -1
    expected = x.array.reshape([substitute(dim, x.sizes) for dim in shape])
    x.assert_gives(x.value.reshape(*shape), expected)


@seeded
@given(layouts, st.data())
def test_broadcasting_to_fixed_free_and_empty_axes(layout, data):
    x = Subject(layout)
    first, last = (data.draw(st.sampled_from([0, 1, 3, *x.value.shape])) for _ in range(2))
    shape = [first, *x.value.shape, last]
    expected = np.broadcast_to(x.array[..., None], [substitute(dim, x.sizes) for dim in shape])
    x.assert_gives(x.value[..., None].broadcast_to(*shape), expected)


def test_a_reshape_that_keeps_the_batch_needs_no_shape_arithmetic():
    x = Subject([(2, True), (3, False), (4, True)])
    batch, channels, width = x.value.shape
    x.value.reshape(batch, channels * width)
    assert [node.op_type for node in x.g.graph] == ["Reshape"]


def test_what_changes_nothing_adds_no_node():
    x = Subject([(2, True), (3, False)]).value
    same = [x[...], x[0:, :3], x.reshape(-1, 3), x.transpose(0, 1), x.broadcast_to(*x.shape)]
    assert all(value is x for value in same)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda x: x.reshape(4, -1), "must be equal"),
        (lambda x: x.reshape(-1, -1), "is not a shape"),
        (lambda x: x.transpose(0, 0), "no permutation"),
        (lambda x: x.axis(2), "out of range"),
        (lambda x: x[0, 0, 0], "too few axes"),
        (lambda x: x.broadcast_to(3), "does not broadcast"),
        (lambda x: x.broadcast_to(4, 3), "must be equal"),
        (
            lambda x: x.expect([None, 4], "weight"),
            r"weight has shape \(2, 3\), expected \(any, 4\)",
        ),
    ],
)
def test_what_numpy_rejects_is_refused(operation, message):
    with pytest.raises(ConversionError, match=message):
        operation(fixed(2, 3))
