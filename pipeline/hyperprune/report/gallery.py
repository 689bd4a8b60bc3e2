"""Test pictures with their labels and the networks' predictions, as the page shows them."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from hyperprune.config.data import IGNORED
from hyperprune.report.colours import as_hex, is_background, overlay
from hyperprune.report.results import Entry
from hyperprune.store.samples import Sample, read_samples


@dataclass(frozen=True)
class Box:
    place: list[float]  # left, top, width and height, in percent of the picture
    colour: str
    title: str
    crowd: bool


@dataclass(frozen=True)
class Panel:
    title: str
    mask: str | None  # a data URI
    boxes: list[Box]


@dataclass(frozen=True)
class Strip:
    """One picture."""

    name: str
    picture: str  # a data URI
    size: tuple[int, int]  # width and height
    panels: list[Panel]
    legend: list[tuple[str, str]]  # the classes in its panels, with their colours


def strips(entries: Sequence[Entry], seed: int) -> list[Strip]:
    """Of those pictures of the last entry that the others kept too."""
    kept = {entry: read_samples(entry.evaluations[seed]) for entry in entries if seed in entry.evaluations}
    if not kept:
        return []
    samples, classes = list(kept.values())[-1]
    by_name = {entry.label: {each.name: each for each in own} for entry, (own, _) in kept.items()}
    return [
        _strip(each, {label: own[each.name].prediction for label, own in by_name.items()}, classes)
        for each in samples
        if all(each.name in own for own in by_name.values())
    ]


def _strip(sample: Sample, predictions: dict[str, np.ndarray], classes: Sequence[str]) -> Strip:
    shown = [("Truth", sample.truth), *predictions.items()]
    if sample.has_masks:
        panels = [Panel(title, _uri(overlay(mask, classes), "png"), []) for title, mask in shown]
        present = sorted({k for _, mask in shown for k in np.unique(mask).tolist()})
        legend = [_in_mask(k, classes) for k in present]
    else:
        panels = [
            Panel(title, None, [_box(row, classes, rows is sample.truth) for row in rows.tolist()])
            for title, rows in shown
        ]
        legend = [(classes[k], as_hex(k)) for k in sorted({int(k) for _, rows in shown for k in rows[:, 4]})]
    name = sample.name.encode(errors="backslashreplace").decode()  # a file's name need not be valid text
    return Strip(name, _uri(sample.picture, "jpeg", quality=85), sample.picture.size, panels, legend)


def _in_mask(k: int, classes: Sequence[str]) -> tuple[str, str]:
    if k == IGNORED:
        return "unlabelled, not scored", "#000"
    return classes[k], "transparent" if is_background(classes[k]) else as_hex(k)


def _box(row: list[float], classes: Sequence[str], true: bool) -> Box:
    x1, y1, x2, y2, k, last = row
    crowd, name = true and last > 0, classes[int(k)]
    title = name + ", a crowd" * crowd if true else f"{name} {last:.2f}"
    return Box([round(100 * each, 1) for each in (x1, y1, x2 - x1, y2 - y1)], as_hex(int(k)), title, crowd)


def _uri(image: Image.Image, kind: str, **options: Any) -> str:
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
