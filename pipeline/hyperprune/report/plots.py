"""The report's plots. Each is a small PNG of its own, so that a narrow page can stack them."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from hyperprune.config.budget import short
from hyperprune.report import genotypes, heatmaps, histories
from hyperprune.report.canvas import colours_of
from hyperprune.report.results import Curve, Entry, Results
from hyperprune.report.searches import by_network, seeds_of
from hyperprune.report.table import shorten

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a label is a $
    "font.size": 9,
    "text.color": "#1f2933",
    "axes.edgecolor": "#b8c1cc",
    "axes.labelcolor": "#52606d",
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "grid.color": "#e9edf2",
    "xtick.color": "#52606d",
    "ytick.color": "#52606d",
    "legend.frameon": False,
    "legend.fontsize": 8,
}
_COLOURS = ("#2563c9", "#e07b00", "#14946b", "#c8406b", "#7b52c7", "#1aa3c4", "#8c5a2b", "#9a9a14")
_UNPRUNED = {"dense": "#1f2933", "control": "#8794a3", "int8": "#52606d"}
_MARKERS = "osD^vPX"
_DASHES = ("-", "--", ":", "-.")
_COSTS = {"macs": "MACs", "params": "Parameters", "latency_ms": "Latency (ms)"}
_SHIPPED = {"speedup": "Speed-up", "size_bytes": "File size (bytes)"}
Owner = tuple[str, int]  # an entry's label, and a seed


@dataclass(frozen=True)
class Plot:
    section: str  # the part of the page, such as "cost", "widths" or "training"
    title: str
    path: Path
    owner: Owner | None = None  # of a plot that shows one architecture search


def draw_plots(results: Results, chosen: Entry | None, folder: Path) -> list[Plot]:
    folder.mkdir(parents=True, exist_ok=True)
    plots = []
    with matplotlib.rc_context(matplotlib.rcParamsDefault), matplotlib.rc_context(_STYLE):
        for section, name, axes in _all(results, chosen):
            plots.append(Plot(section, axes.get_title("left"), folder / f"{name}.png"))
            _save(axes, plots[-1].path)
        for section, name, axes, owner in _architectures(results):
            plots.append(Plot(section, axes.get_title("left"), folder / f"{name}.png", owner))
            _save(axes, plots[-1].path)
    return plots


def _all(results: Results, chosen: Entry | None) -> Iterator[tuple[str, str, Axes]]:
    for figure in (_SHIPPED if results.has_levers else {}) | _COSTS:
        if any(entry.deployed(figure) and entry.deployed(results.metric.key) for entry in results.entries):
            yield "cost", f"accuracy-{figure.partition('_')[0]}", _cost(results, figure, chosen)
    if results.widths:
        yield "widths", "kept-widths", heatmaps.kept_widths(results)
    if results.clients:
        yield "clients", "client-labels", heatmaps.label_mix(results)
        yield "clients", "client-accuracy", heatmaps.client_accuracy(results)
        for number, entry in enumerate((e for e in results.entries if e.devices and e.kept), 1):
            yield "devices", f"client-widths-{number}", heatmaps.device_widths(results, entry)
    for number, entry in enumerate((entry for entry in results.entries if entry.confusion), 1):
        yield "confusion", f"confusion-{number}", heatmaps.confusion(results, entry)
    logged = {key for entry in results.entries for key in entry.curves}
    for stage, panels in _panels(results).items():
        for title, metrics in panels.items():
            if metric := next((name for name in metrics if (stage, name) in logged), None):
                axes = _axes(f"{stage.capitalize()}: {title}", "Step", metrics[metric])
                _curves(axes, results, (stage, metric))
                yield "search" if stage == "search" else "training", f"{stage}-{_slug(title)}", axes


def _panels(results: Results) -> dict[str, dict[str, dict[str, str]]]:
    """By stage and title: the curves that can fill a plot, best first, each with its axis label."""
    metric = results.metrics[0]
    key, noun, validated = metric.key, metric.noun, metric.axis("validation")
    training = {
        "loss": {"train/loss": "Training loss"},
        noun: {
            f"val/mean_{key}": metric.axis("mean client validation"),
            f"val/{key}": validated,
            f"train/{key}": metric.axis("training"),
        },
        "worst client": {f"val/worst_{key}": validated},
        "averaging": {"federated/averaging_share": "Share of the time"},
    }
    whole = "the costliest network" if results.space else "the dense cost"
    supernet = {"supernet loss": training["loss"], f"supernet {noun}": {f"val/{key}": validated}}
    search = {
        **(supernet if results.space else {}),
        "loss": {"search/loss": "Loss"},
        noun: {f"search/{key}": metric.axis()},
        "best candidate": {f"search/best_{key}": validated},
        "cost": {"search/cost_ratio": f"Share of {whole}"},
        "devices' cost": {"search/device_cost_ratio": f"Share of {whole}"},
        "skips": {"search/skips": "Skip connections"},
    }
    return {"pretrain": training, "search": search, "retrain": training}


def _architectures(results: Results) -> Iterator[tuple[str, str, Axes, Owner]]:
    colours = colours_of(name for e in results.entries for search in e.searches for name in search.operations)
    for number, entry in enumerate(results.entries, 1):
        for alike in by_network(entry.searches):
            search = alike[0]
            cost = f"{short(search.cost['macs'])} MACs, {short(search.cost['params'])} parameters"
            title = f"{shorten(entry.label, 40)}, {shorten(seeds_of(alike), 40)}: {cost}"
            axes = genotypes.network(title, search, colours)
            yield "network", f"network-{number}-seed{search.seed}", axes, (entry.label, search.seed)
        for search in entry.searches:
            name, owner = f"{number}-seed{search.seed}", (entry.label, search.seed)
            title = f"{shorten(entry.label, 26)}, seed {search.seed}"
            if search.weights:
                yield "weights", f"weights-{name}", histories.operation_weights(title, search, colours), owner
            if search.candidates:
                metric = results.metrics[0]
                axes = _axes(title, _COSTS[histories.resource_of(search)], metric.axis("validation"))
                _legend(axes, histories.candidates(axes, search, metric))
                yield "candidates", f"candidates-{name}", axes, owner


def _slug(title: str) -> str:
    return "-".join(re.findall(r"\w+", title))


def _axes(title: str, x: str, y: str) -> Axes:
    figure = Figure(figsize=(4.0, 2.9))
    axes = figure.add_axes((0.165, 0.16, 0.8, 0.74), xlabel=x, ylabel=y)
    axes.set_title(title)
    axes.grid()
    axes.locator_params(nbins=5)
    return axes


def _save(axes: Axes, path: Path) -> None:
    figure = axes.get_figure(root=True)
    assert figure is not None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such a label in full
        figure.savefig(path, dpi=170, metadata={"Software": None})


def _legend(axes: Axes, handles: dict[str, Any]) -> None:
    """Under the plot, in a strip that is added to the figure. Automatic layout would draw it twice."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    labels = [shorten(label, 24) for label in handles]
    columns = 3 if max(map(len, labels)) <= 12 else 2
    strip, (width, height) = 0.1 + 0.18 * math.ceil(len(labels) / columns), figure.get_size_inches()
    box, total = axes.get_position(), height + strip
    figure.set_size_inches(width, total)
    axes.set_position((box.x0, (box.y0 * height + strip) / total, box.width, box.height * height / total))
    legend = figure.legend(
        list(handles.values()), ["-"] * len(labels), loc="lower center", ncols=columns, columnspacing=1.2
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # afterwards, as some releases drop a label that starts with _


def _looks(results: Results) -> dict[str, tuple[str, str]]:
    """A colour and a marker for each method, the same in every plot."""
    pruning = dict.fromkeys(entry.method for entry in results.entries if entry.method not in _UNPRUNED)
    looks = {
        method: (_COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)])
        for index, method in enumerate(pruning)
    }
    return looks | {
        "dense": (_UNPRUNED["dense"], "*"),
        "control": (_UNPRUNED["control"], "h"),
        "int8": (_UNPRUNED["int8"], "p"),
    }


def _cost(results: Results, figure: str, chosen: Entry | None) -> Axes:
    name, metric = (_COSTS | _SHIPPED)[figure], results.metric
    axes = _axes(
        name.partition(" (")[0],
        f"{name}, mean over the devices" if results.clients else name,
        metric.axis("mean client test" if results.clients and metric == results.metrics[0] else "test"),
    )
    handles: dict[str, Any] = {}
    looks = _looks(results)
    for method in dict.fromkeys(entry.method for entry in results.entries):
        points = sorted(
            (cost.mean, score.mean, score.deviation or 0, cost.deviation or 0)
            for entry in results.entries
            if entry.method == method
            and (cost := entry.deployed(figure))
            and (score := entry.deployed(metric.key))
        )
        if points:
            x, y, error, cost_error = zip(*points, strict=True)
            colour, marker = looks[method]
            size = 10 if method == "dense" else 5
            (handles[method],) = axes.plot(x, y, color=colour, marker=marker, markersize=size, linewidth=1.3)
            across = cost_error if results.space else None  # its seeds find networks of unlike cost
            axes.errorbar(x, y, error, across, fmt="none", ecolor=colour, elinewidth=1, alpha=0.5)
    if results.dense and (level := results.dense.deployed_mean(metric.key)) is not None:
        axes.axhline(level, color=_UNPRUNED["dense"], linewidth=0.7, linestyle=":")
    if results.costliest and (most := results.costliest.mean(figure)):
        handles["(costliest)"] = axes.axvline(most, color=_UNPRUNED["dense"], linewidth=0.7, linestyle=":")
    if chosen and (cost := chosen.deployed(figure)) and (score := chosen.deployed(metric.key)):
        ring: dict[str, Any] = {"markersize": 13, "markerfacecolor": "none", "color": "#0b7a55"}
        (handles["(chosen)"],) = axes.plot(cost.mean, score.mean, "o", **ring)
    axes.margins(0.08, 0.12)
    axes.set_xlim(0, axes.dataLim.x1 * 1.08 or 1)
    if metric.percent:
        axes.set_ylim(top=min(axes.get_ylim()[1], 100.5))
    if figure == "speedup":
        axes.xaxis.set_major_formatter("{x:g}x")
    elif figure != "latency_ms":
        axes.xaxis.set_major_formatter(FuncFormatter(lambda count, _: short(count)))
    _legend(axes, handles)
    return axes


def _curves(axes: Axes, results: Results, key: tuple[str, str]) -> None:
    entries = [entry for entry in results.entries if key in entry.curves]
    budgets = list(dict.fromkeys(entry.budget for entry in results.entries if entry.budget))
    few = len(entries) <= 10 and len(budgets) <= len(_DASHES)  # else the legend names only the methods
    looks = _looks(results)
    handles: dict[str, Any] = {}
    for entry in entries:
        steps, values = _aligned(entry.curves[key])
        colour = looks[entry.method][0]
        dashes = _DASHES[budgets.index(entry.budget)] if few and entry.budget else "-"
        (handles[entry.label if few else entry.method],) = axes.plot(
            steps,
            values.mean(0),
            color=colour,
            linestyle=dashes,
            linewidth=1.4 if few else 0.8,
            marker="." if len(steps) < 4 else "",
        )
        if few and len(values) > 1:
            axes.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.12, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if key[1] == "search/skips":
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    _legend(axes, handles)


def _aligned(curves: Sequence[Curve]) -> tuple[list[int], np.ma.MaskedArray]:
    """The seeds' curves as rows over the same steps. What is missing or not finite is masked."""
    steps = sorted({step for curve in curves for step in curve})
    values = np.array([[curve.get(step) for step in steps] for curve in curves], dtype=float)
    return steps, np.ma.masked_invalid(values)
