"""Counts kept on the request path. They are plain numbers, touched only by the event loop."""

from bisect import bisect_left
from collections.abc import Sequence

SECONDS = tuple(round(m * 10.0**e, 6) for e in range(-4, 2) for m in (1, 2.5, 5))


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
