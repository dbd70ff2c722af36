"""How far a tensor's recent values lie from its baseline.

Each measure is an average over the tensor's values, so that of a batch is the average of its rows',
and the score does not depend on how requests happen to be batched.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

import numpy as np

Statistics = Mapping[str, Mapping[str, float]]
Baseline = dict[str, dict[str, tuple[float, float]]]

WINDOW_SAMPLES = 64
#: With this many rows, chance alone gives each measure a score of about 0.2.
MIN_ROWS = 32
MAX_SCORE = 1000.0
#: A measure may hardly vary, as a softmax's mean does not. A move counts only if it also reaches
#: this share of the spread among the tensor's own values.
_LEAST_MOVE = 0.05
_MEASURES = ("mean", "mean_abs", "mean_square", "zero_ratio")


def _measures(statistics: Mapping[str, float]) -> list[float]:
    known = {**statistics, "mean_square": statistics["rms"] * statistics["rms"]}
    return [known[name] for name in _MEASURES]


def baseline_of(samples: Iterable[Statistics]) -> Baseline:
    """From the statistics of single rows."""
    seen = defaultdict(list)
    for sample in samples:
        for tensor, statistics in sample.items():
            if "rms" in statistics:
                seen[tensor].append(_measures(statistics))
    with np.errstate(all="ignore"):
        return {
            tensor: {
                name: (float(column.mean()), spread)
                for name, column in zip(_MEASURES, np.transpose(rows), strict=True)
                if math.isfinite(spread := float(column.std()))
            }
            for tensor, rows in seen.items()
        }


class Drift:
    """The score is the largest move of a measure's recent average, in standard deviations."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._windows: dict[str, deque[list[float]]] = defaultdict(
            lambda: deque(maxlen=WINDOW_SAMPLES)
        )

    def add(self, sample: Statistics, rows: int) -> None:
        for tensor, statistics in sample.items():
            if self._baseline.get(tensor) and "rms" in statistics:
                self._windows[tensor].append([rows, *_measures(statistics)])

    def scores(self) -> dict[str, float]:
        scores = {}
        for tensor, window in self._windows.items():
            rows, *columns = np.transpose(window)
            if rows.sum() >= MIN_ROWS:
                recent = (np.array(columns) * (rows / rows.sum())).sum(1).tolist()
                scores[tensor] = _score(
                    dict(zip(_MEASURES, recent, strict=True)), self._baseline[tensor]
                )
        return scores


def _score(recent: Mapping[str, float], usual: Mapping[str, tuple[float, float]]) -> float:
    mean, square = (usual.get(name, (0, 0))[0] for name in ("mean", "mean_square"))
    width = math.sqrt(max(square - mean * mean, square * 1e-6, 0))
    widths = (width, width, 2 * width * math.sqrt(abs(square)), 0.5)
    moves = (
        abs(recent[name] - usual[name][0]) / max(usual[name][1], _LEAST_MOVE * each, math.ulp(0))
        for name, each in zip(_MEASURES, widths, strict=True)
        if name in usual
    )
    return min(max(moves, default=0), MAX_SCORE)
