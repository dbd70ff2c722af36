"""Pick some of a served model's batches, and look into them in a thread, within a time budget."""

import logging
import math
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING
from weakref import WeakSet

import numpy as np
import onnxruntime

from symserve.arrays import Array
from symserve.errors import ModelError
from symserve.monitor_settings import MonitorSettings
from symserve.runtime.monitoring.drift import Drift
from symserve.runtime.monitoring.summary import Pool
from symserve.runtime.session import Session

if TYPE_CHECKING:
    from symserve.runtime.monitoring.probe import Probe, Reading

log = logging.getLogger("symserve")

#: Within the budget, a batch is cut to the rows that fit in this much input.
SAMPLE_BYTES = 1 << 20
MAX_WAITING_SAMPLES, MAX_WAITING_BYTES = 256, 32 << 20
#: Time that may be saved up for faults, so that a rare one is not missed.
FAULT_RESERVE_SECONDS = 0.25
MAX_FAULTY_LAYERS = 8


class _Shared:
    """A hundred models must not take a hundred threads, nor a hundred times the budget."""

    def __init__(self) -> None:
        self.worker = ThreadPoolExecutor(1, "symserve-monitor")
        self.idle_since = -math.inf
        self.samplers: WeakSet[Sampler] = WeakSet()


_shared = _Shared()


class Budget:
    """Earns `share` of the time that passes, and may save up `reserve` seconds of it."""

    def __init__(self, share: float, reserve: float = 0) -> None:
        self._share, self._saving_time = share, reserve / share
        #: From when on a sample may start. Never, while one is under way.
        self.open_from = self._even_at = -math.inf

    def hold(self) -> None:
        self.open_from = math.inf

    def charge(self, start: float, end: float, sharers: int = 1) -> None:
        earning_since = max(self._even_at, start - self._saving_time)
        self.open_from = self._even_at = earning_since + (end - start) * sharers / self._share


@dataclass(frozen=True)
class Findings:
    """Replaced as a whole after each sample, so that any thread may read it."""

    samples: int = 0
    #: When the latest was taken, by the calendar's clock.
    sampled_at: float = 0
    #: By tensor, in the model's order: the statistics of the latest sample that had it.
    statistics: dict[str, dict[str, float]] = field(default_factory=dict)
    #: By tensor, over all samples.
    nonfinite: dict[str, int] = field(default_factory=dict)
    drift: dict[str, float] = field(default_factory=dict)
    #: The layers at which faults began, and when each last did. The latest is last.
    faults: dict[str, float] = field(default_factory=dict)
    #: How many of the tensors in `statistics` come before the latest of those.
    fault_position: int = 0


class Sampler:
    """Costs nothing until its first sample. `by_rows` says that a batch's rows are independent."""

    def __init__(
        self, name: str, session: Session, settings: MonitorSettings, *, by_rows: bool
    ) -> None:
        self._name, self._session, self._settings, self._by_rows = name, session, settings, by_rows
        self.findings = Findings()
        self.nonfinite_batches = self.missed = 0
        self._has_failed = False
        self.seconds = 0.0
        self._routine = Budget(settings.budget / 2)
        self._for_faults = Budget(settings.budget / 2, FAULT_RESERVE_SECONDS)
        self._interval, self._batches = settings.interval, -1
        self._drift, self._pool = Drift(session.metadata.baseline), Pool()
        self._probe: Probe | None = None
        self._run_options = onnxruntime.RunOptions()
        self._lock = threading.Lock()
        self._waiting_sizes: list[int] = []

    def observe(
        self, feed: Mapping[str, Array], names: Sequence[str], results: Sequence[Array]
    ) -> None:
        """Call it after every run, from one thread at a time. It neither waits nor raises."""
        faulty = None
        for result in results:
            # Searching the bytes takes a third of the time of `all`, on a small reply.
            if result.dtype.kind == "f" and 0 in np.isfinite(result).tobytes():
                faulty = result
                self.nonfinite_batches += 1
                break
        now = perf_counter()
        self._batches += 1
        if self._interval and self._batches % self._interval == 0:
            budget = None
        elif faulty is not None and now >= self._for_faults.open_from:
            budget = self._for_faults
        elif now >= self._routine.open_from and not self._interval:
            budget = self._routine
        else:
            return
        self._submit(feed, dict(zip(names, results, strict=True)), budget, faulty)

    def close(self) -> None:
        _shared.samplers.discard(self)
        self._run_options.terminate = True

    def _submit(
        self,
        feed: Mapping[str, Array],
        reply: Mapping[str, Array],
        budget: Budget | None,
        faulty: Array | None,
    ) -> None:
        started = perf_counter()
        _shared.samplers.add(self)
        try:
            if budget and self._by_rows:
                rows = _rows_to_keep(feed, faulty)
                feed, reply = ({n: a[rows] for n, a in side.items()} for side in (feed, reply))
            size = sum(array.nbytes for side in (feed, reply) for array in side.values())
            with self._lock:
                waiting = self._waiting_sizes
                if len(waiting) >= MAX_WAITING_SAMPLES or sum(waiting, size) > MAX_WAITING_BYTES:
                    self.missed += 1
                    return
                # Copies, which do not keep the rest of a request's memory alive.
                sample = [{n: a.copy() for n, a in side.items()} for side in (feed, reply)]
                _shared.worker.submit(self._examine, sample, budget, started)
                waiting.append(size)
                if budget:
                    budget.hold()
        except Exception as error:
            self._note_failure(error)

    def _examine(self, sample: list[dict[str, Array]], budget: Budget | None, since: float) -> None:
        if self._run_options.terminate:
            return
        try:
            feed, reply = sample
            self._probe = self._probe or self._open_probe()
            reading = self._probe.read(feed, reply, self._run_options)
            if budget is not self._for_faults:  # those are no fair sample of the traffic
                rows = len(next(iter(feed.values()))) if self._by_rows else 1
                self._drift.add(reading.statistics, rows)
            self._record(reading, self._probe)
        except Exception as error:
            self._note_failure(error)
        sample.clear()
        with self._lock:
            # By the clock, which also covers the hand-over and whatever waits for the GIL.
            start, end = max(since, _shared.idle_since), perf_counter()
            _shared.idle_since = end
            self.seconds += end - start
            del self._waiting_sizes[0]
            if budget:
                budget.charge(start, end, len(_shared.samplers))

    def _open_probe(self) -> "Probe":
        from symserve.runtime.monitoring.probe import Probe
        from symserve.runtime.monitoring.tapping import Twin

        name, session, settings = self._name, self._session, self._settings
        try:
            if session.stamp and session.stamp[1] > settings.max_weight_bytes:
                raise ModelError("a second copy of its weights would exceed max_weight_bytes")
            probe = Probe(name, session, Twin(session), settings.pattern, settings.max_tensors)
        except Exception as error:
            log.warning("%r: only inputs and outputs are monitored: %s", name, error)
            probe = Probe(name, session, None, None, settings.max_tensors)
        if len(probe.watched) < probe.candidates:
            log.log(
                logging.WARNING if settings.pattern else logging.INFO,
                "%r: %d of %d tensors have metrics; choose with --monitor-pattern, or raise the "
                "monitor's max_tensors",
                *(name, len(probe.watched), probe.candidates),
            )
        return probe

    def _record(self, reading: "Reading", probe: "Probe") -> None:
        old, now, watched = self.findings, time.time(), probe.watched
        faults = dict(old.faults)
        if reading.faulty is not None:
            if faults.pop(reading.faulty, None) is None:
                log.warning("%r: NaN or infinity, first in %r", self._name, reading.faulty)
            faults[reading.faulty] = now
        found = {name: totals.nonfinite for name, totals in reading.totals.items()}
        shown = reading.statistics
        if not self._interval:  # which asks for those very batches, as MXNet's Monitor does
            shown = self._pool.release(reading.totals, shown)
        self.findings = Findings(
            old.samples + 1,
            now,
            {name: shown.get(name, old.statistics.get(name, {})) for name in watched},
            {name: old.nonfinite.get(name, 0) + found.get(name, 0) for name in watched},
            self._drift.scores(),
            dict(list(faults.items())[-MAX_FAULTY_LAYERS:]),
            old.fault_position if reading.faulty is None else probe.position(reading.faulty),
        )

    def _note_failure(self, error: Exception) -> None:
        # The message could quote a request's values.
        if not (self._has_failed or self._run_options.terminate):
            log.warning("%r: the monitor failed on a sample (%s)", self._name, type(error).__name__)
        self._has_failed = True
        self.missed += 1


def _rows_to_keep(feed: Mapping[str, Array], faulty: Array | None) -> slice:
    """The first rows, or the last few up to the first faulty one."""
    row_bytes = sum(array[:1].nbytes for array in feed.values())
    count = max(1, SAMPLE_BYTES // (row_bytes or 1))
    last = 0 if faulty is None else int(np.isfinite(faulty).argmin()) // faulty[:1].size
    return slice(start := max(0, last + 1 - count), start + count)
