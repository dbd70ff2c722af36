"""A model's queue. Whatever is waiting when the model falls idle runs as one batch: no timer."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import accumulate
from time import perf_counter, thread_time
from typing import Any

import numpy as np

from symserve.arrays import Array
from symserve.errors import InputError, OverloadError, TooLargeError, UnavailableError
from symserve.limits import Limits
from symserve.runtime.rows import Behaviour
from symserve.runtime.session import Session
from symserve.runtime.statistics import Statistics

log = logging.getLogger("symserve")

MAX_BATCH_ROWS = 64
#: Past this much input a batch is no faster than its parts, and only delays the first of them.
MAX_BATCH_BYTES = 4 << 20
#: A run this short costs less than handing it to a thread, so it runs on the event loop.
INLINE_SECONDS = 0.0005
#: When waiting for company has found none, this many requests to a quick model do not wait.
_LONE_RUNS = 7
_MAX_KNOWN_SHAPES = 1024

Outcome = Sequence[Array] | Exception
#: A run that succeeded: its inputs, the names of the outputs that it computed, and those outputs.
_Run = tuple[Mapping[str, Array], Sequence[str], Sequence[Array]]
Observer = Callable[[Mapping[str, Array], Sequence[str], Sequence[Array]], None]


class Job:
    """Checked inputs, waiting for a run. A subclass says what becomes of the result."""

    __slots__ = ("inputs", "kind", "outputs", "queued_at", "rows")

    inputs: dict[str, Array]
    outputs: tuple[str, ...]
    # Set on submission. Jobs of one kind differ only in their rows; 0 rows means "run alone".
    kind: Hashable
    rows: int
    queued_at: float

    def is_abandoned(self) -> bool:
        return False

    def drop(self) -> None:
        """Called in place of `finish` if the job is abandoned before it runs."""

    def finish(self, outcome: Outcome) -> None:
        """Called once, on the event loop."""
        raise NotImplementedError


class Batcher:
    """Use it from one event loop."""

    def __init__(
        self, session: Session, behaviour: Behaviour, limits: Limits | None = None
    ) -> None:
        self.session, self.behaviour, self._limits = session, behaviour, limits or Limits()
        self.queue: deque[Job] = deque()
        self.statistics = Statistics()
        #: Called on the event loop for each run that succeeded, after its jobs have finished.
        self.observer: Observer | None = None
        # Not a method: with no reference cycle, the model's memory goes with its last user.
        batches = behaviour.batching_obstacle is None
        self._classify = lru_cache(_MAX_KNOWN_SHAPES)(
            partial(_kind_and_rows, session, batches, self._limits.rows)
        )
        self.busy = False
        self._lone_runs = 0
        self._worker: ThreadPoolExecutor | None = None
        #: By kind of job, the most rows that have been seen to run quickly.
        self._quick_rows: dict[Hashable, int] = {}

    def submit(self, job: Job) -> None:
        if len(self.queue) >= self._limits.queue_length:
            raise OverloadError(f"{len(self.queue)} requests are already waiting for this model")
        key: Any = (job.outputs,)
        for array in job.inputs.values():
            key += (array.shape,)
        job.kind, job.rows = self._classify(key)
        job.queued_at = perf_counter()
        self.queue.append(job)
        if self.busy:
            return
        self.busy = True
        if self._lone_runs:
            self._lone_runs -= 1
            self._run_next()
        else:  # after the loop has read every socket that is ready, so that those requests join
            asyncio.get_running_loop().call_soon(self._run_gathered)

    def expire(self) -> None:
        """End the jobs that are abandoned or overdue, which a long run would leave waiting."""
        seconds, now = self._limits.queue_seconds, perf_counter()
        waiting, self.queue = self.queue, deque()
        for job in waiting:
            if job.is_abandoned():
                job.drop()
            elif now - job.queued_at > seconds:
                job.finish(UnavailableError(f"the model was busy for more than {seconds:g} s"))
            else:
                self.queue.append(job)

    def close(self) -> None:
        """Let the thread go. Jobs that wait, or come late, are still answered."""
        if worker := self._worker:
            self._worker = None
            worker.shutdown(wait=False)

    def _run_gathered(self) -> None:
        if len(self.queue) == 1 and self.queue[0].kind in self._quick_rows:
            self._lone_runs = _LONE_RUNS
        self._run_next()

    def _run_next(self) -> None:
        batch, rows = self._take_batch()
        if not batch:
            self.busy = False
            return
        started, observe = perf_counter(), self.statistics.queue_seconds.observe
        for job in batch:
            observe(started - job.queued_at)
        runs: list[_Run] = []
        if rows <= self._quick_rows.get(batch[0].kind, -1):
            self._deliver(batch, rows, started, runs, self._run(batch, runs))
            return

        def run() -> tuple[list[Outcome], float]:
            before = thread_time()  # unlike the clock, it leaves out waiting for the GIL
            return self._run(batch, runs), thread_time() - before

        def collect(future: asyncio.Future[tuple[list[Outcome], float]]) -> None:
            outcomes, seconds = future.result()
            if seconds < INLINE_SECONDS and not any(isinstance(o, Exception) for o in outcomes):
                self._remember_quick(batch[0].kind, rows)
            self._deliver(batch, rows, started, runs, outcomes)

        self._worker = self._worker or ThreadPoolExecutor(1, "symserve-model")
        try:
            asyncio.get_running_loop().run_in_executor(self._worker, run).add_done_callback(collect)
        except RuntimeError:  # as at a container's limit of processes
            self.close()
            refusal = UnavailableError("the server cannot start a thread just now")
            self._deliver(batch, rows, started, runs, [refusal] * len(batch))

    def _take_batch(self) -> tuple[list[Job], int]:
        """The oldest job that is still wanted, and those of its kind that fit beside it."""
        queue = self.queue
        while queue and queue[0].is_abandoned():
            queue.popleft().drop()
        if not queue:
            return [], 0
        first = queue.popleft()
        batch, rows = [first], first.rows
        if rows and queue:
            row_bytes = sum([array.nbytes for array in first.inputs.values()]) // rows
            most = min(MAX_BATCH_ROWS, MAX_BATCH_BYTES // (row_bytes or 1))
            passed = []
            while queue and rows < most:
                job = queue.popleft()
                if job.kind != first.kind or rows + job.rows > most:
                    passed.append(job)
                elif job.is_abandoned():
                    job.drop()
                else:
                    batch.append(job)
                    rows += job.rows
            queue.extendleft(reversed(passed))
        return batch, rows

    def _run(self, batch: Sequence[Job], runs: list[_Run]) -> list[Outcome]:
        feed, outputs = batch[0].inputs, batch[0].outputs
        try:
            if len(batch) > 1:
                feed = {name: np.concatenate([job.inputs[name] for job in batch]) for name in feed}
            for name, array in feed.items():
                if not array.flags.aligned:  # a view of a request's body
                    feed[name] = array.copy()
            results = self.session.execute(feed, outputs)
            outcomes: list[Outcome] = _split(results, batch) if len(batch) > 1 else [results]
        except Exception as error:
            # One of them is at fault, and must fail alone.
            return [error] if len(batch) == 1 else [self._run([job], runs)[0] for job in batch]
        runs.append((feed, outputs, results))
        return outcomes

    def _remember_quick(self, kind: Hashable, rows: int) -> None:
        # A GPU's time does not show as the thread's.
        if self.behaviour.steady and self.session.device.kind == "cpu":
            if len(self._quick_rows) >= _MAX_KNOWN_SHAPES:
                self._quick_rows.clear()
            self._quick_rows[kind] = rows

    def _deliver(
        self,
        batch: Sequence[Job],
        rows: int,
        started: float,
        runs: list[_Run],
        outcomes: Sequence[Outcome],
    ) -> None:
        seconds = perf_counter() - started
        if self.queue:
            asyncio.get_running_loop().call_soon(self._run_next)
        else:
            self.busy = False
        statistics, answered = self.statistics, rows or 1
        for job, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, Exception):
                answered -= job.rows or 1
            job.finish(outcome)
        statistics.count_batch(len(batch), answered, seconds)
        if self.observer:
            try:
                for run in runs:
                    self.observer(*run)
            except Exception:
                self.observer = None
                log.exception("the observer of a model failed, and is switched off")


def _kind_and_rows(
    session: Session, batches: bool, most_rows: int, key: tuple[tuple[Any, ...], ...]
) -> tuple[Hashable, int]:
    outputs, *shapes = key
    for spec, shape in zip(session.inputs.values(), shapes, strict=True):
        if shape and shape[0] > most_rows and not (spec.shape and spec.shape[0] == shape[0]):
            raise TooLargeError(
                f"input {spec.name!r} has {shape[0]} rows; the limit is {most_rows}"
            )
    rows = {shape[0] for shape in shapes} if batches else set()
    if len(rows) != 1 or 0 in rows:
        return key, 0
    return repr([outputs, *(shape[1:] for shape in shapes)]), rows.pop()


def _split(results: Sequence[Array], batch: Sequence[Job]) -> list[Outcome]:
    ends = list(accumulate([job.rows for job in batch], initial=0))
    if any(len(result) != ends[-1] for result in results):
        raise InputError("the outputs do not have one row for each row of the inputs")
    spans = list(map(slice, ends, ends[1:]))
    return list(zip(*[map(result.__getitem__, spans) for result in results], strict=True))
