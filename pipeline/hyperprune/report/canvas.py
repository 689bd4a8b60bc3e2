"""What the drawings share: axes to draw on, legends, and the looks of methods and operations."""

import math
from collections.abc import Iterable
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hyperprune.report.results import Results
from hyperprune.report.table import shorten

WIDTH = 11.0  # inches
INK, SOFT, RULE = "#1f2933", "#52606d", "#b8c1cc"
GOOD, CAUTION = "#0b7a55", "#a35f00"
_UNPRUNED = {"dense": (INK, "*"), "control": ("#8794a3", "h"), "int8": (SOFT, "p")}
_MARKERS = "osD^vPX"
_TITLE = 0.32  # inches
_PLAIN = {"none": "#a3adb8", "skip": INK, "skip_connect": INK}
_COLOURS = (
    *("#2563c9", "#e07b00", "#14946b", "#c8406b", "#7b52c7", "#1aa3c4"),
    *("#8c5a2b", "#9a9a14", "#d62718", "#d670d0", "#0d5c63", "#5fb832"),
)


def sheet(title: str, height: float) -> Axes:
    """Bare axes in inches from the top left, so that text of a known size can be given its room."""
    figure = Figure(figsize=(WIDTH, height + _TITLE))
    axes = figure.add_axes((0, 0, 1, height / (height + _TITLE)), xlim=(0, WIDTH), ylim=(height, 0))
    axes.set_title(title, x=0.005, y=1)
    axes.set_axis_off()
    return axes


def colours_of(operations: Iterable[str]) -> dict[str, str]:
    return _PLAIN | dict(zip(sorted(set(operations) - _PLAIN.keys()), cycle(_COLOURS)))


def small_axes(title: str, x: str, y: str) -> Axes:
    figure = Figure(figsize=(4.0, 2.9))
    axes = figure.add_axes((0.165, 0.16, 0.8, 0.74), xlabel=x, ylabel=y)
    axes.set_title(title)
    axes.grid()
    axes.locator_params(nbins=5)
    return axes


def legend(axes: Axes, handles: dict[str, Any]) -> None:
    """Under the plot, in a strip that is added to the figure. Automatic layout would draw it twice."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    labels = [shorten(label, 24) for label in handles]
    columns = int(figure.get_figwidth() / (1.3 if max(map(len, labels)) <= 13 else 2))
    strip, (width, height) = 0.1 + 0.18 * math.ceil(len(labels) / columns), figure.get_size_inches()
    box, total = axes.get_position(), height + strip
    figure.set_size_inches(width, total)
    axes.set_position((box.x0, (box.y0 * height + strip) / total, box.width, box.height * height / total))
    legend = figure.legend(
        list(handles.values()), ["-"] * len(labels), loc="lower center", ncols=columns, columnspacing=1.2
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # afterwards, as some releases drop a label that starts with _


def looks(results: Results) -> dict[str, tuple[str, str]]:
    """A colour and a marker for each method and combination, the same in every plot."""
    own = dict.fromkeys(entry.series for entry in results.entries if entry.series not in _UNPRUNED)
    return dict(zip(own, zip(cycle(_COLOURS), cycle(_MARKERS)), strict=False)) | _UNPRUNED
