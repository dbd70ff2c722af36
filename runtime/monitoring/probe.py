"""Run one sample through a tapped copy of a model, and keep only numbers about it."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

from symserve.arrays import Array
from symserve.metadata import Place
from symserve.ops.standard import RESHAPING, names
from symserve.runtime.monitoring.faults import Flaw, first_faulty
from symserve.runtime.monitoring.reductions import SOUNDNESS, TOTALS, reduction
from symserve.runtime.monitoring.summary import REGISTERED, Totals
from symserve.runtime.monitoring.tapping import FLOATS, Twin, in_layout
from symserve.runtime.session import Session

log = logging.getLogger("symserve")

#: Their statistics repeat those of what they read.
_MOVING = RESHAPING | names("Cast Dropout Expand Identity Tile Transpose")


class Reading(NamedTuple):
    #: The watched tensors: inputs, layers in order, outputs.
    totals: dict[str, Totals]
    #: By tensor, the built-in and the registered statistics.
    statistics: dict[str, dict[str, float]]
    #: The input or layer at which a NaN or an infinity began. It need not be a watched one.
    faulty: str | None


class Probe:
    """Watches at most `most` tensors. With no twin, it sees only the inputs and outputs."""

    def __init__(
        self, name: str, session: Session, twin: Twin | None, pattern: str | None, most: int
    ) -> None:
        self._name, self._session, self._twin = name, session, twin
        self._functions = dict(REGISTERED)
        self._failed: set[str] = set()
        self._layers = layers = {n: p for n, p in twin.layers().items() if p} if twin else {}
        inputs, outputs = (
            [name for name, spec in side.items() if spec.dtype != object]
            for side in (session.inputs, session.outputs)
        )
        ends = dict.fromkeys([*outputs, *inputs])
        matching = {
            name: place
            for name, place in layers.items()
            if name not in ends and re.fullmatch(pattern or "(?s).*", name)
        }
        inner = _choose(twin, matching, most - len(ends)) if twin else []
        kept = {*list(ends)[:most], *inner}
        self._order = list(
            dict.fromkeys([*inputs, *(n for n in layers if n not in ends), *outputs])
        )
        self.watched = [name for name in self._order if name in kept]
        #: How many tensors would be watched, were there no limit.
        self.candidates = len(ends) + len(matching)
        if twin:
            self._build(twin)

    def read(
        self,
        feed: Mapping[str, Array],
        reply: Mapping[str, Array] = {},
        options: onnxruntime.RunOptions | None = None,
    ) -> Reading:
        """The reply that was sent counts, over the one that a second run gives."""
        fetched = self._tap.run(feed, options) if self._twin else {}
        at_hand = {n: a for n, a in {**feed, **reply}.items() if a.dtype.kind in "biuf"}
        totals, statistics = {}, {}
        for name in self.watched:
            place = self._layers.get(name) or Place(
                name, self._session.metadata.input_axes.get(name)
            )
            if name in at_hand:
                totals[name] = Totals.of(at_hand[name])
            elif name in self._layers:
                totals[name] = Totals(*(float(fetched[n]) for n in self._totals[place.value]))
            else:
                continue
            statistics[name] = totals[name].statistics()
            if self._functions:
                array = fetched[place.value] if name in self._layers else at_hand[name]
                statistics[name] |= self._registered(in_layout(array, place.axes))
        return Reading(totals, statistics, self._faulty(at_hand, fetched))

    def position(self, name: str) -> int:
        """How many of the watched tensors come before this one."""
        return len(set(self.watched).intersection(self._order[: self._order.index(name)]))

    def _build(self, twin: Twin) -> None:
        additions: dict[str, list[onnx.NodeProto]] = defaultdict(list)

        def add(template: str, value: str, label: str) -> list[str]:
            prefix = f"symserve:{label}:{value}:"
            nodes, results = reduction(template, value, twin.kinds[value], prefix)
            additions[value] += nodes
            return results

        values = dict.fromkeys(self._layers[n].value for n in self.watched if n in self._layers)
        self._totals = {value: add(TOTALS, value, "totals") for value in values}
        self._soundness = {
            value: add(SOUNDNESS, value, "soundness")
            for value in twin.producers
            if twin.kinds.get(value) in FLOATS
        }
        results = [n for each in (*self._totals.values(), *self._soundness.values()) for n in each]
        whole = values if self._functions else ()
        self._tap = twin.tap([*results, *whole] or list(self._session.outputs), additions)
        # Of several names for one value, the first is the layer that made it.
        self._named = {place.value: name for name, place in reversed(self._layers.items())}
        self._named |= {name: name for name in self._session.inputs}
        for name in self._session.outputs:
            self._named.setdefault(name, name)

    def _faulty(self, at_hand: Mapping[str, Array], fetched: Mapping[str, Array]) -> str | None:
        flaws = {
            name: Flaw.NAN if np.isnan(array).any() else Flaw.INFINITY
            for name, array in at_hand.items()
            if not np.isfinite(array).all()
        }
        if not self._twin:
            reached = not flaws.keys().isdisjoint(self._session.outputs)
            return next(iter(flaws)) if reached else None
        for value, (nan, nonfinite) in self._soundness.items():
            if math.isnan(fetched[nonfinite]):
                flaws[value] = Flaw.NAN if math.isnan(fetched[nan]) else Flaw.INFINITY
        return first_faulty(self._twin, flaws, self._session.outputs, self._named)

    def _registered(self, array: Array) -> dict[str, float]:
        found = {}
        for name, function in self._functions.items():
            try:
                found[name] = float(function(array))
            except Exception as error:
                if name not in self._failed:
                    log.warning("%r: the statistic %s failed: %r", self._name, name, error)
                self._failed.add(name)
        return found


def _choose(twin: Twin, layers: Mapping[str, Place], room: int) -> list[str]:
    """All if they fit. Otherwise layers that compute new floats, evenly spread over the depth."""
    if len(layers) <= room:
        return list(layers)
    telling: dict[str, str] = {}
    for name, place in layers.items():
        node = twin.producers.get(place.value)
        if node and node.op_type not in _MOVING and twin.kinds[place.value] in FLOATS:
            telling.setdefault(place.value, name)
    pool = list(telling.values() or layers)
    count = max(0, min(room, len(pool)))
    return [pool[round(index)] for index in np.linspace(0, len(pool) - 1, count)]
