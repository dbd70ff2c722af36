"""A custom operator is a rule for its results' types, and a body that computes them."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from symserve.errors import ModelError
from symserve.ops.program import listed

#: Of their nodes in an ONNX file.
DOMAIN = "symserve"
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, init=False)
class TensorType:
    """While a model is converted, a size may be a symbol that allows `+`, `-`, `*`, `//` and `%`.

    In a result, None is a size that only the values decide.
    """

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Sequence[Any], dtype: DTypeLike = "float32") -> None:
        sizes = tuple(int(size) if isinstance(size, np.integer) else size for size in shape)
        if any(isinstance(s, float | str) or (isinstance(s, int) and s < 0) for s in sizes):
            raise ValueError(f"{list(sizes)} is not a shape")
        vars(self).update(shape=sizes, dtype=np.dtype(dtype))

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def admits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(
            own == size for own, size in zip(self.shape, shape, strict=True) if isinstance(own, int)
        )


Rule = Callable[..., TensorType | Sequence[TensorType]]


class Operator:
    """What `operator` returns. Give it a body with `kernel` or `numpy`."""

    def __init__(
        self, name: str, rule: Rule, outputs: Sequence[str], batched: Collection[str]
    ) -> None:
        self.name, self.rule, self.outputs = name, rule, tuple(outputs)
        parameters = inspect.signature(rule, eval_str=True).parameters.values()
        self.inputs = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self.attributes = {p.name: typed(p) for p in parameters if p.kind is p.KEYWORD_ONLY}
        if any(p.kind is p.VAR_KEYWORD for p in self.inputs):
            raise ModelError(f"{name} must name each of its attributes")
        names = [p.name for p in self.inputs if p.kind is not p.VAR_POSITIONAL]
        if strangers := sorted(set(batched) - set(names)):
            raise ModelError(f"{name} has no input {strangers[0]!r} to batch")
        #: The positions of the inputs whose rows stay apart.
        self.batched = [names.index(each) for each in batched]
        self.body: Callable[..., Any] | None = None
        self.is_kernel = False
        self.axes: int | None = None

    @overload
    def kernel(self, body: F) -> F: ...
    @overload
    def kernel(self, *, axes: int) -> Callable[[F], F]: ...
    def kernel(self, body: F | None = None, *, axes: int | None = None) -> Any:
        """Decorates `body(index, *inputs, *outputs, **attributes)`, for numba to compile.

        It is called, in any order and in parallel, with each index of the first output, or of that
        output's first `axes` axes. The outputs start as zeros.
        """
        if body is None:
            self.axes = axes
            return self.kernel
        self.numpy(body)
        self.is_kernel = True
        return body

    def numpy(self, body: F) -> F:
        """Decorates `body(*inputs, **attributes)`, which takes and returns NumPy arrays."""
        if self.body:
            raise ModelError(f"{self.name} already has a body")
        self.body = body
        return body

    def results(
        self, inputs: Sequence[TensorType], attributes: Mapping[str, Any]
    ) -> list[TensorType]:
        returned = self.rule(*inputs, **attributes)
        results = listed(returned)
        count = len(self.outputs)
        if len(results) != count or not all(isinstance(each, TensorType) for each in results):
            raise ModelError(f"its rule returned {returned!r:.80}, not {count} TensorType")
        return results

    def spelled(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """As a node holds them. Defaults too, so that a file keeps its meaning if they change."""
        return {
            name: _spelled(value)
            for name, parameter in self.attributes.items()
            if (value := attributes.get(name, parameter.default)) is not None
            or parameter.default is not None
        }

    def parsed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The reverse of `spelled`."""
        if strangers := sorted(stored.keys() - self.attributes.keys()):
            raise ModelError(f"it has no attribute {strangers[0]!r}")
        attributes = {}
        for name, parameter in self.attributes.items():
            if name not in stored and parameter.default is parameter.empty:
                raise ModelError(f"the attribute {name!r} is missing")
            try:
                given = stored.get(name, parameter.default)
                is_unset = given is None and name not in stored
                kind = type(None) if is_unset else parameter.annotation
                attributes[name] = msgspec.convert(given, kind, strict=False)
            except msgspec.ValidationError as error:
                raise ModelError(f"the attribute {name!r}: {error}") from None
        return attributes


OPERATORS: dict[str, Operator] = {}


def operator(
    name: str, *, outputs: Sequence[str] = ("output",), batched: Collection[str] = ()
) -> Callable[[Rule], Operator]:
    """Register a custom operator. MXNet's `Custom` nodes with this `op_type` become it.

    The decorated function takes a `TensorType` for each input, then the attributes as keyword-only
    parameters, and returns a `TensorType` for each output.

    outputs: their names, as `list_outputs` gave them in MXNet.
    batched: inputs of which row r decides row r of each output and no other, in a time that does
        not depend on their values. Requests can then share a run.
    """
    if not isinstance(name, str):
        raise ModelError('an operator needs a name, as in @symserve.operator("name")')

    def register(rule: Rule) -> Operator:
        lists = ([each] if isinstance(each, str) else list(each) for each in (outputs, batched))
        defined = Operator(name, rule, *lists)
        if OPERATORS.setdefault(name, defined) is not defined:
            raise ModelError(f"there is already an operator called {name}")
        return defined

    return register


def typed(attribute: inspect.Parameter) -> inspect.Parameter:
    """With no annotation it has the type of its default, or else is text, as it is in MXNet."""
    if attribute.annotation is not attribute.empty:
        return attribute
    default = attribute.default
    is_telling = default is not attribute.empty and default is not None
    return attribute.replace(annotation=type(default) if is_telling else str)


def _spelled(value: object) -> object:
    if isinstance(value, tuple | list):
        items = list(map(_spelled, value))
        return items if all(isinstance(item, int) for item in items) else list(map(str, items))
    if isinstance(value, float):  # ONNX's own attributes have only 32 bits
        return repr(value)
    return "null" if value is None else int(value) if isinstance(value, bool) else value
