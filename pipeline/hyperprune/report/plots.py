"""The report's plots. Each is a small PNG of its own, so that a narrow page can stack them."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from PIL import Image

from hyperprune.config.budget import short
from hyperprune.report import genotypes, heatmaps, histories
from hyperprune.report.canvas import colours_of, legend, looks, small_axes
from hyperprune.report.choice import Choice
from hyperprune.report.results import Curve, Results
from hyperprune.report.searches import by_network, seeds_of
from hyperprune.report.table import shorten
from hyperprune.report.tradeoffs import COSTS, against_cost, against_latency, plotted

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a label is a $
    "font.size": 9,
    "text.color": "#1f2933",
    "axes.edgecolor": "#b8c1cc",
    "axes.labelcolor": "#52606d",
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # or finding its place takes a fifth of the time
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
_DASHES = ("-", "--", ":", "-.")
DPI = 150
Owner = tuple[str, int]  # an entry's label, and a seed


@dataclass(frozen=True)
class Plot:
    section: str  # the part of the page, such as "cost", "widths" or "training"
    title: str
    path: Path
    owner: Owner | None = None  # of a plot that shows one architecture search
    narrow: Path | None = None  # the same, drawn for a phone

    @property
    def inches(self) -> float:
        """Its width."""
        with Image.open(self.path) as picture:
            return picture.width / DPI


def draw_plots(results: Results, choice: Choice | None, folder: Path) -> list[Plot]:
    folder.mkdir(parents=True, exist_ok=True)
    plots = []
    with matplotlib.rc_context(matplotlib.rcParamsDefault), matplotlib.rc_context(_STYLE):
        if plotted(results, "latency_ms"):
            wide, narrow = folder / "accuracy-latency.png", folder / "accuracy-latency-narrow.png"
            plots.append(Plot("latency", f"{results.metric.axis()} against latency", wide, narrow=narrow))
            for path in (wide, narrow):
                _save(against_latency(results, choice, narrow=path == narrow), path)
        for section, name, axes in _all(results, choice):
            plots.append(Plot(section, axes.get_title("left"), folder / f"{name}.png"))
            _save(axes, plots[-1].path)
        for section, name, axes, owner in _architectures(results):
            plots.append(Plot(section, axes.get_title("left"), folder / f"{name}.png", owner))
            _save(axes, plots[-1].path)
    return plots


def _all(results: Results, choice: Choice | None) -> Iterator[tuple[str, str, Axes]]:
    for figure in ("macs", "size_bytes" if results.has_levers else "params"):
        if plotted(results, figure):
            yield "cost", f"accuracy-{figure.partition('_')[0]}", against_cost(results, figure, choice)
    for number, alike in enumerate(results.by_model(), 1):
        yield "widths", "kept-widths" + f"-{number}" * (number > 1), heatmaps.kept_widths(alike)
    if results.clients:
        yield "clients", "client-labels", heatmaps.label_mix(results)
        yield "clients", "client-accuracy", heatmaps.client_accuracy(results)
        for number, entry in enumerate((e for e in results.entries if e.devices and e.kept), 1):
            yield "devices", f"client-widths-{number}", heatmaps.device_widths(results, entry)
    for number, entry in enumerate(results.entries, 1):
        if entry.confusions and (entry is choice.entry if choice else not entry.member):
            yield "confusion", f"confusion-{number}", heatmaps.confusion(results, entry)
    logged = {key for entry in results.entries for key in entry.curves}
    for stage, panels in _panels(results).items():
        for title, metrics in panels.items():
            if metric := next((name for name in metrics if (stage, name) in logged), None):
                axes = small_axes(f"{stage.capitalize()}: {title}", "Step", metrics[metric])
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
                axes = small_axes(title, COSTS[histories.resource_of(search)], metric.axis("validation"))
                legend(axes, histories.candidates(axes, search, metric))
                yield "candidates", f"candidates-{name}", axes, owner


def _slug(title: str) -> str:
    return "-".join(re.findall(r"\w+", title))


def _save(axes: Axes, path: Path) -> None:
    figure = axes.get_figure(root=True)
    assert figure is not None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such a label in full
        figure.savefig(path, dpi=DPI, metadata={"Software": None}, pil_kwargs={"compress_level": 4})


def _curves(axes: Axes, results: Results, key: tuple[str, str]) -> None:
    entries = [entry for entry in results.entries if key in entry.curves]
    budgets = list(dict.fromkeys(entry.budget for entry in results.entries if entry.budget))
    few = len(entries) <= 10 and len(budgets) <= len(_DASHES)  # else the legend names only the methods
    look = looks(results)
    handles: dict[str, Any] = {}
    for place, entry in enumerate(entries):
        steps, values = _aligned(entry.curves[key])
        over = sum(later.curves[key] == entry.curves[key] for later in entries[place + 1 :])  # would hide it
        colour = look[entry.series][0]
        dashes = _DASHES[budgets.index(entry.budget)] if few and entry.budget else "-"
        (handles[entry.label if few else entry.series],) = axes.plot(
            steps,
            values.mean(0),
            color=colour,
            linestyle=dashes,
            linewidth=(1.4 if few else 0.8) + 1.8 * min(over, 3),
            marker=look[entry.series][1] if len(steps) < 4 else "",
            markersize=4 + 2 * min(len(entries) - 1 - place, 4) * (len(steps) == 1),
            markerfacecolor="none",
        )
        if few and len(values) > 1:
            axes.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.12, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if key[1] == "search/skips":
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    legend(axes, handles)


def _aligned(curves: Sequence[Curve]) -> tuple[list[int], np.ma.MaskedArray]:
    """The seeds' curves as rows over the same steps. What is missing or not finite is masked."""
    steps = sorted({step for curve in curves for step in curve})
    values = np.array([[curve.get(step) for step in steps] for curve in curves], dtype=float)
    return steps, np.ma.masked_invalid(values)
