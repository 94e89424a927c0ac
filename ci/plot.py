"""Draws what `cargo bench --bench peers -- lengths` prints.

Usage: plot.py SVG <CSV
"""

import csv
import sys
from itertools import groupby

from matplotlib import pyplot, rcParams

rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "coaster"})
figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
tools = groupby(csv.reader(sys.stdin), key=lambda row: row[0])
for (tool, rows), marker in zip(tools, "os^vDx", strict=False):
    lengths, shares = zip(*((float(row[1]), float(row[2])) for row in rows), strict=True)
    axes.semilogx(lengths, shares, marker=marker, markersize=4, label=tool)
axes.set_xticks([0.001, 0.01, 0.1, 1, 10], ["1 ms", "10 ms", "100 ms", "1 s", "10 s"])
axes.set(
    xlabel="Length of a task",
    ylabel="Share of the slots' time in tasks",
    ylim=(0, 1.02),
)
axes.grid(alpha=0.3)
axes.legend(loc="lower right")
figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None})
