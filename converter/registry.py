"""The table of lowerings. A function's signature declares its operator's inputs and attributes."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from symserve.converter.attributes import parse_attribute
from symserve.converter.symbol import Edge, Node
from symserve.converter.value import Value
from symserve.errors import ConversionError
from symserve.ops.custom.definition import OPERATORS, Operator, typed
from symserve.ops.plugins import load_plugins

if TYPE_CHECKING:
    from symserve.converter.builder import Builder

Function = Callable[..., Value | Sequence[Value]]
F = TypeVar("F", bound=Function)

#: Hints to MXNet's optimizers, executors and cuDNN, which any node may carry.
_HINTS = ("ctx_group", "lr_mult", "wd_mult", "force_mirroring", "mirror_stage")
_TUNING = {"workspace", "cudnn_tune", "cudnn_off"}
_CUSTOM = "Custom"


@dataclass(frozen=True)
class Lowering:
    names: tuple[str, ...]
    function: Function
    ignore: Collection[str]
    outputs: Sequence[str] | Callable[[Node], Sequence[str]]
    reads: int | None

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function, eval_str=True).parameters.values())[1:]

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters if p.kind <= p.VAR_POSITIONAL]

    @cached_property
    def attributes(self) -> dict[str, inspect.Parameter]:
        return {p.name: typed(p) for p in self._parameters if p.kind is p.KEYWORD_ONLY}

    def arguments(self, node: Node) -> dict[str, Any]:
        """The node's attributes, parsed. Refuses whatever the signature does not provide for."""
        self._check_input_count(len(node.inputs[: self.reads]))
        arguments: dict[str, Any] = {"node": node} if "node" in self.attributes else {}
        for key, text in node.attrs.items():
            if (node.op, key) == (_CUSTOM, "op_type"):
                continue
            if key in self.attributes and key != "node":
                try:
                    arguments[key] = parse_attribute(text, self.attributes[key].annotation)
                except ValueError as error:
                    raise ConversionError(f"{key}={text!r} is not supported: {error}") from None
            elif not (key in self.ignore or "*" in self.ignore or _is_annotation(key)):
                raise ConversionError(f"the attribute {key!r} is not supported")
        for key, parameter in self.attributes.items():
            if parameter.default is parameter.empty and key not in arguments:
                raise ConversionError(f"the attribute {key!r} is missing")
        return arguments

    def _check_input_count(self, count: int) -> None:
        single = [p for p in self.inputs if p.kind is not p.VAR_POSITIONAL]
        least = sum(p.default is p.empty for p in single)
        if count < least or (count > len(single) and len(single) == len(self.inputs)):
            names = ", ".join(p.name for p in self.inputs)
            raise ConversionError(f"it has {count} inputs, but takes ({names})")


LOWERINGS: dict[str, Lowering] = {}


def lowering(
    *names: str,
    ignore: Collection[str] = (),
    outputs: Sequence[str] | Callable[[Node], Sequence[str]] = ("output",),
    reads: int | None = None,
) -> Callable[[F], F]:
    """Register a function as the lowering of an operator, under its name and its aliases.

    The name of an operator that MXNet ran in Python is `Custom:` and its `op_type`.

    The function takes the `Builder`, then the operator's inputs, then its attributes as
    keyword-only parameters with MXNet's names, types and defaults. A parameter called `node`
    receives the `Node` itself. It returns a `Value`, or a sequence of them.

    ignore: attributes that are known not to affect inference; "*" if the function reads `node`.
    outputs: what MXNet appends to the node's name to name each output; see also `numbered`.
    reads: how many leading inputs matter. The rest, such as labels, are cut from the graph.
    """

    def register(function: F) -> F:
        entry = Lowering(names, function, ignore, outputs, reads)
        for name in names:
            if LOWERINGS.setdefault(name, entry) is not entry:
                raise ValueError(f"{name} already has a lowering")
        return function

    return register


def operator_name(node: Node) -> str:
    return f"{_CUSTOM}:{node.attrs.get('op_type')}" if node.op == _CUSTOM else node.op


def lowering_of(node: Node) -> Lowering | None:
    """A lowering goes before a custom operator of the same name."""
    if (name := operator_name(node)) in LOWERINGS or node.is_variable:
        return LOWERINGS.get(name)
    load_plugins()
    operator = OPERATORS.get(name.removeprefix(f"{_CUSTOM}:"))
    return LOWERINGS.get(name) or (_calling(operator) if operator else None)


@cache
def _calling(operator: Operator) -> Lowering:
    def function(g: "Builder", /, *inputs: Value, **attributes: Any) -> list[Value]:
        return g.custom(operator, *inputs, **attributes)

    builder = inspect.Parameter("_builder", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [builder, *operator.inputs, *operator.attributes.values()]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    return Lowering((operator.name,), function, (), operator.outputs, None)


def numbered(count: int) -> list[str]:
    """MXNet's output names for an operator that declares none, given how many it has in all."""
    return ["output"] if count == 1 else [f"output{index}" for index in range(count)]


def needed_inputs(node: Node) -> list[Edge]:
    """The inputs on which the node's value depends at inference."""
    entry = lowering_of(node)
    return node.inputs[: entry.reads] if entry else node.inputs


def output_names(node: Node) -> list[str]:
    """The names that MXNet gives to the node's outputs."""
    if node.is_variable:
        return [node.name]
    suffixes = entry.outputs if (entry := lowering_of(node)) else ["output"]
    return [f"{node.name}_{s}" for s in (suffixes(node) if callable(suffixes) else suffixes)]


def _is_annotation(key: str) -> bool:
    return key in _TUNING or key.endswith(_HINTS) or (key.startswith("__") and key.endswith("__"))
