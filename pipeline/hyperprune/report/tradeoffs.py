"""Plots of the score against a cost, with a point for each variant."""

import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from hyperprune.config.budget import amount, short
from hyperprune.report.canvas import CAUTION, GOOD, INK, legend, looks, small_axes
from hyperprune.report.choice import Choice
from hyperprune.report.markers import Point, draw_points
from hyperprune.report.results import Entry, Results
from hyperprune.report.table import shorten

COSTS = {"macs": "MACs", "params": "Parameters", "size_bytes": "File size", "latency_ms": "Latency (ms)"}
_LOGARITHMIC = 12  # the ratio of latencies from which the quick ones would be crowded


def plotted(results: Results, figure: str) -> list[Entry]:
    return [e for e in results.entries if e.deployed(figure) and e.deployed(results.metric.key)]


def against_latency(results: Results, choice: Choice | None, narrow: bool) -> Axes:
    """The page's first plot. A phone gets a `narrow` one, since the text would shrink with the picture."""
    width, height = (4.0, 4.0) if narrow else (10.4, 4.2)
    axes = Figure(figsize=(width, height)).add_axes((0.65 / width, 0.12, 1 - 0.75 / width, 0.86))
    axes.grid()
    axes.locator_params(nbins=5 if narrow else 8)
    entries = plotted(results, "latency_ms")
    named = _named(results, entries, choice, 8 if narrow else 16)
    labels = {id(entry): "\n".join([shorten(entry.name, 26), *_aside(entry)]) for entry in named}
    if choice and id(choice.entry) in labels:
        labels[id(choice.entry)] += f"\n{_marked(choice)[0]}"
    handles = _draw(axes, results, "latency_ms", choice, labels, 8 if narrow else 9.5)
    if len(named) < len(entries):
        legend(axes, handles)
    return axes


def against_cost(results: Results, figure: str, choice: Choice | None) -> Axes:
    axes = small_axes(COSTS[figure], "", "")
    legend(axes, _draw(axes, results, figure, choice, {}, 9))
    shown = (lambda size, _: amount(size, "size")) if figure == "size_bytes" else lambda n, _: short(n)
    axes.xaxis.set_major_formatter(FuncFormatter(shown))
    return axes


def _aside(entry: Entry) -> list[str]:
    return [shorten(line, 30) for line in textwrap.wrap(entry.aside, 30, break_long_words=False)]


def _marked(choice: Choice) -> tuple[str, str]:
    """The word and the colour."""
    return ("recommended", GOOD) if choice.qualifies else ("closest", CAUTION)


def _named(results: Results, entries: list[Entry], choice: Choice | None, most: int) -> list[Entry]:
    """Of too many, those that the fewest others beat in both score and latency."""
    sign = -1 if results.metric.higher_is_better else 1

    def faults(entry: Entry) -> tuple[float, float]:
        return entry.deployed_mean("latency_ms") or 0, sign * (entry.deployed_mean(results.metric.key) or 0)

    everyone, chosen = [faults(entry) for entry in entries], choice and choice.entry

    def rank(entry: Entry) -> tuple[bool, int]:
        ms, miss = faults(entry)
        return entry is not chosen and not entry.is_dense, sum(a < ms and b < miss for a, b in everyone)

    return sorted(entries, key=rank)[:most]


def _draw(
    axes: Axes, results: Results, figure: str, choice: Choice | None, labels: dict[int, str], font: float
) -> dict[str, Any]:
    """`labels` are by the entries' ids. Returns the handles for a legend."""
    metric, look, points = results.metric, looks(results), []
    by_client = results.clients and metric == results.metrics[0]
    axes.set_xlabel(COSTS[figure] + ", mean over the devices" * bool(results.clients))
    axes.set_ylabel(metric.axis("mean client test" if by_client else "test"))
    paths: dict[str, list[tuple[float, float]]] = {}
    for entry in plotted(results, figure):
        cost, score = entry.deployed(figure), entry.deployed(metric.key)
        assert cost and score
        (colour, marker), size = (
            look[entry.series],
            (8 if labels else 5) * (1 + 0.6 * entry.is_dense),
        )
        label = labels.get(id(entry), "")
        halo = _marked(choice)[1] if choice and entry is choice.entry else ""
        points.append(Point(cost.mean, score.mean, colour, marker, size, label, halo))
        paths.setdefault(entry.series, []).append((cost.mean, score.mean))
        faint: dict[str, Any] = {"color": colour, "linewidth": 1.2, "alpha": 0.4}
        low, high = (entry.rows[0].get(end) for end in ("score_low", "score_high"))
        if score.deviation is not None:
            axes.plot([cost.mean] * 2, [score.mean - score.deviation, score.mean + score.deviation], **faint)
        elif labels and low is not None and high is not None and not entry.devices:
            axes.plot([cost.mean] * 2, [low, high], **faint)
        if results.space and cost.deviation:  # its seeds find networks of unlike cost
            axes.plot([cost.mean - cost.deviation, cost.mean + cost.deviation], [score.mean] * 2, **faint)
    handles: dict[str, Any] = {}
    for method, path in paths.items():
        colour, marker = look[method]
        axes.plot(*zip(*sorted(path), strict=True), color=colour, linewidth=1.1, alpha=0.6)
        handles[method] = Line2D([], [], color=colour, marker=marker, linestyle="")
    for dense in (entry for entry in results.entries if entry.is_dense):
        if (level := dense.deployed_mean(metric.key)) is not None:
            axes.axhline(level, color=INK, linewidth=0.7, linestyle=":")
    if results.costliest and (most := results.costliest.mean(figure)):
        handles["(costliest)"] = axes.axvline(most, color=INK, linewidth=0.7, linestyle=":")
    if choice and not labels:
        word, colour = _marked(choice)
        handles[f"({word})"] = Line2D([], [], color=colour, marker="o", ms=9, mfc=f"{colour}26", linestyle="")
    _limit(axes, metric.percent, min(point.x for point in points), may_scale=bool(labels))
    draw_points(axes, points, font)
    return handles


def _limit(axes: Axes, percent: bool, least: float, may_scale: bool) -> None:
    axes.margins(y=0.16)
    (low, high), most = axes.get_ylim(), axes.dataLim.x1
    axes.set_ylim(low, high)
    if percent:  # the margin stays, for labels
        axes.set_yticks([tick for tick in axes.get_yticks() if max(low, 0) <= tick <= min(high, 100)])
    if may_scale and most > _LOGARITHMIC * least > 0:
        axes.set(xscale="log", xlim=(least / 1.6, most * 1.4))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, most * 1.12 or 1)
