"""MXNet's Monitor, for a `Session`."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from symserve.arrays import Array
from symserve.metadata import Place
from symserve.runtime.monitoring.summary import rms
from symserve.runtime.monitoring.tapping import Twin, in_layout
from symserve.runtime.session import Session

Values = Mapping[str, Array]


class _Plan(NamedTuple):
    """What is reported as the model runs, and what afterwards. None is for what has no value."""

    layers: list[tuple[str, Place | None]]
    variables: list[tuple[str, Place | None]]


class Monitor:
    """Statistics of a model's layers, inputs and weights, on every `interval`th batch.

    pattern: a regular expression for the whole name, such as `conv.*_output`.
    stat_func: from a read-only array, in MXNet's layout, to anything. By default the root mean
        square.
    """

    def __init__(
        self,
        interval: int,
        pattern: str | re.Pattern[str] = ".*",
        stat_func: Callable[[Array], Any] | None = None,
    ) -> None:
        if interval < 1:
            raise ValueError(f"interval must be at least 1, not {interval}")
        self.interval, self.pattern, self.stat_func = (
            interval,
            re.compile(pattern),
            stat_func or rms,
        )
        self.step = 0
        #: Matching names that have no rows, because conversion folded their values into others.
        self.folded: list[str] = []
        self._active = False
        self._rows: list[tuple[int, str, Any]] = []
        #: By session, the rows of its inputs and weights, which come last.
        self._last_rows: dict[int, list[tuple[int, str, Any]]] = {}

    def install(self, session: Session, monitor_all: bool = False) -> None:
        """Watch each `run` between `tic` and `toc`. `monitor_all` adds every node's operands."""
        twin = Twin(session)
        plan = _Plan(
            *(
                [(name, place) for name, place in part if self.pattern.fullmatch(name)]
                for part in _plan(session, twin, monitor_all)
            )
        )
        wanted = [*plan.layers, *plan.variables]
        self.folded += dict.fromkeys(name for name, place in wanted if place is None)
        values = [p.value for _, p in wanted if p and p.value not in twin.weights]
        tap = twin.tap(values or list(session.outputs))

        def fetch(feed: Values, results: Values) -> Values:
            return {**twin.weights, **tap.run(feed), **results}

        session.observers.append(partial(self._observe, id(session), plan, fetch))

    def tic(self) -> None:
        """Call it before a batch."""
        if self.step % self.interval == 0:
            self._active, self._rows, self._last_rows = True, [], {}
        self.step += 1

    def toc(self) -> list[tuple[int, str, Any]]:
        """After the batch: (step, name, statistic) rows, or none if it was not sampled."""
        rows = self._rows + [row for last in self._last_rows.values() for row in last]
        self._active, self._rows, self._last_rows = False, [], {}
        return rows

    def toc_print(self) -> None:
        folded = [(self.step, name, "folded away") for name in self.folded if self._active]
        for step, name, value in self.toc() + folded:
            shown = f"{value:.6g}" if isinstance(value, float) else value
            print(f"Batch: {step:7d} {name if name.isprintable() else ascii(name):30s} {shown}")

    def _observe(
        self,
        key: int,
        plan: _Plan,
        fetch: Callable[[Values, Values], Values],
        feed: Values,
        results: Values,
    ) -> None:
        if self._active:
            values = fetch(feed, results)
            layers, self._last_rows[key] = (
                [
                    (self.step, name, self.stat_func(in_layout(values[place.value], place.axes)))
                    for name, place in part
                    if place
                ]
                for part in plan
            )
            self._rows += layers


def _plan(session: Session, twin: Twin, monitor_all: bool) -> _Plan:
    metadata, layers = session.metadata, twin.layers()
    variables: dict[str, Place | None] = {
        name: Place(name, metadata.input_axes.get(name))
        for name in session.inputs
        if name in twin.kinds
    }
    stored = [*twin.weights, *(name for name in twin.constants if name in twin.kinds)]
    if metadata.layers:
        operands = metadata.operands
        # A weight that a pass changes gets a new name, so one with MXNet's name has MXNet's value.
        kept = {name: Place(name) for name in stored}
        for source in (source for each in operands.values() for source in each.values()):
            if source not in layers:
                variables.setdefault(source, kept.get(source))
    else:
        variables |= {name: Place(name) for name in stored}
        operands = {
            value: {
                f"{node.name or value}_input{index}": source
                for index, source in enumerate(node.input)
                if source in layers or source in variables
            }
            for value, node in twin.producers.items()
            if value == node.output[0]
        }
    order: list[tuple[str, Place | None]] = []
    for layer, place in layers.items():
        for operand, source in operands.get(layer, {}).items() if monitor_all else ():
            if source in variables:
                order.append((source, variables[source]))
            order.append((operand, variables.get(source) or layers.get(source)))
        order.append((layer, place))
    return _Plan(order, list(variables.items()))
