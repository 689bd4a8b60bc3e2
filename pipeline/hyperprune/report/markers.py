"""Points that do not hide each other, and labels that find room beside them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from hyperprune.report.canvas import INK, RULE

_RING = 5.0  # typographic points, as are all sizes here: what a marker grows by to show around another
_LETTER, _LINE = 0.6, 1.25  # of the font's size
_DIRECTIONS = ((1, 1), (1, -1), (-1, 1), (-1, -1), (0, 1), (0, -1), (1, 0), (-1, 0))
_DISTANCES = (2, 14, 28, 44, 62)


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    colour: str
    marker: str
    size: float
    label: str = ""
    halo: str = ""  # a colour, for the point that stands out


def draw_points(axes: Axes, points: Sequence[Point], font: float = 9) -> None:
    """The limits must be final. A point that would cover another is drawn hollow, around it."""
    if not points:
        return
    scale = 72 / axes.figure.dpi
    places = scale * axes.transData.transform([(point.x, point.y) for point in points])
    sizes: list[float] = []
    for index, point in enumerate(points):
        under = [
            size for i, size in enumerate(sizes) if math.dist(places[i], places[index]) < point.size * 0.7
        ]
        sizes.append(max(under) + _RING if under else point.size)
        look: dict[str, Any] = {"color": point.colour, "markerfacecolor": "none" if under else point.colour}
        axes.plot(point.x, point.y, point.marker, markersize=sizes[-1], zorder=3, clip_on=False, **look)
    for index, point in enumerate(points):
        if point.halo:
            sizes[index] += 13
            halo: dict[str, Any] = {
                "markerfacecolor": f"{point.halo}26",
                "color": point.halo,
                "clip_on": False,
            }
            axes.plot(point.x, point.y, "o", markersize=sizes[index], zorder=2.5, **halo)
    taken = [Bbox([place - size / 2, place + size / 2]) for place, size in zip(places, sizes, strict=True)]
    room = Bbox(scale * axes.bbox.get_points())
    for index in sorted(range(len(points)), key=lambda index: not points[index].halo):
        if points[index].label:
            taken.append(_label(axes, points[index], places[index], sizes[index], font, room, taken))


def _label(
    axes: Axes, point: Point, place: np.ndarray, size: float, font: float, room: Bbox, taken: list[Bbox]
) -> Bbox:
    """At the nearest spot that is free, or else where it covers least. Returns what it takes up."""
    lines = point.label.split("\n")
    half = (
        font * np.array([(_LETTER + 0.06 * bool(point.halo)) * max(map(len, lines)), _LINE * len(lines)]) / 2
    )
    spots, (lows, highs) = [], np.stack([each.get_points() for each in taken], 1)
    for distance, direction in product(_DISTANCES, map(np.array, _DIRECTIONS)):
        gap = (size / 2 + distance + 1) * (0.75 if direction.all() else 1.1)
        middle = (place + direction * (half + gap)).clip(room.min + half + 2, room.max - half)
        covered = (np.minimum(highs, middle + half) - np.maximum(lows, middle - half)).clip(0).prod(1).sum()
        spots.append((covered, distance, Bbox([middle - half, middle + half])))
        if not covered:
            break
    _, distance, box = min(spots, key=lambda spot: spot[:2])
    pointer = {"arrowstyle": "-", "color": RULE, "shrinkA": 0, "shrinkB": size / 2, "linewidth": 0.9}
    axes.annotate(
        point.label,
        (point.x, point.y),
        box.get_points().mean(0) - place,
        textcoords="offset points",
        arrowprops=pointer if distance > _DISTANCES[0] else None,
        bbox={"facecolor": "#ffffffc0", "linewidth": 0, "pad": 0.5},
        ha="center",
        va="center",
        size=font,
        color=point.halo or INK,
        weight="bold" if point.halo else "normal",
        zorder=2.8,
    )
    return box
