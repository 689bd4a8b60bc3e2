"""Heat maps of kept widths and of clients, which stay readable from a few cells up to many thousands."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hyperprune.report.results import Confusion, Entry, Results
from hyperprune.report.table import shorten

_WIDTH = 11.0  # inches, as are the next two
_TALLEST = 6.5  # of a map whose rows need not all be named
_LINE = 0.17  # that a row's name needs
_CLASSES = 20  # in a confusion matrix


def kept_widths(results: Results) -> Axes:
    entries = [entry for entry in results.entries if entry.kept]
    title = "Channels kept in each group (its dense width in brackets)"
    return _widths(results.widths, title, [entry.label for entry in entries], entries, math.inf)


def device_widths(results: Results, entry: Entry) -> Axes:
    """One variant's shared network, and under it each client's."""
    title = f"{shorten(entry.label, 40)}: channels that each client keeps"
    names = ["(shared)", *(client.name for client in results.clients)]
    networks = [entry, *(entry.devices[client.member] for client in results.clients)]
    return _widths(entry.widths or results.widths, title, names, networks, _TALLEST)


def label_mix(results: Results) -> Axes:
    counts = np.array([client.labels for client in results.clients], dtype=float).T
    shares = 100 * counts / np.maximum(counts.sum(0), 1)
    # Among many classes every share is small, and one large one would bleach the rest.
    top = math.ceil(np.percentile(shares[shares > 0], 99, method="higher"))
    title = f"Label mix: each class's share of a client's training {results.metric.counted} (%)"
    rows = [shorten(str(name), 30) for name in results.classes]
    return _heat_map(title, rows, _clients(results), shares, shares, "Oranges", (0, top), _TALLEST)


def client_accuracy(results: Results) -> Axes:
    entries, metric = [entry for entry in results.entries if entry.devices], results.metrics[0]
    scores = np.array(
        [[e.devices[c.member].mean(metric.key) for c in results.clients] for e in entries], float
    )
    limits, decimals = (min(10 * math.floor(np.nanmin(scores, initial=100) / 10), 90), 100), 1
    if not metric.percent:
        limits = (np.nanmin(scores, initial=0), np.nanmax(scores, initial=0) or 1)
        decimals = metric.decimals(limits[1])
    rows, unit = [shorten(entry.label, 30) for entry in entries], "%" * metric.percent
    title = f"Test {metric.label} of each client{' (%)' * metric.percent}"
    return _heat_map(
        title, rows, _clients(results), scores, scores, "Greens", limits, math.inf, decimals, unit
    )


def confusion(results: Results, entry: Entry) -> Axes:
    """Of many classes, those that take part in most mistakes."""
    cells, examples, mistakes = sum(entry.confusions.values(), Confusion()), Counter[int](), Counter[int]()
    for (true, predicted), count in cells.items():
        examples[true] += count
        mistakes.update(dict.fromkeys((true, predicted), count * (true != predicted)))
    mean = 100 * np.mean([cells[k, k] / count for k, count in examples.items()])
    shown = sorted(sorted(range(len(results.classes)), key=lambda k: -mistakes[k])[:_CLASSES])
    shares = np.array([[100 * cells[a, b] / max(examples[a], 1) for b in shown] for a in shown])
    title = f"{shorten(entry.label, 30)}: mean class {results.metric.noun} {mean:.2f}%"
    if len(shown) < len(results.classes):
        title = f"{shorten(entry.label, 30)}: the {_CLASSES} most confused classes"
    names, numbers = [shorten(str(results.classes[k]), 24) for k in shown], np.ma.masked_equal(shares, 0)
    return _heat_map(title, names, names, shares, numbers, "Blues", (0, 100), _TALLEST)


def _clients(results: Results) -> list[str]:
    return [shorten(client.name, 28) for client in results.clients]


def _widths(
    widths: dict[str, int], title: str, names: list[str], networks: list[Entry], tallest: float
) -> Axes:
    groups = widths.items()
    kept = np.array(
        [[np.mean(network.kept.get(name, width)) for name, width in groups] for network in networks]
    )
    shares = 100 * kept / np.array(list(widths.values()))
    rows = [shorten(name, 30) for name in names]
    columns = [f"{shorten(name, 28)} ({width})" for name, width in groups]
    return _heat_map(title, rows, columns, shares, kept, "Blues", (0, 100), tallest)


def _heat_map(
    title: str,
    rows: Sequence[str],
    columns: Sequence[str],
    shades: np.ndarray,
    numbers: np.ndarray,
    colours: str,
    limits: tuple[float, float],
    tallest: float,
    decimals: int = 0,
    unit: str = "%",
) -> Axes:
    """`shades` are in the `unit`, and colour the cells. Unmasked `numbers` go in them where they fit."""
    body = min(max(len(rows) * (0.34 if len(rows) <= 12 else 0.2), 0.7), tallest)
    down, across = math.ceil(_LINE * len(rows) / body), math.ceil(len(columns) / 50)
    left, below = 0.3 + 0.08 * max(map(len, rows[::down])), 0.3 + 0.056 * max(map(len, columns[::across]))
    width = min(_WIDTH, max(left + 0.9 + 0.36 * len(columns), 0.088 * len(title), 5.0))
    turn = 90 * (0.07 * max(map(len, columns)) * len(columns) > width - left - 0.9)
    below = below if turn else 0.35
    height = body + below + 0.4
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((left / width, below / height, (width - left - 0.9) / width, body / height))
    axes.set_title(title, x=-(left - 0.1) / (width - left - 0.9))
    low, high = limits
    seams = 1.0 if len(columns) <= 60 and down == 1 else 0.0
    mesh = axes.pcolormesh(shades, cmap=colours, vmin=low, vmax=high, edgecolors="white", linewidth=seams)
    axes.set_yticks(np.arange(0, len(rows), down) + 0.5, rows[::down])
    axes.set_xticks(np.arange(0, len(columns), across) + 0.5, columns[::across], rotation=turn, fontsize=7.5)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    if len(columns) <= 26 and numbers.size <= 400 and down == 1:
        for (row, column), number in np.ma.ndenumerate(numbers):
            ink = "white" if (shades[row, column] - low) / (high - low) > 0.58 else "#1f2933"
            text = "-" if math.isnan(number) else f"{number:.{decimals}f}"
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=ink, size=8)
    scale = figure.add_axes((1 - 0.75 / width, below / height, 0.12 / width, body / height))
    ticks = [low, (low + high) / 2, high]
    figure.colorbar(mesh, scale, ticks=ticks, format="{x:.3g}" + unit).outline.set_linewidth(0)
    return axes
