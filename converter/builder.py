"""Build an ONNX graph node by node. Every value has a type and a shape, and constants fold."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from symserve.converter import kernels
from symserve.converter.attributes import BOOL, FLOAT32, INT64, DType
from symserve.converter.axes import Axes, Origin
from symserve.converter.kernels import Call, Inferred
from symserve.converter.sizes import Dim, Factor, Shape, Size, total
from symserve.converter.value import Operand, Value
from symserve.errors import ConversionError, ModelError
from symserve.ops.custom.definition import DOMAIN, Operator, TensorType
from symserve.ops.program import blaming
from symserve.ops.standard import BROADCASTING

#: A constant up to this many elements is shared by content and shown to shape inference.
_SMALL = 64
#: The types to compute in when there is no kernel for a tensor's own, by NumPy's kind, best first.
_STAND_INS = {
    "b": ("uint8", "int32", "int64", "float32"),
    "u": ("int32", "int64", "float64", "float32"),
    "i": ("int32", "int64", "float64", "float32"),
    "f": ("float32",),
}


class Builder:
    """`g.Conv(x, w, pads=...)` adds any ONNX operator and returns its result.

    Where ONNX cannot infer the result's sizes, pass them as `shape=`. A size left unknown gets a
    name of its own, and is read from the tensor if a later node needs it.
    """

    def __init__(self, axes: Axes, *, numpy_shapes: bool = False, mxnet2: bool = False) -> None:
        self.axes = axes
        #: In MXNet's NumPy mode tensors may have no axes, and a size of 0 means empty.
        self.numpy_shapes = numpy_shapes
        #: Whether MXNet 2 saved the graph. It changed the result types of some NumPy operators.
        self.mxnet2 = mxnet2
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": kernels.OPSET}, name="main")
        #: The MXNet node being lowered, after which new values are named.
        self.layer = "main"
        self._current = self.graph
        self._names: Counter[str] = Counter()
        self._small_constants: dict[tuple[DType, Shape, bytes], Value] = {}
        self._deferred = 0
        self._unknown = 0
        # Both are scoped, because a subgraph's values are not visible outside it.
        self._axis_sources: ChainMap[str, tuple[Value, int]] = ChainMap()
        self._size_values: ChainMap[Size, Value] = ChainMap()

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op[0].isupper():
            raise AttributeError(op)

        def add(*inputs: Operand | None, shape: Any = None, **attributes: Any) -> Value:
            return self.multi(op, 1, *inputs, shapes=[shape], **attributes)[0]

        return add

    def multi(
        self,
        op: str,
        outputs: int,
        /,
        *operands: Operand | None,
        shapes: Sequence[Sequence[Dim | None] | None] | None = None,
        **attributes: Any,
    ) -> list[Value]:
        """Add an operator with several outputs. Inputs and attributes that are None are omitted."""
        inputs = self._as_inputs(op, operands)
        settings = tuple((k, _frozen(v)) for k, v in attributes.items() if v is not None)
        call = Call(op, settings, tuple(None if v is None else v.dtype for v in inputs), outputs)
        if op in BROADCASTING and not (shapes and shapes[0] is not None):
            shapes = [self.broadcast_shape(*(v.shape for v in inputs if v is not None))]
        if swap := _stand_in(call):
            return self._add_in_other_type(call, inputs, shapes, *swap)
        return self._add(call, inputs, shapes)

    def custom(self, operator: Operator, /, *inputs: Value, **attributes: Any) -> list[Value]:
        """Add a custom operator. It is never folded: it need not give the same result twice."""
        stored = operator.spelled(attributes)
        types = [TensorType(value.shape, value.dtype) for value in inputs]
        try:
            with blaming(f"the rule of {operator.name}"):
                results = operator.results(types, operator.parsed(stored))
        except ModelError as error:
            is_free = any(isinstance(dim, Size) for value in inputs for dim in value.shape)
            hint = "; if it needs a fixed size, give one with --shape" if is_free else ""
            raise ConversionError(f"{error} (on {list(inputs)}{hint})") from error
        self.graph.opset_imports[DOMAIN] = 1
        stored |= {name: ir.AttrInt64s(name, []) for name, value in stored.items() if value == []}
        inferred = [Inferred(result.dtype, result.shape) for result in results]
        return self.add_node(operator.name, inputs, stored, inferred, DOMAIN)

    # Tensors that lowerings often need.

    def constant(self, contents: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        array = np.asarray(contents, dtype)
        if array.size > _SMALL:
            return self._new_constant(array)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._small_constants:
            self._small_constants[key] = self._new_constant(array)
        return self._small_constants[key]

    def tensor(self, operand: Operand, dtype: DTypeLike | None = None) -> Value:
        """A number, a size or a list of them as a tensor; by default int64, float32 or bool."""
        if isinstance(operand, Value | np.ndarray | np.generic):
            return operand if isinstance(operand, Value) else self.constant(operand)
        if isinstance(operand, Size):
            value = self._size_value(operand).reshape()
        elif isinstance(operand, Sequence) and any(isinstance(item, Size) for item in operand):
            value = self.concat([self._size_value(item) for item in operand], 0)
        else:
            array = np.array(operand, INT64 if operand in ((), []) else None)
            default = {"b": BOOL, "i": INT64}.get(array.dtype.kind, FLOAT32)
            with np.errstate(all="ignore"):  # a cast as in C, which is what MXNet does
                return self.constant(array.astype(default if dtype is None else dtype))
        return value if dtype is None else value.astype(dtype)

    def full(self, shape: Sequence[Dim], fill: float, dtype: DTypeLike) -> Value:
        return self.tensor(fill, dtype).broadcast_to(*shape)

    def arange(self, count: Dim, dtype: DTypeLike = INT64) -> Value:
        return self.Range(0, count, 1, shape=[count]).astype(dtype)

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        axis = values[0].axis(axis)
        shape: list[Dim | None] = [*values[0].shape]
        for value in values[1:]:
            shape[axis] = None
            shape = [*value.expect(shape, "an input").shape]
        shape[axis] = total(value.shape[axis] for value in values)
        return self.Concat(*values, axis=axis, shape=shape) if len(values) > 1 else values[0]

    def stack(self, values: Sequence[Value], axis: int) -> Value:
        return self.concat([self.Unsqueeze(value, [axis]) for value in values], axis)

    # Sizes.

    def broadcast_shape(self, *shapes: Shape) -> Shape:
        columns = zip_longest(*map(reversed, shapes), fillvalue=1)
        return tuple(reduce(self.axes.broadcast, column) for column in columns)[::-1]

    def deferred_size(self) -> Dim:
        """A size that MXNet leaves to be inferred from the tensor's consumers."""
        self._deferred += 1
        return self.axes.declare(f"deferred:{self._deferred}", Origin.DEFERRED)

    def is_visible(self, dim: Dim) -> bool:
        """Whether the current graph can compute this size."""
        return isinstance(dim, int) or all(
            name in self._axis_sources or name in self.axes.origins for name in dim.axes
        )

    # Graphs and their ends.

    def unique(self, name: str) -> str:
        """Reserve the name, with a number added if it is taken."""
        candidate = name
        while self._names[candidate]:
            candidate = f"{name}_{self._names[name]}"
            self._names[name] += 1
        self._names[candidate] = 1
        return candidate

    def input(self, name: str, dtype: DType, shape: Sequence[Dim | None]) -> Value:
        """Add an input to the current graph, under a name that `unique` has reserved."""
        value = self._wrap(ir.Value(name=name), dtype, shape)
        self._current.inputs.append(value.onnx)
        return value

    def output(self, value: Value, name: str) -> None:
        """Add an output to the current graph, under a name that `unique` has reserved."""
        if value.onnx.name != name or value.onnx.producer() is None:
            (value,) = self.add_node("Identity", [value], {}, [Inferred(value.dtype, value.shape)])
            value.onnx.name = name
        self._current.outputs.append(value.onnx)

    @contextmanager
    def subgraph(self) -> Iterator[ir.Graph]:
        """Send new nodes to a nested graph. `control.py` has the usual ways to use one."""
        outer = self._current, self._axis_sources, self._size_values
        self._current = ir.Graph([], [], nodes=[], name=self.unique(f"{self.layer}/body"))
        self._axis_sources = self._axis_sources.new_child()
        self._size_values = self._size_values.new_child()
        try:
            yield self._current
        finally:
            self._current, self._axis_sources, self._size_values = outer

    def add_node(
        self,
        op: str,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, Any],
        results: Sequence[Inferred],
        domain: str = "",
    ) -> list[Value]:
        """Add a node as it is: nothing is inferred, checked or folded."""
        name = self.unique(f"{self.layer}/{op}")
        outputs = [ir.Value(name=self.unique(f"{name}:{i}")) for i in range(len(results))]
        wired = [None if value is None else self._stored(value) for value in inputs]
        self._current.append(
            ir.node(op, wired, attributes, domain=domain, outputs=outputs, name=name)
        )
        return [self._wrap(o, *result) for o, result in zip(outputs, results, strict=True)]

    # Internals.

    def _as_inputs(self, op: str, operands: Sequence[Operand | None]) -> list[Value | None]:
        operands = list(operands)
        while operands and operands[-1] is None:
            operands.pop()
        variables = _spread(kernels.type_variables(op)[0], len(operands))
        pairs = list(zip(variables, operands, strict=True))
        types = {v: o.dtype for v, o in pairs if isinstance(o, Value | np.ndarray | np.generic)}
        return [None if o is None else self.tensor(o, types.get(v)) for v, o in pairs]

    def _add(self, call: Call, inputs: Sequence[Value | None], shapes: Any) -> list[Value]:
        results = kernels.infer(
            call,
            tuple(None if v is None else v.shape for v in inputs),
            tuple(None if v is None else _small_contents(v) for v in inputs),
        )
        results = [
            result if shape is None else Inferred(result.dtype, tuple(shape))
            for result, shape in zip_longest(results, shapes or ())
        ]
        if all(value is None or value.constant is not None for value in inputs):
            arrays = [None if value is None else value.constant for value in inputs]
            folded = kernels.fold(call, arrays, [result.shape for result in results])
            if folded is not None:
                return [self.constant(array) for array in folded]
        return self.add_node(call.op, inputs, dict(call.attributes), results)

    def _add_in_other_type(
        self, call: Call, inputs: Sequence[Value | None], shapes: Any, variable: str, other: Call
    ) -> list[Value]:
        takes, gives = kernels.type_variables(call.op)
        own = np.dtype(call.dtypes[takes.index(variable)])
        typed = zip(inputs, other.dtypes, strict=True)
        cast = [None if v is None or dtype is None else v.astype(dtype) for v, dtype in typed]
        results = zip(self._add(other, cast, shapes), _spread(gives, call.outputs), strict=True)
        return [value.astype(own) if kind == variable else value for value, kind in results]

    def _wrap(self, onnx: ir.Value, dtype: DType, shape: Sequence[Dim | None] | None) -> Value:
        if shape is None:
            raise ConversionError(f"the rank of {onnx.name} cannot be inferred")
        dims = tuple(self._unknown_size() if dim is None else dim for dim in shape)
        onnx.dtype = ir.DataType.from_numpy(dtype)
        onnx.shape = ir.Shape([dim if isinstance(dim, int) else dim.text for dim in dims])
        value = Value(self, onnx, dtype, dims)
        for axis, dim in enumerate(dims):
            if isinstance(dim, Size) and dim.text in dim.axes:
                self._axis_sources.setdefault(dim.text, (value, axis))
        return value

    def _unknown_size(self) -> Size:
        self._unknown += 1
        return Size.named(f"size:{self._unknown}")

    def _new_constant(self, array: Any) -> Value:
        return Value(self, ir.Value(const_value=ir.Tensor(array)), array.dtype, array.shape, array)

    def _stored(self, value: Value) -> ir.Value:
        """A constant enters the graph only when a node reads it: most are folded away before."""
        onnx = value.onnx
        if value.constant is not None and not onnx.is_initializer():
            onnx.name = self.unique(onnx.name or f"{self.layer}/constant")
            self._wrap(onnx, value.dtype, value.constant.shape)
            self.graph.register_initializer(onnx)
        return onnx

    def _size_value(self, size: float | Size) -> Value:
        """The size as an int64 tensor of shape (1,)."""
        if not isinstance(size, Size):
            return self.tensor([size], INT64)
        if size not in self._size_values:
            terms = [
                [*map(self._factor_value, monomial)]
                + ([self._size_value(c)] if c != 1 or not monomial else [])
                for monomial, c in size.terms.items()
            ]
            self._size_values[size] = reduce(self.Add, (reduce(self.Mul, term) for term in terms))
        return self._size_values[size]

    def _factor_value(self, factor: Factor) -> Value:
        if (size := Size({(factor,): 1})) in self._size_values:
            return self._size_values[size]
        if factor.operation:
            a, b = map(self._size_value, factor.operands)
            operation = {"min": self.Min, "max": self.Max}.get(factor.operation)
            value = operation(a, b) if operation else (a - self.Mod(a, b)) / b
        elif factor.text in self._axis_sources:
            source, axis = self._axis_sources[factor.text]
            value = self.Shape(source, start=axis, end=axis + 1)
        else:  # deferred: this graph is lowered again once the size is known
            value = self.input(self.unique(factor.text), INT64, [1])
        self._size_values[size] = value
        return value


def _frozen(attribute: Any) -> Any:
    return tuple(attribute) if isinstance(attribute, list | range) else attribute


def _spread(variables: list[str], count: int) -> list[str]:
    """One type variable for each of `count` places: the last of a schema may be variadic."""
    return (variables + variables[-1:] * count)[:count]


def _small_contents(value: Value) -> bytes | None:
    small = value.constant is not None and value.constant.size <= _SMALL and value.rank <= 1
    return value.constant.tobytes() if small and value.constant is not None else None


def _stand_in(call: Call) -> tuple[str, Call] | None:
    """If onnxruntime lacks a kernel: the type variable to change, and the call with it changed."""
    takes, gives = kernels.type_variables(call.op)
    if not takes:
        return None
    variable = gives[0] if gives[0] in takes else takes[0]
    own = call.dtypes[takes.index(variable)]
    if own is None or own == FLOAT32 or kernels.kernel(call) is not None:
        return None
    places = _spread(takes, len(call.dtypes))
    for name in _STAND_INS.get(own.kind, ("float32",)):
        if name.startswith("float") or np.can_cast(own, name):
            dtypes = tuple(
                np.dtype(name) if place == variable and dtype is not None else dtype
                for place, dtype in zip(places, call.dtypes, strict=True)
            )
            if kernels.kernel(other := call._replace(dtypes=dtypes)) is not None:
                return variable, other
    return None
