"""A model's queue. Whatever is waiting when the model falls idle runs as one batch: no timer."""

import asyncio
from collections import deque
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import accumulate
from time import perf_counter, thread_time
from typing import Any

import numpy as np

from symserve.arrays import Array
from symserve.errors import InputError, OverloadError
from symserve.runtime.rows import Behaviour
from symserve.runtime.session import Session
from symserve.runtime.statistics import Histogram

MAX_QUEUED_REQUESTS = 1024
MAX_BATCH_ROWS = 64
#: Past this much input a batch is no faster than its parts, and only delays the first of them.
MAX_BATCH_BYTES = 4 << 20
#: A run this short costs less than handing it to a thread, so it runs on the event loop.
INLINE_SECONDS = 0.0005
_MAX_KNOWN_SHAPES = 1024

Outcome = Sequence[Array] | Exception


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

    def __init__(self, session: Session, behaviour: Behaviour) -> None:
        self.session, self.behaviour = session, behaviour
        self.queue: deque[Job] = deque()
        self.queue_seconds, self.run_seconds = Histogram(), Histogram()
        self.batch_size = Histogram([1 << power for power in range(MAX_BATCH_ROWS.bit_length())])
        self._batches = behaviour.batching_obstacle is None
        self._classify = lru_cache(_MAX_KNOWN_SHAPES)(self._kind_and_rows)
        self._busy = False
        self._worker = ThreadPoolExecutor(1, "symserve-model")
        #: By kind of job, the most rows that have been seen to run quickly.
        self._quick_rows: dict[Hashable, int] = {}

    def submit(self, job: Job) -> None:
        if len(self.queue) >= MAX_QUEUED_REQUESTS:
            raise OverloadError(
                f"{MAX_QUEUED_REQUESTS} requests are already waiting for this model"
            )
        key: Any = (job.outputs,)
        for array in job.inputs.values():
            key += (array.shape,)
        job.kind, job.rows = self._classify(key)
        job.queued_at = perf_counter()
        self.queue.append(job)
        if not self._busy:
            self._busy = True
            # After the loop has read every socket that is ready, so that those requests join.
            asyncio.get_running_loop().call_soon(self._run_next)

    def close(self) -> None:
        self._worker.shutdown()

    def _kind_and_rows(self, key: tuple[tuple[Any, ...], ...]) -> tuple[Hashable, int]:
        outputs, *shapes = key
        rows = {shape[0] for shape in shapes} if self._batches else set()
        if len(rows) != 1 or 0 in rows:
            return key, 0
        return repr([outputs, *(shape[1:] for shape in shapes)]), rows.pop()

    def _run_next(self) -> None:
        batch, rows = self._take_batch()
        if not batch:
            self._busy = False
            return
        started = perf_counter()
        for job in batch:
            self.queue_seconds.observe(started - job.queued_at)
        if rows <= self._quick_rows.get(batch[0].kind, -1):
            self._deliver(batch, self._run(batch), started)
            return

        loop = asyncio.get_running_loop()
        future = loop.run_in_executor(self._worker, self._run_timed, batch)
        future.add_done_callback(lambda _: self._collect(batch, rows, started, *future.result()))

    def _run_timed(self, batch: Sequence[Job]) -> tuple[list[Outcome], float]:
        before = thread_time()  # unlike the clock, it leaves out waiting for the GIL
        return self._run(batch), thread_time() - before

    def _collect(
        self,
        batch: Sequence[Job],
        rows: int,
        started: float,
        outcomes: list[Outcome],
        seconds: float,
    ) -> None:
        if seconds < INLINE_SECONDS and not any(isinstance(o, Exception) for o in outcomes):
            self._remember_quick(batch[0].kind, rows)
        self._deliver(batch, outcomes, started)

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

    def _run(self, batch: Sequence[Job]) -> list[Outcome]:
        try:
            if len(batch) == 1:
                return [self.session.execute(batch[0].inputs, batch[0].outputs)]
            return self._run_together(batch)
        except Exception as error:
            # One of them is at fault, and must fail alone.
            return [error] if len(batch) == 1 else [self._run([job])[0] for job in batch]

    def _run_together(self, batch: Sequence[Job]) -> list[Outcome]:
        feed = {n: np.concatenate([job.inputs[n] for job in batch]) for n in batch[0].inputs}
        results = self.session.execute(feed, batch[0].outputs)
        ends = list(accumulate([job.rows for job in batch], initial=0))
        if any(len(result) != ends[-1] for result in results):
            raise InputError("the outputs do not have one row for each row of the inputs")
        spans = list(map(slice, ends, ends[1:]))
        return list(zip(*[map(result.__getitem__, spans) for result in results], strict=True))

    def _remember_quick(self, kind: Hashable, rows: int) -> None:
        # A GPU's time does not show as the thread's.
        if self.behaviour.steady and self.session.device.kind == "cpu":
            if len(self._quick_rows) >= _MAX_KNOWN_SHAPES:
                self._quick_rows.clear()
            self._quick_rows[kind] = rows

    def _deliver(self, batch: Sequence[Job], outcomes: Sequence[Outcome], started: float) -> None:
        self.run_seconds.observe(perf_counter() - started)
        self.batch_size.observe(len(batch))
        if self.queue:
            asyncio.get_running_loop().call_soon(self._run_next)
        else:
            self._busy = False
        for job, outcome in zip(batch, outcomes, strict=True):
            job.finish(outcome)
