"""The statistics of one tensor: the built-in ones, and those that users register."""

import math
import re
from collections.abc import Callable, Mapping
from functools import reduce
from typing import NamedTuple, Self, SupportsFloat, TypeVar

import numpy as np

from symserve.arrays import Array

Statistic = Callable[[Array], SupportsFloat]
S = TypeVar("S", bound=Statistic)

BUILT_IN = {
    "rms": "Root mean square",
    "mean": "Mean",
    "mean_abs": "Mean absolute value",
    "min": "Minimum",
    "max": "Maximum",
    "zero_ratio": "Share of zeros",
}
REGISTERED: dict[str, Statistic] = {}
_RESERVED = {*BUILT_IN, "drift", "nonfinite", "nonfinite_total"}
#: A tensor is taken in parts, whose float64 copies stay small.
_PART_SIZE = 1 << 16


def statistic(function: S) -> S:
    """Register a function from an array to a number, as the metric `symserve_tensor_<its name>`."""
    name = function.__name__
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"{name!r} cannot name a statistic; use a-z, 0-9 and _")
    if name in _RESERVED or REGISTERED.setdefault(name, function) is not function:
        raise ValueError(f"there is already a statistic named {name!r}")
    return function


class Totals(NamedTuple):
    """What is left of a tensor. All but `size` are of its finite values."""

    size: float
    finite: float
    nonzero: float
    low: float
    high: float
    #: The sums are of the values divided by this, so that no square overflows or vanishes.
    scale: float
    sum: float
    sum_abs: float
    sum_squares: float

    @classmethod
    def of(cls, array: Array) -> Self:
        """For a tensor that is at hand. `reductions.TOTALS` does the same inside a graph."""
        flat = array.ravel()
        starts = range(0, flat.size or 1, _PART_SIZE)
        return reduce(cls.plus, (cls._of_part(flat[i : i + _PART_SIZE]) for i in starts))

    @classmethod
    def _of_part(cls, array: Array) -> Self:
        values = array[np.isfinite(array)].astype(np.float64)
        low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
        scale = max(-low, high, np.finfo(np.float64).tiny)
        counts = array.size, values.size, np.count_nonzero(values)
        values /= scale
        sums = values.sum(), np.abs(values).sum(), np.square(values).sum()
        return cls(*map(float, (*counts, low, high, scale, *sums)))

    def plus(self, other: Self) -> Self:
        scale = max(self.scale, other.scale)
        mine, theirs = self.scale / scale, other.scale / scale
        return type(self)(
            self.size + other.size,
            self.finite + other.finite,
            self.nonzero + other.nonzero,
            min(self.low, other.low),
            max(self.high, other.high),
            scale,
            self.sum * mine + other.sum * theirs,
            self.sum_abs * mine + other.sum_abs * theirs,
            self.sum_squares * mine**2 + other.sum_squares * theirs**2,
        )

    @property
    def nonfinite(self) -> int:
        return int(self.size - self.finite)

    def statistics(self) -> dict[str, float]:
        """Those of `BUILT_IN`. A tensor with no finite value has none."""
        if not self.finite:
            return {}
        return {
            "rms": math.sqrt(self.sum_squares / self.finite) * self.scale,
            "mean": self.sum / self.finite * self.scale,
            "mean_abs": self.sum_abs / self.finite * self.scale,
            "min": self.low,
            "max": self.high,
            "zero_ratio": (self.finite - self.nonzero) / self.finite,
        }


class Pool:
    """Holds back samples whose statistics would give their values away, until they add up.

    Four values can be worked out from their minimum, maximum, mean and root mean square.
    """

    LEAST_VALUES = 5

    def __init__(self) -> None:
        self._held: dict[str, Totals] = {}

    def release(
        self, totals: Mapping[str, Totals], statistics: Mapping[str, dict[str, float]]
    ) -> dict[str, dict[str, float]]:
        """By tensor, the statistics that may be shown now."""
        shown = dict(statistics)
        for name, sample in totals.items():
            held = self._held.pop(name, None)
            if 0 < sample.finite < self.LEAST_VALUES:
                pooled = held.plus(sample) if held else sample
                shown[name] = pooled.statistics()
                if pooled.finite < self.LEAST_VALUES:
                    self._held[name] = pooled
                    del shown[name]
        return shown


def rms(array: Array) -> float:
    """MXNet's default statistic. As there, it shows a NaN or an infinity."""
    totals = Totals.of(array)
    if totals.nonfinite:
        return math.nan if np.isnan(array).any() else math.inf
    return totals.statistics().get("rms", math.nan)
