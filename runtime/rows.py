"""Establish whether each row of a model's output depends on the same row of its input alone.

Trying sample values would miss a coupling that only some values trigger, so this is a proof over
the graph. Runs with 1, 2 and 3 rows show where in each tensor the rows lie; `row_rules` says along
which axes each operator mixes. Whatever is not understood counts as mixing.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto

from symserve.errors import ModelError
from symserve.ops.engine import ENGINE_ERRORS
from symserve.ops.selector import CLAIMANTS
from symserve.runtime.row_rules import Rule, Use, rule_for
from symserve.runtime.session import WARM_UP_MAX_ELEMENTS, Session
from symserve.runtime.trace import Trace, Tracer

_FAILURES: tuple[type[Exception], ...] = (ModelError, *ENGINE_ERRORS)
_ROW_COUNTS = (1, 2, 3)
#: Sizes that no Reshape can split, and that a strided network can still halve five times.
_PRIMES = (37, 41, 43, 47)
_MEASURING = ("Shape", "Size")
_SCALING = ("Add", "Div", "Equal", "Mul", "ReduceProd", "Sub", "Where")
_SELECTING = (
    "Cast",
    "Concat",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Unsqueeze",
)


@dataclass(frozen=True)
class Behaviour:
    #: Why requests cannot share a run, or None if they can.
    batching_obstacle: str | None
    #: Whether the time of a run follows from the input shapes, whatever the values.
    steady: bool


class _Rows(NamedTuple):
    """Where a tensor's rows lie: along `axis`, in runs of `inner` entries a row."""

    axis: int
    inner: int


class _Count(Enum):
    """A tensor that holds the number of rows."""

    PLAIN = auto()  # among sizes, where the traces show which entries it is
    COMPUTED = auto()  # through arithmetic, which may show only at a larger count


class _Doubt(Exception):
    pass


def examine(session: Session) -> Behaviour:
    if selector := next((c.selector for c in session.claims if c.selector in CLAIMANTS), None):
        return Behaviour(f"the selector {selector} is not known to keep rows apart", steady=False)
    model = session.outline()
    graph = GraphProto(node=model.graph.node)
    try:
        watched = _follow_data(graph, session)
    except _Doubt as doubt:
        return Behaviour(str(doubt), steady=False)
    try:
        _check_ends(session)
        opset = max(
            (o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=13
        )
        tracer = Tracer(
            model, session.path.parent if session.path else Path(), watched, session.threads
        )
        traces, any_size = _trace(session, tracer)
        _Proof(traces, opset, may_merge=any_size).check(graph, session)
    except _Doubt as doubt:
        return Behaviour(str(doubt), steady=True)
    except _FAILURES:
        return Behaviour("it does not run on made-up inputs of 1, 2 and 3 rows", steady=True)
    return Behaviour(None, steady=True)


def _follow_data(graph: GraphProto, session: Session) -> set[str]:
    """Check that input values reach no shape. Returns the tensors that the proof reads."""
    from_values, from_shapes, settings = set(session.inputs), set[str](), set[str]()
    to_come = {name for node in graph.node for name in node.output if name}
    for node in graph.node:
        if to_come.intersection(node.input):  # which onnxruntime tolerates
            raise _Doubt("its nodes are out of order")
        to_come.difference_update(node.output)
        if (rule := rule_for(node)) is None:
            raise _Doubt(f"{node.op_type} is not known to keep rows apart")
        for position, name in enumerate(node.input):
            if name in from_values and position not in rule.data:
                raise _Doubt(f"input values steer {_describe(node)}")
        if node.op_type not in _MEASURING and from_values.intersection(node.input):
            from_values.update(filter(None, node.output))
        elif node.op_type in _MEASURING or from_shapes.intersection(node.input):
            from_shapes.update(filter(None, node.output))
            settings.update(filter(None, node.input if node.op_type in _SCALING else ()))
        if rule.reads_settings:
            settings.update(filter(None, node.input[1:]))
    return from_shapes | settings


def _check_ends(session: Session) -> None:
    if not session.inputs:
        raise _Doubt("it has no inputs")
    for name, spec in session.inputs.items():
        if not spec.shape or isinstance(spec.shape[0], int):
            raise _Doubt(f"the first axis of {name!r} is not free")


def _trace(session: Session, tracer: Tracer) -> tuple[list[Trace], bool]:
    """The traces, and whether the model takes any size on its other free axes."""

    def run(shapes: Mapping[str, Sequence[int]]) -> list[Trace]:
        if sum(map(math.prod, shapes.values())) > WARM_UP_MAX_ELEMENTS // 4:
            raise _Doubt("its inputs are too large")
        batches = ({name: (rows, *s[1:]) for name, s in shapes.items()} for rows in _ROW_COUNTS)
        return [tracer.run(session.made_up_inputs(batch)) for batch in batches]

    with suppress(*ENGINE_ERRORS):  # equal sizes could hide one axis taking another's place
        return run(session.shapes_with(*_PRIMES)), True
    try:
        return run(session.shapes_with(_PRIMES[0])), True
    except ENGINE_ERRORS:
        if session.example_shapes is None:
            raise
        return run(session.example_shapes), False


class _Proof:
    def __init__(self, traces: Sequence[Trace], opset: int, *, may_merge: bool) -> None:
        self._traces, self._opset = traces, opset
        # Where only some sizes work, a Reshape into the row axis might straddle two requests.
        self._may_merge = may_merge
        self._shapes = traces[0].shapes  # of one row
        self._rows: dict[str, _Rows] = {}
        self._counts: dict[str, _Count] = {}

    def check(self, graph: GraphProto, session: Session) -> None:
        self._rows.update(dict.fromkeys(session.inputs, _Rows(0, 1)))
        for node in graph.node:
            rule = rule_for(node)
            assert rule is not None
            if not self._follow_count(node, rule):
                self._follow_rows(node, rule)
        for name in session.outputs:
            if self._rows.get(name) != _Rows(0, 1) or self._shapes[name][0] != 1:
                raise _Doubt(f"the first axis of {name!r} is not the batch")

    def _follow_count(self, node: NodeProto, rule: Rule) -> bool:
        """The row count may shape a tensor, but not enter its values. True if it is passed on."""
        counts = [self._counts.get(name) for i, name in enumerate(node.input) if i != rule.shape]
        if node.op_type not in _MEASURING and not any(counts):
            return False
        if node.op_type not in _MEASURING and any(name in self._rows for name in node.input):
            raise _Doubt(f"the number of rows enters {_describe(node)}")
        if not self._keeps_proportion(node, counts):
            raise _Doubt(f"{_describe(node)} computes with the number of rows")
        selects = node.op_type in (*_MEASURING, *_SELECTING) and _Count.COMPUTED not in counts
        for name in filter(None, node.output):
            first, *others = (trace.values[name] for trace in self._traces)
            if not selects:
                self._counts[name] = _Count.COMPUTED
            elif not all(np.array_equal(first, other) for other in others):
                self._counts[name] = _Count.PLAIN
        return True

    def _keeps_proportion(self, node: NodeProto, counts: Sequence[_Count | None]) -> bool:
        """Whether what three rows show holds for any number, as it would not for Min(rows, 4)."""
        if node.op_type in (*_MEASURING, *_SELECTING):
            return node.op_type == "Concat" or not any(counts[1:])
        if node.op_type not in _SCALING:
            return False
        one, *more = (trace.values[node.output[0]].astype(float) for trace in self._traces)
        for rows, value in zip(_ROW_COUNTS[1:], more, strict=True):
            if value.shape != one.shape or not ((value == one) | (value == rows * one)).all():
                return False
        operands = [self._traces[0].values[name] for name in node.input if name]
        if node.op_type == "Div":
            return not counts[1] and np.array_equal(one * operands[1], operands[0])
        # As PyTorch looks for -1 in the shape of an Expand.
        return node.op_type != "Equal" or (not counts[1] and bool((operands[1] <= 0).all()))

    def _follow_rows(self, node: NodeProto, rule: Rule) -> None:
        settings = [self._traces[0].values.get(name) for name in node.input]
        sources = [(i, name) for i, name in enumerate(node.input) if name in self._rows]
        for position, name in sources:
            rank = len(self._shapes[name])
            mixed = rule.mixes(Use(node, position, rank, self._opset, settings))
            if position not in rule.data or self._rows[name].axis in (a % rank for a in mixed):
                raise _Doubt(f"{_describe(node)} mixes rows")
        for result in filter(None, node.output):
            axis = self._growing_axis(result, node)
            if axis is None and not sources:
                if rule.shape is not None and self._is_shaped_by_count(node, rule.shape):
                    self._counts[result] = _Count.COMPUTED
                continue
            places = {self._place(node, name, result, axis) for _, name in sources}
            places = places or {self._place_of_copies(node, result, axis)}
            if len(places) > 1 or (place := places.pop()) is None:
                raise _Doubt(f"{_describe(node)} mixes rows")
            self._rows[result] = place

    def _is_shaped_by_count(self, node: NodeProto, position: int) -> bool:
        return any(name in self._counts for name in node.input[position : position + 1])

    def _growing_axis(self, name: str, node: NodeProto) -> int | None:
        """The one axis whose size is proportional to the rows; None if no size changes."""
        shapes = [trace.shapes[name] for trace in self._traces]
        if len(set(shapes)) == 1:
            return None
        for axis, size in enumerate(shapes[0]):
            if shapes == [
                (*shapes[0][:axis], n * size, *shapes[0][axis + 1 :]) for n in _ROW_COUNTS
            ]:
                return axis
        raise _Doubt(f"{_describe(node)} mixes rows")

    def _place(self, node: NodeProto, source: str, result: str, axis: int | None) -> _Rows | None:
        """Where the rows of `source` end up in `result`."""
        if axis is None:
            return None
        rows, before, after = self._rows[source], self._shapes[source], self._shapes[result]
        if node.op_type not in ("Reshape", "Flatten"):
            return _Rows(axis, rows.inner) if before[rows.axis] == after[axis] else None
        stride = rows.inner * math.prod(before[rows.axis + 1 :])
        inner, rest = divmod(stride, math.prod(after[axis + 1 :]) or stride + 1)
        whole = inner and not rest and after[axis] % inner == 0
        return _Rows(axis, inner) if whole and (self._may_merge or after[axis] == 1) else None

    def _place_of_copies(self, node: NodeProto, result: str, axis: int | None) -> _Rows | None:
        """A constant that is repeated for each row, such as a start state."""
        assert axis is not None
        shape = self._shapes[result]
        source = (1,) * len(shape) + self._shapes[node.input[0]]
        repeats = node.op_type in ("Expand", "Tile") and source[axis - len(shape)] == 1
        return _Rows(axis, shape[axis]) if repeats or node.op_type == "ConstantOfShape" else None


def _describe(node: NodeProto) -> str:
    return f"{node.op_type} {node.name or node.output[0]!r}"
