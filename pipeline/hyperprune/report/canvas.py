"""What the drawings of an architecture search share: a sheet to draw on, and the operations' colours."""

from collections.abc import Iterable
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure

WIDTH = 11.0  # inches
INK, SOFT, RULE = "#1f2933", "#52606d", "#b8c1cc"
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
