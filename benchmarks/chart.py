"""Draw ratios as an SVG: `chart.py RATIOS.json CHART.svg`, in an environment with matplotlib."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import FuncFormatter, LogLocator

#: Each has a contrast of at least 4:1 on both white and GitHub's dark grey.
INK, WIN, LOSS = "#767d86", "#2f7de1", "#d1571a"

suites = json.loads(Path(sys.argv[1]).read_text())
ratios = {label: ratio for suite in suites.values() for label, ratio in suite.items()}
values = list(ratios.values())

inked = ["text.color", "axes.labelcolor", "xtick.color", "ytick.color"]
plt.rcParams.update(dict.fromkeys(inked, INK) | {"font.size": 9, "svg.hashsalt": "chart"})
figure, axes = plt.subplots(figsize=(7.5, 0.7 + 0.22 * len(values)), layout="constrained")
# Bars leave 1 on a log scale, so that half the speed is as long as twice the speed.
colours = [WIN if value >= 1 else LOSS for value in values]
axes.barh(list(ratios), [value - 1 for value in values], 0.65, left=1, color=colours)
for row, value in enumerate(values):
    offset, side = ((3, 0), "left") if value >= 1 else ((-3, 0), "right")
    axes.annotate(
        f"{value:.2f}x", (value, row), offset, textcoords="offset points", ha=side, va="center"
    )
axes.axvline(1, color=INK, linewidth=0.8)
axes.set_xscale("log", base=2)
axes.set(xlim=(min(0.7, *values) / 1.4, max(1.5, *values) * 1.4), ylim=(len(values) - 0.5, -0.7))
axes.set_xlabel("Symserve's speed over the best peer (named); under 1x it loses")
axes.xaxis.set(major_locator=LogLocator(2), major_formatter=FuncFormatter(lambda x, _: f"{x:g}x"))
axes.tick_params(axis="y", length=0)
axes.spines[:].set_visible(False)
figure.savefig(sys.argv[2], transparent=True, metadata={"Date": None})
