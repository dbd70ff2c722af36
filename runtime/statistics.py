"""Counts kept on the request path. They are plain numbers, touched only by the event loop."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from time import time

SECONDS = tuple(round(m * 10.0**e, 6) for e in range(-4, 2) for m in (1, 2.5, 5))
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)


class Histogram:
    """A tenth of the cost of prometheus-client's own, which takes a lock for every bucket."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float] = SECONDS) -> None:
        self.bounds = bounds
        #: By bucket, not cumulative. The last is for values past every bound.
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    @property
    def count(self) -> int:
        return sum(self.counts)


class Statistics:
    """What one version of a model has done."""

    def __init__(self) -> None:
        #: By HTTP status.
        self.requests = defaultdict(int, {200: 0})
        self.request_seconds, self.queue_seconds = Histogram(), Histogram()
        self.run_seconds, self.batch_size = Histogram(), Histogram(BATCH_SIZES)
        #: The part of `request_seconds` that went to requests that failed.
        self.failed_seconds = 0.0
        #: Like `run_seconds`, but a run counts once for each of its requests.
        self.compute_seconds = 0.0
        #: The rows of the requests that the model has answered.
        self.rows = 0
        #: The count and the seconds of batches, by their rows. Only for usual numbers of rows.
        self.runs_by_rows: dict[int, tuple[int, float]] = {}
        #: In seconds since the epoch.
        self.last_run = 0.0

    def count_batch(self, requests: int, rows: int, seconds: float) -> None:
        self.run_seconds.observe(seconds)
        self.batch_size.observe(requests)
        self.compute_seconds += requests * seconds
        self.rows += rows
        self.last_run = time()
        if 0 < rows <= BATCH_SIZES[-1]:
            count, total = self.runs_by_rows.get(rows, (0, 0.0))
            self.runs_by_rows[rows] = count + 1, total + seconds

    def count_failure(self, status: int, seconds: float) -> None:
        self.requests[status] += 1
        self.request_seconds.observe(seconds)
        self.failed_seconds += seconds
