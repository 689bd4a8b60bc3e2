"""Plots of how an architecture search went: its operation weights, and the candidates that it scored."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator

from hyperprune.config.budget import short
from hyperprune.report.canvas import INK, RULE, SOFT, WIDTH, sheet
from hyperprune.report.metric import Metric
from hyperprune.report.searches import Search
from hyperprune.report.table import shorten

_ACROSS = 8  # panels, and names in the legend
_PANEL, _ABOVE, _MARGIN = 0.8, 0.26, 0.5  # inches: a panel's height, its name's, and the scale's width
_SMALL: dict[str, Any] = {"size": 7, "color": SOFT}


def operation_weights(title: str, search: Search, colours: Mapping[str, str]) -> Axes:
    """A panel for each edge, on one scale. They share one `Axes`, as dozens are slow to draw."""
    weights = np.array(search.weights, dtype=float)
    low, high = _scale(weights)
    heights = (weights - low) / (high - low)
    first, last = search.steps[0], search.steps[-1]
    if first == last:  # a single record is drawn as a level line
        times, heights = np.array([0.0, 1.0]), heights[[-1, -1]]
    else:
        times = (np.array(search.steps) - first) / (last - first)

    rows = math.ceil(len(search.edges) / _ACROSS)
    columns = math.ceil(len(search.edges) / rows)
    step = (WIDTH - _MARGIN) / columns
    width = step - 0.14
    axes = sheet(title, rows * (_PANEL + _ABOVE) + 0.36 + 0.2 * math.ceil(len(search.options) / _ACROSS))
    inks = [colours[option] for option in search.options]
    for index, edge in enumerate(search.edges):
        row, column = divmod(index, columns)
        left, bottom = _MARGIN + step * column, (row + 1) * (_PANEL + _ABOVE)
        axes.add_patch(Rectangle((left, bottom - _PANEL), width, _PANEL, fill=False, color=RULE, lw=0.6))
        axes.text(left, bottom - _PANEL - 0.05, shorten(edge, 18), size=8)
        lines = [np.column_stack((left + width * times, bottom - _PANEL * y)) for y in heights[:, index].T]
        axes.add_collection(LineCollection(lines, colors=inks, linewidths=1.1), autolim=False)
        if column == 0:
            axes.text(left - 0.05, bottom, f"{low:g}", ha="right", va="bottom", **_SMALL)
            axes.text(left - 0.05, bottom - _PANEL, f"{high:g}", ha="right", va="top", **_SMALL)
        if row == rows - 1:
            axes.text(left, bottom + 0.04, f"step {first:,}", va="top", **_SMALL)
            axes.text(left + width, bottom + 0.04, f"{last:,}", ha="right", va="top", **_SMALL)
    handles = [Line2D([], [], color=ink, linewidth=2) for ink in inks]
    axes.legend(handles, search.options, loc="lower center", ncols=_ACROSS, columnspacing=1.2, fontsize=8)
    return axes


def _scale(weights: np.ndarray) -> tuple[float, float]:
    """Round limits that hug the weights, which in a short search barely leave 1/K."""
    known = weights[np.isfinite(weights)]
    if not known.size or np.ptp(known) < 1e-4:
        return 0.0, 1.0
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(known.min(), known.max())
    return max(float(ticks[0]), 0.0), min(float(ticks[-1]), 1.0)


def resource_of(search: Search) -> str:
    """The name of the figure that is capped, as the summary has it."""
    resource = search.ceiling["resource"] if search.ceiling else "macs"
    return "latency_ms" if resource == "latency" else resource


def candidates(axes: Axes, search: Search, metric: Metric) -> dict[str, Any]:
    """The score against the resource that is capped. Returns the legend's handles."""
    resource = resource_of(search).removesuffix("_ms")
    costs = [candidate[resource] for candidate in search.candidates]
    scores = np.array([candidate[metric.key] for candidate in search.candidates], dtype=float)
    order = np.linspace(1, 0.3, len(costs))[::-1]  # a lone candidate is dark
    points = list(zip(costs, scores, strict=True))
    left = Counter(points)  # one that later ones would hide is larger
    sizes = []
    for point in points:
        left[point] -= 1
        sizes.append(18 + 40 * min(left[point], 4))
    axes.scatter(
        costs, scores, sizes, order, cmap="Blues", vmin=0, vmax=1, edgecolors="white", linewidths=0.5
    )
    handles: dict[str, Any] = {"candidate": Line2D([], [], color="#3787c0", marker="o", ms=4, ls="")}
    if search.ceiling:
        handles["ceiling"] = axes.axvline(search.ceiling["amount"], color=INK, linewidth=0.9, linestyle="--")
    found = [i for i, candidate in enumerate(search.candidates) if candidate["genotype"] == search.genotype]
    if found and np.isfinite(scores[found[-1]]):
        ring: dict[str, Any] = {"markersize": 11, "markerfacecolor": "none", "markeredgewidth": 1.5}
        (handles["chosen"],) = axes.plot(costs[found[-1]], scores[found[-1]], "o", color="#e07b00", **ring)
    else:  # it has a cost but no score
        handles["chosen"] = axes.axvline(search.cost[resource], color="#e07b00", linewidth=1.2)
    axes.margins(0.08, 0.12)
    if metric.percent:
        axes.set_ylim(top=min(axes.get_ylim()[1], 101.5))
    if resource != "latency":
        axes.xaxis.set_major_formatter(FuncFormatter(lambda count, _: short(count)))
    return handles
