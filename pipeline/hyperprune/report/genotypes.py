"""Drawings of cells and paths. Every label has a place of its own, whatever the genotype."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import FancyBboxPatch

from hyperprune.report.canvas import INK, RULE, SOFT, WIDTH, sheet
from hyperprune.report.searches import Node, Search
from hyperprune.report.table import shorten

_ROW = 0.22  # inches for each edge
_GAP = 0.07  # between one node's edges and the next's
_TOP = 0.62  # for a cell's name and its inputs
_COLUMN = 1.16  # between nodes: the longest operation's name and an arrow
_LAYERS = 12  # of a path, on one line
_CENTRED: dict[str, Any] = {"ha": "center", "va": "center"}


def network(title: str, search: Search, colours: Mapping[str, str]) -> Axes:
    if not (cells := search.cells):
        return _path(title, search.layers, colours)
    darts = search.space == "darts"
    body = max(sum(_ROW * len(node) + _GAP for node in nodes) for nodes in cells.values())
    axes = sheet(title, _TOP + body + 0.42)
    for index, (name, nodes) in enumerate(cells.items()):
        left = 0.06 + index * WIDTH / 2
        axes.text(left, 0.1, name, va="center", color=SOFT)
        _cell(axes, left + 0.16, nodes, darts, colours)
    return axes


def _cell(axes: Axes, left: float, nodes: Sequence[Node], darts: bool, colours: Mapping[str, str]) -> None:
    """A staircase: a node's output runs down as a rail, and each edge leaves a rail on a row of its own."""
    inputs, column = (2, _COLUMN) if darts else (1, 1.5 * _COLUMN)
    xs = [left + 0.34 * index for index in range(inputs)]
    xs += [xs[-1] + column * (index + 1) for index in range(len(nodes))]
    starts = [_TOP - 0.12] * inputs  # of each node's rail
    ends = list(starts)
    for index in range(inputs):
        _box(axes, xs[index], _TOP - 0.23, 0.22, 0.22, str(index))
    about = "outputs of the cell before last (0) and the last (1)" if darts else "input"
    axes.text(xs[inputs - 1] + 0.18, _TOP - 0.23, about, va="center", color=SOFT, size=7.5)

    top, bottom = _TOP, _TOP + sum(_ROW * len(node) + _GAP for node in nodes) + 0.08
    for index, node in enumerate(nodes, inputs):
        for row, (operation, source) in enumerate(node):
            y = top + _ROW * (row + 0.5)
            _edge(axes, xs[source], xs[index] - 0.11, y, operation, colours[operation])
            ends[source] = max(ends[source], y)
        height = _ROW * len(node)
        _box(axes, xs[index], top + height / 2, 0.22, height - 0.02, str(index))
        starts.append(top + height)
        ends.append(bottom if darts or index == len(xs) - 1 else top + height)
        top += height + _GAP
    axes.vlines(xs, starts, ends, color=RULE, linewidth=1.6, zorder=1)
    first = xs[inputs] if darts else xs[-1]
    name, width = ("concatenate", xs[-1] - first + 0.22) if darts else ("output", 0.6)
    _box(axes, (first + xs[-1]) / 2, bottom + 0.11, width, 0.22, name)


def _edge(axes: Axes, start: float, end: float, y: float, operation: str, colour: str) -> None:
    """The name goes just before the arrow's head, where no rail passes."""
    axes.plot([start, end - 0.04], [y, y], ":" if operation == "none" else "-", color=colour, linewidth=1.2)
    axes.plot(start, y, "o", end - 0.04, y, ">", color=colour, markersize=4)
    ground = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": colour, "linewidth": 0.8}
    ink = SOFT if operation == "none" else INK
    axes.text(end - 0.13, y, operation, ha="right", va="center", size=7.5, color=ink, bbox=ground)


def _path(title: str, layers: Mapping[str, str], colours: Mapping[str, str]) -> Axes:
    line, step = 0.54, (WIDTH - 0.1) / _LAYERS
    axes = sheet(title, line * math.ceil(len(layers) / _LAYERS) + 0.04)
    for index, (place, operation) in enumerate(layers.items()):
        row, column = divmod(index, _LAYERS)
        x, y = 0.02 + step * (column + 0.5), line * row + 0.34
        axes.text(x, y - 0.24, shorten(place, 14), size=7, color=SOFT, **_CENTRED)
        _box(axes, x, y, step - 0.16, 0.28, shorten(operation, 10), colours[operation])
        if index < len(layers) - 1:
            axes.plot(x + step / 2, y, ">", color=SOFT, markersize=4)
    return axes


def _box(axes: Axes, x: float, y: float, width: float, height: float, text: str, colour: str = SOFT) -> None:
    corner, shape = (x - width / 2, y - height / 2), "round,pad=0,rounding_size=0.05"
    fill = to_rgba(colour, 0.14)
    axes.add_patch(FancyBboxPatch(corner, width, height, shape, facecolor=fill, edgecolor=colour, zorder=2))
    axes.text(x, y, text, size=8, **_CENTRED)
